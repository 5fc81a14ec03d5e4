"""Whether a changed fact is retrieved in its newest form alone, and whether facts that can both hold stay."""

import random
import shutil

from agentmem_compilers.facts.source import FactMemory
from agentmem_compilers.facts.usage import FactUsage
from agentmem_compilers.jobs.usage import Surroundings
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.collection.records import View
from agentmem_stores.sources.questions import Question
from benchmarks.document_data import write_records
from benchmarks.fact_data import records, reworded, stream, stripped
from benchmarks.harness import agentmem

PAIRS, SPOKEN = 1000, "P1412"


def routed(bench, *batches):
    shutil.rmtree(store := bench.out / "updates", ignore_errors=True)
    for batch in batches:
        agentmem(
            "route", write_records(bench.out / "batch.jsonl", batch), "--out", store, "--keep-all", "--keep-missing"
        )
    return store


def retrieval(bench, triples, *, late=False):
    """Count what is retrieved for (old, new, question) triples.

    With `late`, the old facts arrive last, and only their dates tell the order.
    """
    olds, news = (
        [
            triple[side] | {"id": f"{side}-{n}"} | ({"valid_from": date} if late else {})
            for n, triple in enumerate(triples)
        ]
        for side, date in enumerate(("2020-01-01", "2024-01-01"))
    )
    path, questions = routed(bench, *((news, olds) if late else (olds, news))), [triple[2] for triple in triples]
    with Runtime(ModelSettings(text_only=True)) as runtime:
        memory = FactMemory.open(FactUsage(facts=path), Surroundings(runtime, View(), 0, has_compiled=False), runtime)
        given = [
            {item.id for item in found if item.entry} for found in memory.recollect([*map(Question.of, questions)])
        ]
    described = agentmem("inspect", path).printed
    return {
        "pairs": len(triples),
        "newest only": sum(f"1-{n}" in ids and f"0-{n}" not in ids for n, ids in enumerate(given)),
        "old too": sum(f"0-{n}" in ids for n, ids in enumerate(given)),
        "listed": len(described["unsure"]),
    }


def with_another_answer(facts):
    """Pair each fact with the answer of another fact of its relation."""
    rng, answers = random.Random(0), {}
    for fact in facts:
        answers.setdefault(fact["relation_id"], set()).add(fact["answers"][0])
    return [(fact, rng.choice(sorted(answers[fact["relation_id"]] - set(fact["answers"])))) for fact in facts]


def changed(record, answer):
    return answer.join(record["text"].rsplit(record["answers"][0], 1))


def updates(bench):
    zsre = [
        record for record in records(bench, "zsre") if record.get("update", record)["answers"] != record["answers"]
    ][:PAIRS]
    edits = [(stripped(record), stripped(record) | record["update"], record["paraphrases"][0]) for record in zsre]
    pairs = with_another_answer([record for record in stream(bench) if record["relation_id"] != SPOKEN][:PAIRS])

    def bare(wording):
        return [
            ({"text": record["text"]}, {"text": new}, record["question"])
            for record, a in pairs
            if (new := wording(record, a))
        ]

    return {
        "ZsRE": retrieval(bench, edits),
        "ZsRE, dates out of order": retrieval(bench, edits, late=True),
        "bare sentences, same wording": retrieval(bench, bare(changed)),
        "bare sentences, reworded": retrieval(bench, bare(reworded)),
    }


def compatible(bench):
    facts = records(bench, "pararel")
    spoken = with_another_answer([fact for fact in facts if fact["relation_id"] == SPOKEN])
    two = [fact for old, a in spoken for fact in (old, old | {"id": None, "text": changed(old, a), "answers": [a]})]
    distinct = list({(fact["subject"], fact["relation_id"]): fact for fact in facts}.values())
    # Every subject of one relation also gets a fact of each other relation.
    kinds = {fact["relation_id"]: fact for fact in facts}.values()
    subjects = [fact["subject"] for fact in facts if fact["relation_id"] == "P19"][:50]
    shared = [{"text": fact["text"].replace(fact["subject"], subject, 1)} for subject in subjects for fact in kinds]
    sets = {
        "two languages, with fields": [stripped(fact) for fact in two],
        "two languages, bare": [{"text": fact["text"]} for fact in two],
        "one subject, 22 relations, bare": shared,
        "all of ParaRel, bare": [{"text": fact["text"]} for fact in distinct],
    }
    described = {name: agentmem("inspect", routed(bench, batch)).printed for name, batch in sets.items()}
    return {name: [store["ledger"], store["superseded"], len(store["unsure"])] for name, store in described.items()}
