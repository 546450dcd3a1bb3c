# Each target makes .venv if need be. ARGS goes to the command: make run ARGS="--port 9000"

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test test-thorough test-all test-gpu bench-gpu has-gpu lint install

run: $(INSTALLED)
	$(BIN)/tf-actor up $(ARGS)

# Bytecode is kept because the tests start hundreds of processes. ARGS="-n 0" runs one test at a time.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest \
	--numprocesses auto --maxprocesses 8 --dist loadgroup --no-loadscope-reorder

test: $(INSTALLED)
	$(PYTEST) -m "not thorough" $(ARGS)

test-thorough: $(INSTALLED)
	$(PYTEST) -m "thorough and not too_slow_for_ci" $(ARGS)

test-all: $(INSTALLED)
	$(PYTEST) $(ARGS)

# With OFFLINE=1 these two install and download nothing. They run on $(PYTHON), which must have the project.
# With TRITON_INTERPRET=1 they are rehearsed without a GPU.
GPU_PYTHON := $(if $(OFFLINE),HF_HUB_OFFLINE=1 $(PYTHON),$(BIN)/python)
GPU_TESTS := $(if $(TRITON_INTERPRET),interpreted,cuda)
# No test starts after this many seconds, and each has a limit, so that a report comes within ten minutes.
GPU_TEST_SECONDS ?= 420

test-gpu: has-gpu
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest -k $(GPU_TESTS) --tb=short \
		--numprocesses auto --maxprocesses 16 --dist worksteal --timeout 170 --session-timeout $(GPU_TEST_SECONDS) $(ARGS)

bench-gpu: has-gpu
	$(GPU_PYTHON) -m tests.benchmarks.gpu_speed $(ARGS)

has-gpu: $(if $(OFFLINE),,$(INSTALLED))
	@test -n "$(TRITON_INTERPRET)" || $(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU.")'

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

install: $(INSTALLED)

$(INSTALLED): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install $(PIP_ARGS) --requirement requirements.lock
	$(BIN)/pip install --no-deps --no-build-isolation --editable .
	$(BIN)/pip check
	touch $@
