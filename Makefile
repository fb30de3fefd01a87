PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Further options for pip, such as `--constraint FILE`.
PIP_OPTIONS ?=

# Which tests `make test` runs.
TESTS ?= --one-engine -m "not (medium or slow or notebook or h100)"

NATIVE := $(wildcard native/*.h native/*.cpp native/*/*.h native/*/*.cpp)

.PHONY: demo test test-slow notebooks docs lint sanitize h100 bench accelerator

demo: $(VENV)/.has-plot
	$(BIN)/quantumdyn demo

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal $(TESTS) $(ARGS)

test-slow: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "medium or slow or both_engines" $(ARGS)

notebooks: $(VENV)/.has-test
	$(BIN)/python -m pytest -m notebook tests/test_notebooks.py $(ARGS)

docs: $(VENV)/.has-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/clang-tidy --quiet $(filter %.cpp,$(NATIVE)) -- -std=c++20 -isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')"

sanitize: $(VENV)/.has-test
	.ci/sanitize $(BIN)/python

# It needs Python 3.12 or later, and an environment of its own for its version of JAX.
h100: $(BIN)/python
	SKBUILD_WHEEL_CMAKE=false $(BIN)/python -m pip install --quiet --editable . --requirement tests/h100/requirements.txt
	JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 JAX_PLATFORMS=cpu $(BIN)/python -m pytest -n 2 --dist worksteal tests/h100 $(ARGS)

NAME ?= sweep
PEERS ?= bench
bench: $(VENV)/.has-$(PEERS)
	$(BIN)/python -m benchmarks $(NAME)

# CUDA=12 or CUDA=13 installs that build of JAX first.
accelerator: $(VENV)/.has-test $(if $(CUDA),$(VENV)/.has-cuda$(CUDA))
	$(BIN)/python -m benchmarks.accelerator $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "quantumdyn needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that is installed. Installing builds the native engine.
$(VENV)/.has-%: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --editable '.[$*]'
	@touch $@
