PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-extended test-h100 lint flower benchmark gpu

demo: $(VENV)/installed
	$(BIN)/frida-jax run

test: $(VENV)/installed-dev
	$(BIN)/pytest

# The tests that start processes, such as the tutorial notebook, and further cases and scenarios of the main tests.
test-extended: $(VENV)/installed-dev
	JAX_ACCURATE_ERF_INV=1 $(BIN)/pytest -m '(process or exhaustive) and not h100'

# Needs Linux, and no GPU. CUDA takes 3 GB, and its plugin logs errors without a GPU, so it gets its own environment.
test-h100:
	$(MAKE) VENV=$(VENV)-cuda $(VENV)-cuda/installed-dev $(VENV)-cuda/installed-cuda13
	JAX_PLATFORMS=cpu $(VENV)-cuda/bin/pytest -m h100 --dist=load tests/backends/test_h100.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

flower: $(VENV)/installed-example
	$(BIN)/python examples/flower/launch.py $(ARGS)

benchmark: $(VENV)/installed-baseline
	$(BIN)/python -m experiments.benchmark $(ARGS)

# For a machine with a GPU and the CUDA builds of JAX and PyTorch in $(VENV).
gpu:
	$(BIN)/python -m experiments.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
