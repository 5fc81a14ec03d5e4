"""ParaRel's facts as a stream, and test questions in wordings that no data file has."""

import json
import random
from dataclasses import replace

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
    question = Question.of(TEST_WORDINGS[record["relation_id"]].format(record["subject"]), record["id"])
    return replace(question, answers=tuple(record["answers"]))


def about_something_else(record):
    """The record with a test question about the same subject, to which its answers are wrong."""
    return record | {"relation_id": _OTHER_RELATIONS[record["relation_id"]]}


def stream(bench):
    """One fact a subject, shuffled. A question that holds its own answer cannot be scored, and is left out.

    The benchmark takes facts from the start. Defaults were tuned on facts from the end.
    """
    random.Random(0).shuffle(facts := records(bench, "pararel"))
    fair = (fact for fact in facts if not contains_answer(test_question(fact).text, fact["answers"]))
    return list({fact["subject"].casefold(): fact for fact in fair}.values())


def stripped(record):
    return {name: value for name, value in record.items() if name not in ("paraphrases", "relation_id", "update")}


def reworded(record, answer):
    """Return a bare sentence from another of ParaRel's templates, or None if the record has no other."""
    stems = [stem for stem in record["paraphrases"] if not record["text"].startswith(stem) and not stem.endswith(",")]
    return f"{random.Random(record['id']).choice(stems)} {answer}." if stems else None
