PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The Triton that the suite runs on besides the one that pip picks.
OTHER_TRITON ?= 3.6.0
GPU_PYTHON ?= 3.12
# Idle OpenMP threads would spin, and take a core from the other worker.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-other-triton lint offline-packages

demo: .venv/installed
	$(BIN)/gpu-prep demo --out out/demo.png

test: .venv/installed-dev
	$(PYTEST)

# Compile every kernel, and compare every public op with the CPU.
test-other-triton: .venv/triton-$(OTHER_TRITON)
	PYTHONPATH=$(CURDIR)/$< GPU_PREP_ARCHITECTURE=80 \
		$(PYTEST) -m "triton and not slow" tests/triton_kernels tests/functional

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What `python -m bench.gpu` needs beyond torch, Triton and Numba, for a machine with no network.
offline-packages: | $(BIN)/python
	$(INSTALL) --no-deps --only-binary :all: --python-version $(GPU_PYTHON) --upgrade \
		--target out/packages ml_dtypes pillow tqdm xxhash conch-triton-kernels

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/installed

.venv/triton-%: | .venv/installed-dev
	$(INSTALL) --no-deps --target $@ triton==$*
