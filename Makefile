PYTHON ?= python3
BIN := .venv/bin
TESTS := pytest -q -n auto --maxprocesses 4

.PHONY: demo test coverage lint setup

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/$(TESTS)

coverage: setup
	$(BIN)/coverage erase
	$(BIN)/coverage run -m $(TESTS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/check_source.py
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[dev]"
	touch $@
