include(CheckCXXCompilerFlag)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(GEMMSERVE_SKIP_ISAS "" CACHE STRING "Instruction sets to leave out, for a quicker build")

# Each written operation rounds once, and integer sums wrap.
add_library(settings INTERFACE)
target_compile_options(settings INTERFACE -ffp-contract=off -fno-math-errno -fwrapv -Wall -Wextra)
target_include_directories(settings INTERFACE .)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  binding/arrays.cpp binding/executable.cpp binding/module.cpp binding/opencl.cpp
  core/isa.cpp core/memory.cpp core/pool.cpp core/program.cpp)
target_link_libraries(_native PRIVATE settings Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION gemmserve/kernels/cpu)

# These are written once and compiled for each SIMD layer, in that layer's namespace.
file(GLOB layered_sources CONFIGURE_DEPENDS json/*.cpp products/*.cpp steps/*.cpp)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Interleaves the long chains of neighbouring vectors, which a processor cannot look across.
  set_property(SOURCE steps/elementwise.cpp PROPERTY COMPILE_OPTIONS -fschedule-insns -fsched-pressure)
endif()

# Builds NAME/*.cpp with the flags that follow, if the compiler knows them. An instruction set
# that is its own LAYER has a NAME/simd.h, and gets a copy of the layered sources.
function(add_isa name layer)
  string(JOIN " " flags ${ARGN})
  check_cxx_compiler_flag("${flags}" compiler_has_${name})
  file(GLOB own_sources CONFIGURE_DEPENDS ${name}/*.cpp)
  if(NOT compiler_has_${name} OR name IN_LIST GEMMSERVE_SKIP_ISAS)
    message(STATUS "Leaving out ${name}")
    return()
  elseif(name STREQUAL layer)
    add_library(${name} OBJECT ${own_sources} ${layered_sources})
    target_precompile_headers(${name} PRIVATE ${name}/simd.h <algorithm> <cmath> <string> <vector>)
  elseif(TARGET ${layer})
    add_library(${name} OBJECT ${own_sources})
  else()
    return()
  endif()
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(${name} PRIVATE GEMMSERVE_LAYER=${layer})
  target_include_directories(${name} PRIVATE ${layer})
  target_link_libraries(${name} PRIVATE settings)
  target_link_libraries(_native PRIVATE ${name})
  string(TOUPPER ${name} upper)
  set_property(SOURCE core/isa.cpp APPEND PROPERTY COMPILE_DEFINITIONS GEMMSERVE_HAS_${upper})
endfunction()

# The order matters. Of an inline function that several objects hold, such as std::min<int>, the
# linker keeps the first copy. With the plainest instruction sets first, that copy runs on every CPU
# that can reach it.
add_isa(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # It takes the deliberately undefined operands of its own intrinsics for mistakes.
    list(APPEND avx512_flags -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  add_isa(avx2 avx2 ${avx2_flags})
  add_isa(avx_vnni avx2 ${avx2_flags} -mavxvnni)
  add_isa(avx512 avx512 ${avx512_flags})
  add_isa(avx512_vnni avx512 ${avx512_flags} -mavx512vnni)
  add_isa(amx avx512 ${avx512_flags} -mavx512vnni -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon neon -march=armv8-a)
  add_isa(neon_dot neon -march=armv8.2-a+dotprod)
  add_isa(neon_i8mm neon -march=armv8.2-a+i8mm)
endif()
