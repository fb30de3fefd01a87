PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint bench

demo: $(VENV)/.has-plot
	$(BIN)/quantumdyn demo

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(ARGS)

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

NAME ?= sweep
PEERS ?= bench
bench: $(VENV)/.has-$(PEERS)
	$(BIN)/python -m benchmarks $(NAME)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "quantumdyn needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that is installed.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
