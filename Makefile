# Each target sets up what it needs in .venv. Python 3.11+ and a C++17 compiler must be at hand.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find native -type f)

.PHONY: demo test lint benchmark

demo: .venv/has-examples
	$(BIN)/python examples/digits.py

test: .venv/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(PYTEST_OPTIONS)

lint: .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(git ls-files '*.cc' '*.h')

benchmark: .venv/has-benchmark
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]' --config-settings=build-dir=build/native
	touch $@
