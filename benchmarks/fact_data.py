"""ParaRel's facts as a stream, and test questions in wordings that no data file has."""

import json
import random
from collections import defaultdict
from dataclasses import replace
from itertools import chain, islice

from agentmem_compilers.metrics import contains_answer
from agentmem_stores.sources.questions import Question

TEST_WORDINGS = {
    "P36": "Which city serves as the seat of government of {}?",
    "P37": "Which language has official status in {}?",
    "P19": "Where did {} come into the world?",
    "P20": "In what place did the life of {} end?",
    "P27": "Which country's nationality does {} hold?",
    "P30": "On what continent would I find {}?",
    "P17": "To visit {}, which country must I travel to?",
    "P159": "In what city does {} have its main office?",
    "P176": "What firm builds the {}?",
    "P178": "Which company created {}?",
    "P364": "In what language was {} first made?",
    "P407": "What language do I need in order to understand {}?",
    "P495": "What country does {} come from?",
    "P740": "In what city did {} get its start?",
    "P449": "Which network first showed {}?",
    "P413": "What is the role of {} on the field?",
    "P140": "What faith does {} follow?",
    "P106": "How does {} earn a living?",
    "P1412": "Which language would {} use in conversation?",
    "P937": "In what city was the career of {} based?",
    "P127": "Whose property is {}?",
    "P108": "Which organisation pays the salary of {}?",
}
# For each relation, another that fits its subjects and has another kind of answer.
_OTHER_RELATIONS = (
    dict.fromkeys(("P19", "P20", "P27", "P937", "P1412"), "P106")
    | dict.fromkeys(("P106", "P108", "P140", "P413"), "P19")
    | dict.fromkeys(("P176", "P178", "P449", "P127"), "P495")
    | dict.fromkeys(("P364", "P407", "P495", "P159", "P740"), "P127")
    | {"P36": "P30", "P37": "P30", "P30": "P37", "P17": "P140"}
)


def records(bench, name):
    return [json.loads(line) for line in (bench.data / f"facts/{name}.jsonl").read_text("utf-8").splitlines()]


def test_question(record):
    text = record.get("asked") or TEST_WORDINGS[record["relation_id"]].format(record["subject"])
    return replace(Question.of(text, record["id"]), answers=tuple(record["answers"]))


def _is_fair(record):
    """A question that holds its own answer cannot be scored."""
    return not contains_answer(test_question(record).text, record["answers"])


def about_other_relations(bench, facts):
    """For each data set, its records with test questions about the same subjects, to which their answers are wrong."""
    probes = {row["id"]: row["probes"] for row in records(bench, "zsre_other_relations")}
    pararel = [fact | {"relation_id": _OTHER_RELATIONS[fact["relation_id"]]} for fact in facts if "relation_id" in fact]
    zsre = [
        fact | {"asked": probe["prompt"]}
        for fact in facts
        for probe in probes.get(fact["id"], ())
        if not contains_answer(" ".join(probe["answers"]), fact["answers"])
    ]
    return {"ParaRel": [*filter(_is_fair, pararel)], "ZsRE": [*filter(_is_fair, zsre)]}


def stream(bench):
    """One fact a subject, shuffled.

    The benchmark takes facts from the start. Defaults were tuned on facts from the end.
    """
    random.Random(0).shuffle(facts := records(bench, "pararel"))
    return list({fact["subject"].casefold(): fact for fact in filter(_is_fair, facts)}.values())


def facts_of_rounds(bench):
    """Of each 100, 60 are the stream's, 20 are pairs of ParaRel's that share a subject, and 20 are ZsRE's."""
    by_subject = defaultdict(dict)
    for fact in filter(_is_fair, records(bench, "pararel")):
        by_subject[fact["subject"].casefold()][fact["relation_id"]] = fact
    pairs = [[*facts.values()] for facts in by_subject.values() if len(facts) == 2]
    random.Random(0).shuffle(pairs)
    single = (fact for fact in stream(bench) if len(by_subject[fact["subject"].casefold()]) == 1)
    shared = chain.from_iterable(pairs)
    zsre = filter(_is_fair, (fact | {"asked": fact["paraphrases"][0]} for fact in records(bench, "zsre")))
    while True:
        yield from (*islice(single, 60), *islice(shared, 20), *islice(zsre, 20))


def stripped(record):
    unseen = ("paraphrases", "relation_id", "update", "asked")
    return {name: value for name, value in record.items() if name not in unseen}


def reworded(record, answer):
    """Return a bare sentence from another of ParaRel's templates, or None if the record has no other."""
    stems = [stem for stem in record["paraphrases"] if not record["text"].startswith(stem) and not stem.endswith(",")]
    return f"{random.Random(record['id']).choice(stems)} {answer}." if stems else None
