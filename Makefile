# Each target makes its own environment, so it works in a fresh clone with Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
FLOOR_VENV ?= .venv-floor
NULL_VENV ?= .venv-null-gpu
BIN = $(VENV)/bin
WEED ?= $(VENV)/seaweedfs/bin/weed
# Byte-compiling every module would triple the time that installing takes. So Python must be free to keep what
# it compiles later, which many container images forbid. Otherwise each new rank compiles torch again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = $(BIN)/pip install --quiet --no-compile --constraint $(CONSTRAINTS)
PARALLEL = -q --numprocesses logical --maxprocesses 4

.PHONY: demo test lint format docs matrix census templates chaos test-slurm test-floor wheels test-gpu bench bench-gpu \
	test-null-gpu bench-null-gpu test-slow test-s3 test-hosts

$(VENV)/.base: pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.test $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable '.[$*]'
	touch $@

demo: $(VENV)/.base
	test -f runs/demo/job.toml || $(BIN)/meshwright init runs/demo
	$(BIN)/meshwright train runs/demo/job.toml --nproc 2 distributed.device=$$($(BIN)/python -c \
		'import torch; print("auto" if torch.accelerator.device_count() > 1 else "cpu")')
	$(BIN)/meshwright generate runs/demo/run --prompt 'def ' --max-tokens 400

test: lint
	$(BIN)/pytest $(PARALLEL) --dist loadfile -m 'not slow'

test-slow: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) --dist loadfile -m slow --ignore tests/chaos/test_nodes.py $(FLAGS)

test-floor:
	$(MAKE) VENV=$(FLOOR_VENV) CONSTRAINTS=constraints-floor.txt $(FLOOR_VENV)/.test
	$(FLOOR_VENV)/bin/pytest $(PARALLEL) --dist loadfile -m 'not slow' $(FLAGS)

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

census: $(VENV)/.dev
	$(BIN)/python -m tests.census
	$(BIN)/python -m tests.census.families

templates: $(VENV)/.dev
	$(BIN)/python -m tests.templates

chaos: $(VENV)/.dev
	$(BIN)/python -m tests.chaos
	$(BIN)/pytest $(PARALLEL) tests/chaos/test_nodes.py

$(WEED):
	micromamba create --quiet --yes --prefix $(VENV)/seaweedfs --override-channels --channel conda-forge seaweedfs

test-s3: $(VENV)/.dev $(WEED)
	MESHWRIGHT_TEST_WEED=$(abspath $(WEED)) $(BIN)/pytest -q tests/stores $(FLAGS)

test-hosts: $(VENV)/.dev $(WEED)
	$(BIN)/python -m tests.stores.hosts $(abspath $(WEED))

test-slurm: $(VENV)/.dev
	$(BIN)/python -m tests.chaos.slurm

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.peers $(if $(GSM8K),--gsm8k '$(GSM8K)')
	$(BIN)/python -m benchmarks.providers
	$(BIN)/python -m benchmarks.scaling

# The null GPU needs a build of torch for CUDA 13, whatever build the other environments have.
$(NULL_VENV)/.ready: pyproject.toml $(CONSTRAINTS)
	test -x $(NULL_VENV)/bin/python || $(PYTHON) -m venv $(NULL_VENV)
	sed 's/^torch==.*/torch==2.14.1/' $(CONSTRAINTS) >$(NULL_VENV)/constraints.txt
	$(NULL_VENV)/bin/pip install --quiet --no-compile --constraint $(NULL_VENV)/constraints.txt --editable '.[test]'
	touch $@

test-null-gpu: $(NULL_VENV)/.ready
	$(NULL_VENV)/bin/python -m tests.null_gpu -m pytest -q --numprocesses 2 --dist loadfile tests/null_gpu $(FLAGS)

bench-null-gpu: $(NULL_VENV)/.ready
	$(NULL_VENV)/bin/python -m tests.null_gpu -m benchmarks.null_gpu $(FLAGS)

# What a machine with torch and Transformers most often lacks. Their own needs are named too, since pip would
# follow some to a second torch.
WHEELS ?= annotated-types backports.zstd filelock isal lazy-loader narwhals plotly pydantic pydantic-core \
	ruamel.yaml tomli-w torchao typing-extensions typing-inspection xopen zlib-ng
WHEELS_PYTHON ?= 3.12
WHEELS_MACHINE ?= x86_64

wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --constraint $(CONSTRAINTS) --dest wheels \
		--python-version $(WHEELS_PYTHON) \
		$(foreach tag,_2_28 _2_27 2014,--platform manylinux$(tag)_$(WHEELS_MACHINE)) $(WHEELS)

# A Python that has a CUDA build of torch runs the source tree as it is, with no network.
ifneq ($(filter test-gpu bench-gpu,$(MAKECMDGOALS)),)
CUDA_VERSION_OF_TORCH := $(shell $(PYTHON) -c 'import torch; print(torch.version.cuda or "")' 2>/dev/null)
endif
ifdef CUDA_VERSION_OF_TORCH
GPU_PYTHON = PYTHONPATH="$(CURDIR)/src:$(CURDIR)/build/site$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
PROVIDE = $(PYTHON) tests/offline.py wheels build/site
else
GPU_PYTHON = $(BIN)/python
PROVIDE = @:
test-gpu bench-gpu: $(VENV)/.dev
endif

# No test starts after 5 minutes, and none takes more than 2.5.
test-gpu:
	$(PROVIDE) pytest 'pytest-timeout>=2.3' pytest-xdist 'torchao>=0.14'
	$(GPU_PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "There is no GPU.")'
	$(GPU_PYTHON) -m pytest $(PARALLEL) --session-timeout 300 --timeout 150 --durations 5 tests/gpu $(FLAGS)

bench-gpu:
	$(PROVIDE) accelerate peft
	$(GPU_PYTHON) -m benchmarks.gpu $(FLAGS)
