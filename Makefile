PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
NATIVE := CMakeLists.txt $(shell find kernels/cpu -name '*.cpp' -o -name '*.h' -o -name CMakeLists.txt)
LIST_SOURCES := find src engine kernels service -name '*.py' -o -name '*.cl' -o -name '*.cpp' | LC_ALL=C sort
C_FAMILY = $(shell git ls-files '*.c' '*.cpp' '*.h' '*.cl')
export VENV
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: serve build test test-sanitize test-arm test-arm-wheel test-old-x86 test-registers test-oclgrind test-gpu test-package test-deploy lint format bench bench-gpu example clean
# Two pips must not install into one environment at once.
.NOTPARALLEL:

serve: build
	$(BIN)/gemmserve serve $(ARGS)

build: $(VENV)/.built

test: build $(VENV)/.with-test
	$(BIN)/python -m tests.kernels.opencl.install_pocl
	$(BIN)/pytest -q -n auto $(ARGS)

test-sanitize: build $(VENV)/.with-test
	.ci/sanitize

test-arm: build $(VENV)/.with-test
	.ci/emulate arm $(ARGS)

test-arm-wheel: $(VENV)/.created
	.ci/arm-wheel

test-old-x86: build $(VENV)/.with-test
	.ci/emulate x86

test-registers: build $(VENV)/.with-test
	$(BIN)/pytest -q tests/kernels/cpu/machine_code.py

# Unoptimized, so that every access is made, and because Oclgrind lacks some of LLVM's intrinsics.
test-oclgrind: build $(VENV)/.with-test
	OCL_ICD_VENDORS=/usr/lib/oclgrind/liboclgrind-rt-icd.so PYOPENCL_NO_CACHE=1 \
	OCLGRIND_BUILD_OPTIONS="-cl-opt-disable -Dalways_inline=noinline" \
	OCLGRIND_DATA_RACES=1 OCLGRIND_UNIFORM_WRITES=1 OCLGRIND_NUM_THREADS=1 \
	$(BIN)/pytest -q tests/kernels/opencl/under_oclgrind.py $(ARGS)

# Every path of every GPU. It fails if there is none.
test-gpu: build $(VENV)/.with-test
	$(BIN)/python -m tests.kernels.opencl.devices
	$(BIN)/pytest -q -n 4 -k opencl $(ARGS)

test-package: $(VENV)/.created
	.ci/package

test-deploy: build $(VENV)/.with-test
	.ci/deploy $(ARGS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(C_FAMILY)
	$(BIN)/mypy

format: $(VENV)/.with-lint
	$(BIN)/ruff check --fix --exit-zero --quiet
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_FAMILY)

bench: build $(VENV)/.with-peers
	$(BIN)/python -m benchmarks.kernels $(ARGS)

bench-gpu: build $(VENV)/.with-test $(VENV)/.with-export
	$(BIN)/python -m benchmarks.kernels.gpu $(ARGS)

# One of examples/, against a running server: make example ARGS=classify_photo
example: build $(VENV)/.with-$(if $(filter stream_lstm,$(ARGS)),export,examples)
	$(BIN)/python -m examples.$(or $(ARGS),classify_photo)

clean:
	rm -rf $(VENV) build

$(VENV)/.created: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) scikit-build-core nanobind cmake ninja
	touch $@

# An editable install maps each module to its file, so it is made again when this list changes.
$(VENV)/.sources: $(VENV)/.created FORCE
	@$(LIST_SOURCES) | cmp -s - $@ || $(LIST_SOURCES) > $@
FORCE:

$(VENV)/.built: $(VENV)/.created $(VENV)/.sources pyproject.toml $(NATIVE)
	@echo "Compiling the kernels and installing into $(VENV)"
	$(INSTALL) --no-build-isolation --editable .
	touch $@

# The dependencies and an optional group, such as .with-test. Installing `.[test]` would compile.
$(VENV)/.with-%: $(VENV)/.created pyproject.toml
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
		print(*project["dependencies"], *project["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(INSTALL) -r $@.txt
	mv $@.txt $@
