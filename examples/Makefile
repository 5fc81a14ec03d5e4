# `make -j2` builds every kind of memory from the sources here, into build/. A second run does nothing.
AGENTMEM ?= agentmem
CONFIG ?= pipeline.yaml
FLAGS = --config $(CONFIG) --stamp $@ --depfile $(@:.stamp=.d)

.PHONY: all
.DELETE_ON_ERROR:

all: $(patsubst %,build/%.stamp,skills module adapter lessons operators)

build/skills.stamp:
	$(AGENTMEM) compile-skill skills/shop-support --out build/skills --prune $(FLAGS)

build/docs.stamp:
	$(AGENTMEM) encode-docs handbook --out build/docs --prune $(FLAGS)

build/module.stamp: build/docs.stamp
	$(AGENTMEM) build-memorilla build/docs --out build/module.safetensors $(FLAGS)

build/facts.stamp:
	$(AGENTMEM) route facts/first.csv --out build/facts $(FLAGS)

# It changes the store that it reads, so it has no depfile: that would always be newer than its stamp.
build/adapter.stamp: build/facts.stamp
	$(AGENTMEM) consolidate build/facts --config $(CONFIG) --stamp $@

# From logs to guidelines, to SKILL.md folders, to compiled skills.
build/guidelines.stamp:
	$(AGENTMEM) extract-guidelines logs --out build/guidelines --no-model --prune $(FLAGS)

build/lesson-sources.stamp: build/guidelines.stamp
	$(AGENTMEM) export build/guidelines --format skill --out build/lesson-sources
	touch $@

build/lessons.stamp: build/lesson-sources.stamp
	$(AGENTMEM) compile-skill build/lesson-sources --out build/lessons --prune $(FLAGS)

build/operators.stamp:
	$(AGENTMEM) train-romem tasks.jsonl --out build/operators.safetensors $(FLAGS)

-include $(wildcard build/*.d)
