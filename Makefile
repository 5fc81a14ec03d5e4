PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo lint test test-real test-gpu bench bench-skills bench-documents bench-facts bench-guidelines
.NOTPARALLEL:

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q --ignore tests/real --ignore tests/gpu

test-real: install
	$(BIN)/pytest -q -rs tests/real

test-gpu: install
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q -rs tests/gpu

bench: bench-skills bench-documents bench-facts bench-guidelines

bench-skills bench-documents bench-facts bench-guidelines: install
	$(BIN)/python -m tests.benchmarks.$(@:bench-%=%) $(BENCH_FLAGS)
