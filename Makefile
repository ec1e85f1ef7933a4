PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := .venv-oldest
ANY_VERSION := bench cli data deployment latency selection shapes shrinking test_packaging.py

.PHONY: run test test-all lint bench gpu-report rehearse-bench rehearse-report

run: $(VENV)/.run
	$(BIN)/fusedmlp bench

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not exhaustive"

# The first run leaves out what does not depend on the version of PyTorch or Triton.
test-all: $(VENV)/.dev $(OLDEST)/.test
	$(OLDEST)/bin/pytest -n 2 --dist worksteal --durations 20 -m 'not newest_only' \
		$(addprefix --ignore=tests/,$(ANY_VERSION))
	$(BIN)/pytest -n 2 --dist worksteal --durations 40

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

# The benchmarks must keep running, though nothing is timed in these two.
rehearse-bench: $(VENV)/.dev
	$(BIN)/pytest bench --benchmark-disable --quiet

rehearse-report: $(VENV)/.dev
	$(BIN)/python -m bench.gpu_report --rehearse

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.run

# The oldest supported versions. Triton 3.6's interpreter cannot run a loop with NumPy 2.4.
$(OLDEST)/.test: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet 'torch==2.11.*' 'triton==3.6.*' 'numpy<2.4' --editable '.[test]'
	touch $@
