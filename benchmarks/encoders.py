"""Default recall under other encoders: is what bears on a question shown, and nothing when nothing does?"""

import json
import random
from functools import partial
from itertools import cycle
from statistics import fmean

import agentmem
from agentmem_compilers.facts.recall.prompting import Asking
from agentmem_compilers.facts.usage import FactUsage
from agentmem_compilers.models.settings import SMALL_DEFAULTS
from agentmem_stores.collection.records import View
from benchmarks import fact_data
from benchmarks.conversation_recall import Beam, turn_numbers
from benchmarks.harness import Bench, percent

ENCODERS = (
    SMALL_DEFAULTS[1],
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
TEST_USERS = (13, 14, 15)
FIXED_FLOOR = 0.35  # the rival: one floor on every encoder's own cosines


def fact_questions(bench):
    """Facts, each with a question in other words. The scale was chosen on the ends of these files."""
    count = bench.options.facts // 2
    pararel = [(fact["text"], fact_data.test_question(fact).text) for fact in fact_data.stream(bench)[:count]]
    return pararel + [(fact["text"], fact["paraphrases"][0]) for fact in fact_data.records(bench, "zsre")[:count]]


def off_topic(bench):
    requests = [json.loads(line)["text"] for line in (bench.data / "clinc150/clinc150.jsonl").open()]
    random.Random(0).shuffle(requests)
    return requests[: bench.options.requests]


def rates(bench, encoder, name, records, asked):
    """`asked` has each question's scope and text, and a test of what was recalled."""
    with agentmem.Memory(bench.out / f"{encoder.rpartition('/')[2]}-{name}", encoder=encoder) as memory:
        for record in records:
            memory.add(record)
        scopes, found = sorted({scope for scope, _, _ in asked}, key=str), {}
        for floor in (None, FIXED_FLOOR):
            recall = partial(memory._for_prompt, usage=FactUsage(fact_floor=floor))
            shown = [is_evidence(recall(Asking(text), View(scope))) for scope, text, is_evidence in asked]
            silent = [
                all(item.is_undated for item in recall(Asking(text), View(scope)))
                for text, scope in zip(off_topic(bench), cycle(scopes), strict=False)
            ]
            found["fixed" if floor else "default"] = fmean(shown), fmean(silent)
    return found


def of_facts(bench, encoder):
    pairs = fact_questions(bench)
    asked = [(None, question, partial(_has_text, text)) for text, question in pairs]
    return rates(bench, encoder, "facts", [text for text, _ in pairs], asked)


def of_turns(bench, encoder):
    """Only the users' own turns are kept, and the questions that those answer."""
    beam = Beam.of(bench, TEST_USERS)
    chats = [chat | {"messages": [t for t in chat["messages"] if t["role"] == "user"]} for chat in beam.chats]
    said = {(chat["scope"], turn["id"]) for chat in chats for turn in chat["messages"]}
    asked = [
        (question["scope"], question["question"], partial(_has_turn, evidence))
        for question in beam.asked
        if (evidence := {id for id in question["evidence"] if (question["scope"], id) in said})
    ]
    return rates(bench, encoder, "turns", chats, asked) | {"questions": len(asked)}


def _has_text(text, found):
    return any(item.text == text for item in found)


def _has_turn(evidence, found):
    return any(evidence.intersection(turn_numbers(item.turns)) for item in found)


if __name__ == "__main__":
    bench, tables = Bench("encoders", SMALL_DEFAULTS[1], facts=500, requests=300), []
    for name, measure in (("facts", of_facts), ("turns", of_turns)):
        results = {encoder: bench.measure(f"{encoder} {name}", measure, bench, encoder) for encoder in ENCODERS}
        rows = [(encoder, *map(percent, found["default"] + found["fixed"])) for encoder, found in results.items()]
        tables.append(((name, "evidence shown", "nothing shown", "evidence, fixed", "nothing, fixed"), rows))
    bench.show(tables)
