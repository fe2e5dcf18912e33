PYTHON ?= python3
BIN := .venv/bin
# A worker that runs out of tests takes over some of the other's. Idle threads sleep instead of
# spinning, since the other worker needs the core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal
# Without cached bytecode, every process would compile the package and the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-all lint

install: .venv/installed

.venv/installed: setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[test,demo,lint]"
	touch $@

demo: install
	$(BIN)/python tools/test.py configs/demo.py

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

test-all: test test-slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
