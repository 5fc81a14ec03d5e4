"""Spill: a trained answer that turns up in questions about other relations of its subject.

Taught a birthplace, an adapter also gives it as a profession. So each subject is asked about the common relations in
`relations.txt`. Most of them are trained on, and every fourth is kept for the test.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np

from agentmem_compilers.facts import english
from agentmem_compilers.facts.probing import GenerateTexts, asking, name_words, named_span
from agentmem_compilers.metrics import contains_answer, difference_interval
from agentmem_stores.artifact import Array
from agentmem_stores.facts.records import Probe, plain
from agentmem_stores.sources.kinds import Fact

_NEAR_RELATIONS = 4  # a fact may rightly answer those that are nearest to its own questions
_TESTED_EVERY = 4
_TESTS_A_FACT = 2
_ANY_SUBJECT = "X"
# An adapter that is held back only in whole questions still gives its answer to anything else that names the subject.
_FRAGMENTS = ("{} NAME", "NAME of {}", "The NAME of {} is")


@dataclass(frozen=True)
class OtherQuestions:
    """Questions about a fact's subject that the fact does not answer. `training` and `tests` share no relation."""

    training: Sequence[str]
    tests: Sequence[str]


@dataclass(frozen=True)
class Spill:
    """The share of `asked` questions whose reply holds the fact's answer, less that share with no adapter.

    `least` is the low end of its 95 % interval. `questions` has, by key, a question into which a fact spilled.
    """

    asked: int
    share: float
    least: float
    questions: Mapping[int, str]


def other_questions(
    wanted: Collection[int],
    facts: Mapping[int, Fact],
    probes: Mapping[int, Probe],
    embed: Callable[[Sequence[str]], Array],
) -> dict[int, OtherQuestions]:
    """Return questions for each `wanted` fact that names a subject. They avoid the relations of all its other facts."""
    subjects = {key: subject for key, probe in probes.items() if (subject := subject_of(facts[key], probe))}
    wanted_subjects = {plain(subjects[key]) for key in wanted if key in subjects}
    subjects = {key: subject for key, subject in subjects.items() if plain(subject) in wanted_subjects}
    if not subjects:
        return {}
    relations, taken = common_relations(), defaultdict[str, set[int]](set)
    vectors = embed([wording.format(_ANY_SUBJECT) for wordings in relations for wording in wordings])  # [R * W, D]
    own = embed([probes[key].first_question.replace(subject, _ANY_SUBJECT) for key, subject in subjects.items()])
    for subject, vector in zip(subjects.values(), own, strict=True):
        nearness = (vectors @ vector).reshape(len(relations), -1).max(axis=1)  # [R]
        taken[plain(subject)].update(np.argsort(-nearness)[:_NEAR_RELATIONS].tolist())

    found = {}
    for key in filter(subjects.__contains__, wanted):
        subject = subjects[key]
        training, tests = list[str](), list[str]()
        for number, wordings in enumerate(relations):
            if number not in taken[plain(subject)]:
                questions = (wording.format(subject) for wording in wordings)
                fair = [question for question in questions if not contains_answer(question, probes[key].answers)]
                (training if (number + 1) % _TESTED_EVERY else tests).extend(fair)
        found[key] = OtherQuestions(training, random.Random(key).sample(tests, min(len(tests), _TESTS_A_FACT)))
    return found


def subject_of(fact: Fact, probe: Probe) -> str:
    """Return the fact's own subject, or else the words of its question from the first name to the last."""
    if fact.subject:
        return fact.subject
    words = english.tokens(probe.first_question)
    return " ".join(words[place] for place in named_span(words, name_words(fact, probe)))


def measure_spill(
    tests: Mapping[int, Sequence[str]], probes: Mapping[int, Probe], adapted: GenerateTexts, base: GenerateTexts
) -> Spill:
    asked = [(key, question) for key, questions in tests.items() for question in questions]
    if not asked:
        return Spill(0, 0.0, 0.0, {})
    requests = [asking(question) for _, question in asked]
    rises = [
        contains_answer(after, probes[key].answers) - contains_answer(before, probes[key].answers)
        for (key, _), after, before in zip(asked, adapted(requests), base(requests), strict=True)
    ]
    least, _ = difference_interval(rises, [key for key, _ in asked])
    questions = {key: question for (key, question), rise in zip(asked, rises, strict=True) if rise > 0}
    return Spill(len(asked), sum(rises) / len(asked), least, questions)


@cache
def common_relations() -> list[list[str]]:
    """Each relation has as many wordings, with {} for the subject. A line has its name, and then its questions."""
    lines = files(__package__).joinpath("relations.txt").read_text("utf-8").splitlines()
    rows = (line.split(" | ") for line in lines)
    return [[*questions, *(form.replace("NAME", name) for form in _FRAGMENTS)] for name, *questions in rows]
