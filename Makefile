PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-all lint bench gpu-report

run: $(VENV)/.run
	$(BIN)/fusedmlp bench

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m "not exhaustive"

test-all: $(VENV)/.dev
	$(BIN)/pytest -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/pytest bench

# Installs nothing: it runs from the checkout with the packages that $(PYTHON) already has.
gpu-report:
	$(PYTHON) -m bench.gpu_report $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.run
