PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

GPUS := $(shell $(PYTHON) launch/gpus.py)
RANKS ?= $(if $(filter-out 0,$(GPUS)),$(GPUS),2)

# A system's own MPI is tuned for its network, so the wheel is only for machines that have none.
SYSTEM_MPI := $(shell command -v mpirun || command -v mpiexec)
EXTRAS := dev$(if $(SYSTEM_MPI),,$(shell echo ,mpich))

# Without a GPU, develop against the release that CI tests. With one, pip picks the build.
TORCH := $(if $(filter-out 0,$(GPUS)),,torch==2.13.0)

# Much of a test is spent starting or awaiting ranks, so two files run at once. Not on GPUs, whose
# tests need all their SMs.
WORKERS := $(if $(filter-out 0,$(GPUS)),0,2)

.PHONY: setup test bench lint format

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[$(EXTRAS)]"
	touch $@

test: $(INSTALLED)
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

bench: $(INSTALLED)
	$(BIN)/distgemm bench --ranks $(RANKS) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p distgemm

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
