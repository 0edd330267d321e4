# Each target makes its own environment in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The release that the figures in docs/ were measured with. Any from 2.11 on works: make test TORCH=torch==2.11.0
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test lint bench test-triton-3.6

demo: $(READY)
	$(BIN)/gaitformer demo

test: $(READY)
	$(BIN)/pytest tests/

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python bench/run.py

# The kernel tests on the oldest supported triton, whose interpreter needs numpy 2.3 or older.
test-triton-3.6: $(VENV)/triton-3.6/.installed
	PYTHONPATH=$(abspath $(<D)) $(BIN)/pytest tests/kernels -p no:cacheprovider

$(READY): pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[test,lint]"
	touch $@

$(VENV)/triton-3.6/.installed: $(READY)
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) "triton==3.6.0" "numpy==2.3.*"
	touch $@
