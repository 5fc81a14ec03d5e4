# `make` builds what has changed; `make test` fails unless each memory beats its controls.
KINDS = skills docs facts guidelines
AGENTMEM ?= agentmem
MIN_GAIN ?= 0.2
STAMP = --stamp $@ --depfile $(@:.stamp=.d)

.PHONY: all test serve
.DELETE_ON_ERROR:

all: $(KINDS:%=build/%.stamp)

test: $(KINDS:%=build/reports/%.md)

serve: all
	$(AGENTMEM) serve $(foreach kind,$(KINDS),--$(kind) build/$(kind))

build/skills.stamp:
	$(AGENTMEM) compile-skill skills --out build/skills $(STAMP)

build/docs.stamp:
	$(AGENTMEM) encode-docs docs --out build/docs $(STAMP)

# A fact that leaves its file is ended, and stays in the history; `agentmem forget` erases it.
build/facts.stamp:
	$(AGENTMEM) route facts --out build/facts $(STAMP)

# A lesson stays when its log is gone. One in a user's own words waits: see `agentmem review build/guidelines --pending`.
build/guidelines.stamp:
	$(AGENTMEM) extract-guidelines logs --out build/guidelines --no-model $(STAMP)

# Guidelines have no questions to be scored on here, so their report is the list of them.
build/reports/guidelines.md: build/guidelines.stamp
	$(AGENTMEM) export build/guidelines --format markdown --out $@

# A failed gate leaves its report as NAME.new.md, so that it can be read and is no finished target.
build/reports/%.md: tests/%.jsonl build/%.stamp
	rm -f $@
	$(AGENTMEM) eval --input $< --$* build/$* --controls-only --min-gain $(MIN_GAIN) --report $(@:.md=.new.md)
	mv $(@:.md=.new.md) $@

-include $(wildcard build/*.d)
