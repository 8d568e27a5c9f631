PYTHON ?= python3
VENV ?= .venv
# Extra requirements, for example PINS="torch==2.11.0"
PINS ?=
WORKERS ?= auto
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal

.PHONY: demo test test-compilation test-adoption lint benchmark

demo: $(VENV)/ready
	$(BIN)/python -m flexattn

# Triton's interpreter takes over a whole process, so its tests have a run of their own.
test: $(VENV)/ready
	$(PYTEST) -m "not offline"
	TRITON_INTERPRET=1 $(PYTEST)

# Every template, compiled for the cards that it serves. It needs none of them.
test-compilation: $(VENV)/ready
	$(PYTEST) -m offline

# Real models, several processes, notebooks and installs. It downloads distilbert/distilgpt2 once.
test-adoption: $(VENV)/ready
	$(PYTEST) tests/adoption

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/ready
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.kernels --further
	$(BIN)/python -m benchmarks.compiled
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.wall_clock
	$(BIN)/python -m benchmarks.ragged
	$(BIN)/python -m benchmarks.masks
	$(BIN)/python -m benchmarks.biases
	$(BIN)/python -m benchmarks.decoding
	$(BIN)/python -m benchmarks.dropout
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.cpu

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e ".[dev]" $(PINS)
	touch $@
