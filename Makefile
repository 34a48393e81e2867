PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The version that the tests and the published figures use. The package itself accepts a range.
TORCH := torch==2.13.0

.PHONY: demo test lint

demo: $(VENV)/bench.installed
	$(BIN)/heedful bench --quick

test: $(VENV)/dev.installed
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml Makefile | $(BIN)/pip
	@echo "Installing heedful[$*] into $(VENV); the first time takes a few minutes."
	$(BIN)/pip install --quiet $(TORCH) --editable ".[$*]"
	@touch $@
