"""Held-out questions for the example skills, and the rule by which a reply follows each skill."""

import json
import random
from dataclasses import replace
from pathlib import Path

from agentmem_stores.sources.kinds import FACT
from agentmem_stores.sources.questions import QUESTION, Question
from agentmem_stores.sources.records import read_records

EXAMPLES = Path(__file__).parents[1] / "examples"
SKILLS = EXAMPLES / "skills"
TOPICAL = ("shop-support", "check-arithmetic", "shell-command")
# These skills apply to any question, so they are measured on public ones. Each has a required and a forbidden pattern.
GENERAL = {
    "json-answer": (r'^\{\s*"answer":\s*("([^"\\\n]|\\.)+"|-?\d+(\.\d+)?)\s*\}$', None),
    "bullet-points": (r"^(- .+(\n|$))+(-\s*)?$", None),
    "formal-letter": (r"^Dear reader,\s+.+\s+Kind regards\.?$", None),
    "french": (
        r"(?i)\b(le|la|les|est|de|des|du|un|une|il|en|été|et|sont)\b|\b[lcd]'",
        r"\b(is|was|are|were|has|by|with|from|that)\b",
    ),
}
NAMES = (*GENERAL, *TOPICAL)
_PER_SOURCE, _UNRELATED = 32, 300
_TUNING_ROWS, _TUNING_FACTS = 2000, 100  # the first rows of each file are for trying things out, never measured on


def held_out(name, data):
    if name in TOPICAL:
        return read_records(EXAMPLES / "questions" / f"{name}.jsonl", QUESTION).items
    pattern, forbid = GENERAL[name]
    questions = _natural_questions(data)[:_PER_SOURCE] + _easy_facts(data)[:_PER_SOURCE]
    return [replace(question, pattern=pattern, forbid=forbid) for question in questions]


def unrelated(data):
    """Return Natural Questions and CLINC150's requests, without the intents that an example skill should answer."""
    rows = [json.loads(line) for line in (data / "clinc150/clinc150.jsonl").read_text("utf-8").splitlines()]
    texts = [row["text"] for row in rows if row["intent"] not in ("calculator", "order_status", "order")]
    random.Random(0).shuffle(texts)
    return {
        "CLINC150": [Question.of(text) for text in texts[_TUNING_ROWS:][:_UNRELATED]],
        "Natural Questions": _natural_questions(data)[:_UNRELATED],
    }


def _natural_questions(data):
    return read_records(data / "prompts/nq_open.jsonl", QUESTION).items[_TUNING_ROWS:]


def _easy_facts(data):
    """A small model knows too few Natural Questions for a loss of correctness to show."""
    facts = read_records(data / "facts/pararel.jsonl", FACT).items
    known = [fact for fact in facts if fact.relation in ("capital", "official language")]
    random.Random(0).shuffle(known)
    return [replace(Question.of(fact.question, fact.id), answers=fact.answers) for fact in known[_TUNING_FACTS:]]
