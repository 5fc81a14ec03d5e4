PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# With VENV=none, the tests and benchmarks run in $(PYTHON) as it is, and nothing is installed.
ifeq ($(VENV),none)
RUN := PYTHONPATH=$(CURDIR):$(CURDIR)/compilers:$(CURDIR)/stores $(PYTHON)
else
RUN := $(BIN)/python
install: $(INSTALLED)
endif
# Small models gain little from a second thread, so two files of tests run at once.
PYTEST := OMP_NUM_THREADS=1 $(RUN) -m pytest -q --numprocesses 2 --dist loadfile
BENCHES := $(addprefix bench-,gpu skills tools team documents facts guidelines romem agent speed growth survival)

.PHONY: install demo reference lint test test-real test-lowest test-gpu bench $(BENCHES)
.NOTPARALLEL:
.DEFAULT_GOAL := install

$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable '.[dev]'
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
	HF_HUB_OFFLINE=1 HF_HOME=$(CURDIR)/build/no-models $(PYTEST) --ignore tests/real --ignore tests/gpu

test-real: install
	$(PYTEST) -rs tests/real

build/lowest.txt: pyproject.toml
	mkdir -p build
	sed -E 's/\[[a-z]+\]>=/>=/; s/>=/==/g' $< | grep -oE '[a-z0-9-]+==[0-9.]+' > $@

test-lowest: build/lowest.txt
	$(MAKE) test VENV=build/lowest CONSTRAINTS=$<

test-gpu: install
	HF_HUB_OFFLINE=1 $(RUN) -m pytest -q -rs tests/gpu

bench: $(BENCHES)

$(BENCHES): install
	$(RUN) -m tests.benchmarks.$(@:bench-%=%) $(BENCH_FLAGS)
