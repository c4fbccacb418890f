PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRA ?= dev
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal \
	$(if $(SLOW),,-m "not slow")
MULTI_PROCESS := tests/comm tests/runtime tests/storage

.PHONY: demo test oldest lint benchmark gpu gpu-basics

demo: $(VENV)/.demo
	$(BIN)/python examples/finetune_gpt2.py

# On the CPU, and then on simulated accelerators. Status 5 says that none of $(TESTS) runs there.
# SLOW=1 adds the tests that are marked slow.
# The tests start many interpreters, so the source is compiled once beforehand.
test: $(VENV)/.$(EXTRA)
	$(BIN)/python -m compileall -q fxpipe benchmarks tests
	$(PYTEST) $(TESTS)
	$(PYTEST) --simulated $(TESTS) || test $$? = 5

# The tests, or just $(TESTS), on the oldest supported torch, in an environment of its own.
oldest:
	$(MAKE) test VENV=$(VENV)-oldest EXTRA=test PINS='"torch==2.11.*" "torchvision==0.26.*"'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks.suite

# These two install and download nothing: they use the packages that $(PYTHON) already has.
# The short selection says whether the basics work, on every GPU that it finds.
gpu-basics:
	$(PYTHON) -c "import torch; assert torch.accelerator.is_available(), 'There is no GPU here.'"
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n 4 -m gpu -rfEP --show-capture=stdout tests/gpu

gpu: gpu-basics
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n 12 -m gpu $(addprefix --ignore=,$(MULTI_PROCESS) tests/gpu)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n 4 -m gpu $(MULTI_PROCESS)
	$(PYTHON) -m benchmarks.kernels
	$(PYTHON) -m benchmarks.one_device

$(VENV)/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PINS) --editable ".[$*]"
	touch $@
