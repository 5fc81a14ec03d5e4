"""Recognising a bare sentence that says a trained fact again in other words."""

from dataclasses import replace

from agentmem_compilers.facts import lexicon as english
from agentmem_compilers.facts.wordings import given_questions, name_words, probe_of
from agentmem_compilers.metrics import contains_answer
from agentmem_stores.facts.records import LedgerEntry, Probe
from agentmem_stores.sources.kinds import Fact


def borrowed_probe(fact: Fact, trained: LedgerEntry) -> Probe | None:
    """Return the `trained` fact's question, with a gap in the new sentence, if the two seem to say the same.

    A small model writes poor questions, and code may take the wrong words for the answer. The fact is still dropped
    only if the model fills that gap, so a wrong match costs a probe.
    """
    if not (probe := trained.probe) or fact.answers or given_questions(fact) or english.NEGATION.search(fact.text):
        return None
    names = name_words(trained.fact, probe)
    if not names or not names <= set(english.content(fact.text)) or not contains_answer(fact.text, probe.answers):
        return None
    relations = english.relations(fact.text), english.relations(trained.fact.text)
    if all(relations) and relations[0].isdisjoint(relations[1]):  # one may be born and die in the same town
        return None
    borrowed = probe_of(replace(fact, answers=probe.answers), probe.questions[:1])
    return borrowed if borrowed and borrowed.cloze else None
