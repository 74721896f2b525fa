# Sourced by the checks that need the native module built in another way. Each build has a folder
# of its own under build/, is incremental, and leaves the virtual environment's module alone.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

python=$(realpath -s "${VENV:-.venv}/bin/python")
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
PATH=$(dirname "$python"):$PATH
unset PYTHONDONTWRITEBYTECODE  # under emulation, compiling the imports takes longer than the tests

arm_root=$PWD/build/arm-python
arm_python=$arm_root/python
arm_with_every_isa=max,sve=off,sme=off,pauth=off  # we use none of these, which are slow to emulate

# Sets `for_arm` to CMake's options for building against that Python.
unpack_arm_python() {
    [[ $arm_python -nt .ci/arm-python ]] || .ci/arm-python "$arm_root" "$python"
    for_arm=(
        -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DPython_EXECUTABLE="$arm_python"
        -DPython_INCLUDE_DIR="$(echo "$arm_root"/usr/include/python3.*)"
    )
}

# build_variant NAME CMAKE_OPTION...: makes build/NAME/site, which holds the kernels and the engine.
build_variant() {
    local folder=$PWD/build/$1
    cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
        -DPython_EXECUTABLE="$python" -Dnanobind_DIR="$packages/nanobind/cmake" "${@:2}" > /dev/null
    cmake --build "$folder" --parallel "$(nproc)" -- --quiet
    rm -rf "$folder/site"
    mkdir -p "$folder/site/gemmserve"
    cp -Rp kernels engine src/gemmserve/__init__.py "$folder/site/gemmserve"
    cmake --install "$folder" --prefix "$folder/site" > /dev/null
}

# kernel_tests COMMAND...: runs the CPU's tests. COMMAND ends with `pytest` and its options.
# Only Python's own output is captured, so that the last words of a crash still reach the log.
# NumPy keeps to one thread, because ThreadSanitizer cannot see how its workers synchronize.
kernel_tests() {
    OPENBLAS_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$@" -q --capture=sys -p no:cacheprovider \
        --ignore tests/kernels/opencl tests/kernels
}
