# Each target sets up what it needs in .venv. Python 3.11+ and a C++17 compiler must be at hand.
SHELL := bash
PYTHON ?= python3
# OFF builds every instruction set, and not only those that this processor would choose.
HOST_ONLY ?= ON
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt jaxquant/_version.py $(shell find native -type f)
# Python compiles the few modules that are imported, sooner than pip compiles them all.
PIP := PIP_COMPILE=0 $(BIN)/python -m pip --disable-pip-version-check
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu lint benchmark

demo: .venv/has-demo
	$(BIN)/python examples/digits.py

test: .venv/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(PYTEST_OPTIONS)

# On a machine with an NVIDIA GPU and nvcc. CUDA_JAX is jax's extra for its version of CUDA.
# The compute-sanitizer of CUDA 13.0 crashes at random under XLA, even when it checks no kernel.
# That of 13.5 works, with XLA's command buffers turned off.
CUDA_JAX ?= jax[cuda13]
SANITIZER ?= compute-sanitizer
ON_GPU := $(BIN)/pytest -q -m 'not (acl or long or torch)' $(PYTEST_OPTIONS)
test-gpu: .venv/has-test
	$(PIP) install '$(CUDA_JAX)'
	$(ON_GPU) -n auto --maxprocesses 14 --backends cuda --every-combination
	$(ON_GPU) -n auto --maxprocesses 14 --backends jnp
	XLA_FLAGS='--xla_gpu_enable_command_buffer= --xla_gpu_autotune_level=0' \
	  $(SANITIZER) --error-exitcode 1 --kernel-name kns=jq $(ON_GPU) \
	  --backends cuda tests/primitives/test_{layouts,requantize}.py tests/calibration/test_minmax.py \
	  tests/ops/products/test_{large,coded}_products.py tests/ops/attention

lint: .venv/requirements-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $$(git ls-files '*.cc' '*.h' '*.cu' '*.cuh')

benchmark: .venv/has-benchmark
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

# An extra's packages are installed while the extension compiles.
.venv/has-%: FORCE | $(BIN)/python
	@$(MAKE) --no-print-directory --silent --jobs 2 .venv/requirements-$* .venv/built-$(HOST_ONLY)
FORCE:

# pip would build the project to learn what an extra requires.
define PRINT_REQUIREMENTS
import re, sys, tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
wanted = [*project["dependencies"], f"jaxquant[{sys.argv[1]}]"]
for requirement in wanted:
    if extra := re.fullmatch(r"jaxquant\[(\w+)\]", requirement):
        wanted += project["optional-dependencies"][extra[1]]
    else:
        print(requirement)
endef
export PRINT_REQUIREMENTS

.venv/requirements-%: pyproject.toml | $(BIN)/python
	@echo "Installing the packages of the extra '$*'"
	@$(BIN)/python -c "$$PRINT_REQUIREMENTS" $* >$@.txt
	@$(PIP) install --quiet --requirement $@.txt
	@touch $@

# Shows a line for each compiled file, and the whole log if the build fails.
.venv/built-$(HOST_ONLY): $(SOURCES) | $(BIN)/python
	@echo "Compiling the kernels; the log is build/native.log"
	@mkdir -p build && rm -f .venv/built-*
	@set -o pipefail; $(PIP) install --verbose --no-deps --editable . \
	  --config-settings=build-dir=build/native \
	  --config-settings=cmake.define.JAXQUANT_HOST_ONLY=$(HOST_ONLY) 2>&1 | tee build/native.log \
	  | { grep --line-buffered -E '^ *(\[ *[0-9]|-- Building)' || true; } \
	  || { cat build/native.log; exit 1; }
	@touch $@
