# Each target sets up what it needs in .venv. Python 3.11+ and a C++17 compiler must be at hand.
SHELL := bash
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find native -type f)

.PHONY: demo test test-gpu lint benchmark

demo: .venv/has-examples
	$(BIN)/python examples/digits.py

test: .venv/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(PYTEST_OPTIONS)

# On a machine with an NVIDIA GPU and nvcc. CUDA_JAX is jax's extra for its version of CUDA.
# compute-sanitizer can crash on XLA's command buffers, even when it checks no kernel.
CUDA_JAX ?= jax[cuda13]
test-gpu: .venv/has-test
	$(BIN)/python -m pip install '$(CUDA_JAX)'
	$(BIN)/pytest -q -n auto --maxprocesses 14 $(PYTEST_OPTIONS) --every-combination \
	  -m 'not (acl or long or torch)'
	XLA_FLAGS=--xla_gpu_enable_command_buffer= \
	  compute-sanitizer --error-exitcode 1 --kernel-name kns=jq $(BIN)/python -m pytest -q \
	  --backends cuda tests/primitives/test_{layouts,requantize}.py tests/calibration/test_minmax.py \
	  tests/ops/test_large_products.py

lint: .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $$(git ls-files '*.cc' '*.h' '*.cu' '*.cuh')

benchmark: .venv/has-benchmark
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]' --config-settings=build-dir=build/native
	touch $@
