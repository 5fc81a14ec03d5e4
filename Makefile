PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# Small models gain little from a second thread, so two files of tests run at once.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

.PHONY: install demo reference lint test test-real test-gpu bench bench-skills bench-team bench-documents bench-facts bench-guidelines bench-romem bench-agent bench-survival
.NOTPARALLEL:

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

reference: install
	$(BIN)/python -m tests.reference

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	HF_HUB_OFFLINE=1 $(PYTEST) --ignore tests/real --ignore tests/gpu

test-real: install
	$(PYTEST) -rs tests/real

test-gpu: install
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q -rs tests/gpu

bench: bench-skills bench-team bench-documents bench-facts bench-guidelines bench-romem bench-agent bench-survival

bench-skills bench-team bench-documents bench-facts bench-guidelines bench-romem bench-agent bench-survival: install
	$(BIN)/python -m tests.benchmarks.$(@:bench-%=%) $(BENCH_FLAGS)
