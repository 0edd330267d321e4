# Each target makes its own environment in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The release that the figures in docs/ were measured with. Any from 2.11 on works: make test TORCH=torch==2.11.0
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test lint bench wheels test-triton-3.6 test-lowest test-newest

demo: $(READY)
	$(BIN)/gaitformer demo

# Up to four processes, with one thread each. Each takes whole files, which share their fixtures. The tests start
# Python again and again, so it may keep its bytecode.
test: $(READY)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest tests/ --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python bench/run.py

# For the stages of `python bench/gpu.py` that need more than torch, on a machine without a network. It names
# the PACKAGES that it lacks.
PACKAGES ?= jsonargparse nvtx tabulate
WHEEL_PYTHON ?= 3.12
wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version $(WHEEL_PYTHON) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --dest wheels $(PACKAGES)

# The kernel tests on the oldest supported triton, whose interpreter needs numpy 2.3 or older.
KERNEL_TESTS ?= tests/kernels
test-triton-3.6: $(VENV)/triton-3.6/.installed
	PYTHONPATH=$(abspath $(<D)) $(BIN)/pytest $(KERNEL_TESTS) -p no:cacheprovider

# The tests on the lowest release of every dependency that pyproject.toml allows.
LOWEST ?= $(VENV)/lowest
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest tests/ -p no:cacheprovider

# The tests on the newest torch, with the triton that it brings. Each call upgrades them.
NEWEST ?= $(VENV)/newest
test-newest:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[test]"
	$(NEWEST)/bin/pytest tests/ -p no:cacheprovider

$(READY): pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[test,lint]"
	$(BIN)/pip install --quiet --no-deps "timm==1.0.*"  # a model that others wrote, for the tests of fuse
	touch $@

$(VENV)/triton-3.6/.installed: $(READY)
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) "triton==3.6.0" "numpy==2.3.*"
	touch $@

$(LOWEST)/.installed: pyproject.toml setup.py .ci/lowest.py
	$(PYTHON) -m venv $(@D)
	$(PYTHON) .ci/lowest.py >$(@D)/lowest.txt
	$(@D)/bin/pip install --quiet --requirement $(@D)/lowest.txt
	$(@D)/bin/pip install --quiet --no-build-isolation --constraint $(@D)/lowest.txt --editable ".[test]"
	touch $@
