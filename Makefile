PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# With VENV=none, the tests and benchmarks run in $(PYTHON) as it is, and nothing is installed.
ifeq ($(VENV),none)
RUN := PYTHONPATH=$(CURDIR):$(CURDIR)/compilers:$(CURDIR)/stores$(if $(PYTHONPATH),:$(PYTHONPATH)) $(PYTHON)
else
RUN := $(BIN)/python
install: $(INSTALLED)
endif
# Small models gain little from a second thread, so two files of tests run at once. They go in order, which puts the
# quick ones last. Bytecode is always kept, or each process that a test starts would compile our source again.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(RUN) -m pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Every write of a store waits for the disk, so the tests' files are kept in memory if 2 GB are free there.
SCRATCH ?= $(shell df -Pk /dev/shm 2>/dev/null | awk 'NR == 2 && $$4 > 2000000 { print "/dev/shm" }')
BENCHES := $(addprefix bench-,gpu gpu_memory skills long_skills tools handover team mined_skills reader documents files prose default_modules facts conversations encoders remembering recording guidelines redaction request_costs romem agent engines speed growth survival)
GPU_PARTS := $(addprefix gpu-,tests graphs skill answer serve memory)
GPU_TESTS := tests/gpu tests/cli/test_card.py tests/compilers/test_graphs.py
ENGINES := build/engines
CLIENTS := build/clients

.PHONY: install demo reference lint test test-real test-lowest test-gpu test-engines test-clients gpu $(GPU_PARTS) bench $(BENCHES) bench-commit bench-hook bench-corrections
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
	CUDA_VISIBLE_DEVICES= HF_HUB_OFFLINE=1 HF_HOME=$(CURDIR)/build/no-models PYTEST_DEBUG_TEMPROOT=$(SCRATCH) \
		$(PYTEST) -o tmp_path_retention_policy=failed --ignore tests/real --ignore tests/gpu --ignore tests/engines --ignore tests/clients

test-real: install
	$(PYTEST) -rs tests/real

build/lowest.txt: pyproject.toml
	mkdir -p build
	sed -E 's/\[[a-z]+\]>=/>=/; s/>=/==/g' $< | grep -oE '[a-z0-9-]+==[0-9.]+' > $@

test-lowest: build/lowest.txt
	$(MAKE) test VENV=build/lowest CONSTRAINTS=$<

test-gpu: install
	HF_HUB_OFFLINE=1 $(RUN) -m pytest -q -rs $(GPU_TESTS) -k 'not simulated'

# Everything on a card. Each part is a target of its own, for machines that limit a command's time.
gpu: $(GPU_PARTS)

gpu-tests gpu-graphs: install
	HF_HUB_OFFLINE=1 $(RUN) -m pytest -q -rs $(GPU_TESTS) -k 'not simulated and $(if $(filter gpu-tests,$@),not )(graphs or midway)'

gpu-skill gpu-answer gpu-serve gpu-memory: install
	$(RUN) -m benchmarks.gpu $(@:gpu-%=%)

$(ENGINES)/vllm/.installed: tests/engines/install_vllm.py $(CONSTRAINTS)
	$(PYTHON) $< $(@D)
	touch $@

$(ENGINES)/llama/bin/llama-server:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(ENGINES)/llama --channel conda-forge 'llama.cpp=9222=cpu*'

$(ENGINES)/ollama/bin/ollama:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(ENGINES)/ollama --channel conda-forge 'ollama=0.24=cpu*'

test-engines: install $(ENGINES)/vllm/.installed $(ENGINES)/llama/bin/llama-server $(ENGINES)/ollama/bin/ollama
	$(ENGINES)/vllm/bin/python -m pip install --quiet --no-deps --force-reinstall ./engines/vllm
	$(PYTEST) -rs tests/engines

$(CLIENTS)/.installed:
	npm install --silent --prefix $(@D) ai@6 @ai-sdk/openai@3 zod@4 @openai/codex@0.177
	$(PYTHON) -m venv $(@D)/python
	$(@D)/python/bin/python -m pip install --quiet litellm 'pydantic-ai-slim[openai]'
	touch $@

# The clients also call their makers' addresses, so they get a network that has only loopback.
test-clients: install $(CLIENTS)/.installed
	$(RUN) -c 'from agentmem_compilers.models import hub, settings; hub.locate(settings.SMALL_DEFAULTS[0])'
	unshare --map-root-user --net sh -c 'ip link set lo up && $(RUN) -m pytest -q tests/clients'

bench: $(BENCHES)

$(BENCHES) bench-commit bench-hook bench-corrections: install
	$(RUN) -m benchmarks.$(@:bench-%=%) $(BENCH_FLAGS)
