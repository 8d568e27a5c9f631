PYTHON ?= python3
VENV ?= .venv
# Extra requirements, for example PINS="torch==2.11.0"
PINS ?=
WORKERS ?= auto
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install
PYTEST := $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal

.PHONY: demo test test-smoke test-compilation test-adoption test-versions lint benchmark

demo: $(VENV)/ready
	$(BIN)/python -m flexattn

# Triton's interpreter takes over a whole process, so its tests have a run of their own.
test: $(VENV)/ready
	$(PYTEST) -m "not offline"
	TRITON_INTERPRET=1 $(PYTEST)

# Each kernel at least once. It needs a GPU.
test-smoke: $(VENV)/ready
	$(PYTEST) tests/test_smoke.py -m gpu

# Every template, compiled for the cards that it serves. It needs none of them.
test-compilation: $(VENV)/ready
	$(PYTEST) -m offline

# Real models, several processes, notebooks and installs. It downloads distilbert/distilgpt2 once.
test-adoption: $(VENV)/ready
	$(PYTEST) tests/adoption

# What leans on PyTorch's compiler, dispatcher or private names, or on Triton's compiler. For another version of
# those, less the slowest repeats.
BY_VERSION := block_mask chosen_keys compile drop_in first_call hopper_registers mask_agreement mods modules_in_mods \
	offline_compilation opcheck operators package plans pytorchs_machinery ragged_compile stored_formats tracing_hazards \
	offline_tangents transforms vmap
# Of the kernels' compilation, each template stays once or twice.
SLOW_KERNELS := test_portable_templates or cache_keys or for_wide_heads or gfx942 or (a_direct_launch and TRITON) \
	or (test_hopper_templates and not (demanding or short)) or (gain_no_spills and not (causal or d256)) \
	or (a_paged_forward and not pieces) or over_pages or (wide_heads_keeps and chosen) \
	or (with_tangents and not bfloat16-64) or (mixes_swizzles and True) or (on_no_copy and (packed or lists))
SLOW_REPEATS := 32k_tokens or random_dense_calls or random_packed_calls or random_paged_calls or the_work_follows \
	or see_the_whole or a_mesh_of_two or an_odd_number_of_ranks or each_kind_of_block_mask or a_pipeline_of_two
test-versions: $(VENV)/ready
	$(PYTEST) -k "not ($(SLOW_KERNELS) or $(SLOW_REPEATS))" $(BY_VERSION:%=tests/test_%.py) \
		tests/adoption/test_deployment.py tests/adoption/test_distributed.py tests/adoption/test_parallel_training.py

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
	$(BIN)/python -m benchmarks.vision
	$(BIN)/python -m benchmarks.decoding
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.chosen
	$(BIN)/python -m benchmarks.dropout
	$(BIN)/python -m benchmarks.derivatives
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.cpu

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --quiet -e ".[dev]" $(PINS)
	touch $@
