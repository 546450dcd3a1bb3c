# Each target makes .venv if need be. ARGS goes to the command: make run ARGS="--port 9000"

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test test-all test-gpu bench-gpu lint install

run: $(INSTALLED)
	$(BIN)/tf-actor up $(ARGS)

# Bytecode is kept because the tests start hundreds of processes.
test: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -m "not thorough" $(ARGS)

test-all: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest $(ARGS)

test-gpu: $(INSTALLED)
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU.")'
	$(BIN)/pytest -k cuda $(ARGS)

bench-gpu: $(INSTALLED)
	$(BIN)/python -m tests.benchmarks.gpu_kernels $(ARGS)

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
