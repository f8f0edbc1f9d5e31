# Each target makes its own environment, so it works in a fresh clone with Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN = $(VENV)/bin
# Byte-compiling every module would triple the time that installing takes.
INSTALL = $(BIN)/pip install --quiet --no-compile --constraint $(CONSTRAINTS)

.PHONY: demo test lint format docs matrix chaos test-slurm test-gpu bench bench-gpu

$(VENV)/.base: pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable '.[$*]'
	touch $@

demo: $(VENV)/.base
	test -f runs/demo/job.toml || $(BIN)/meshwright init runs/demo
	$(BIN)/meshwright train runs/demo/job.toml --nproc 2 distributed.device=$$($(BIN)/python -c \
		'import torch; print("auto" if torch.accelerator.device_count() > 1 else "cpu")')
	$(BIN)/meshwright generate runs/demo/run --prompt 'def ' --max-tokens 400

test: lint
	$(BIN)/pytest -q --numprocesses logical --maxprocesses 4 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.dev
	$(BIN)/python -m tests.manual.reference

matrix: $(VENV)/.dev
	$(BIN)/python -m tests.matrix

chaos: $(VENV)/.dev
	$(BIN)/python -m tests.chaos

test-slurm: $(VENV)/.dev
	$(BIN)/python -m tests.chaos.slurm

test-gpu: $(VENV)/.dev
	$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "There is no GPU.")'
	$(BIN)/pytest -q tests/gpu

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.peers $(if $(GSM8K),--gsm8k '$(GSM8K)')
	$(BIN)/python -m benchmarks.scaling

bench-gpu: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu
