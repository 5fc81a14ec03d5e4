"""Whether a changed fact is retrieved in its newest form alone, and whether facts that can both hold stay."""

import random
import shutil

from agentmem_compilers.lifecycle.memory import FactMemory
from agentmem_compilers.lifecycle.settings import RecallSettings
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.collection.records import View
from agentmem_stores.sources.questions import Question
from tests.benchmarks.document_data import write_records
from tests.benchmarks.fact_data import records, reworded, stream, stripped
from tests.benchmarks.harness import agentmem

PAIRS, SPOKEN = 1000, "P1412"


def routed(bench, *batches):
    shutil.rmtree(store := bench.out / "updates", ignore_errors=True)
    for batch in batches:
        agentmem("route", write_records(bench.out / "batch.jsonl", batch), "--out", store, "--keep-all")
    return store


def retrieval(bench, triples, *, late=False):
    """Of (old, new, question). With `late`, the old facts arrive last, and only their dates tell the order."""
    olds, news = (
        [own[side] | {"id": f"{side}-{n}"} | ({"valid_from": date} if late else {}) for n, own in enumerate(triples)]
        for side, date in enumerate(("2020-01-01", "2024-01-01"))
    )
    path, questions = routed(bench, *((news, olds) if late else (olds, news))), [own[2] for own in triples]
    with Runtime(ModelSettings(text_only=True)) as runtime:
        memory = FactMemory.open(path, RecallSettings(), View(), runtime)
        given = [{entry.id for entry in found} for found in memory.recall([*map(Question.of, questions)])]
    described = agentmem("inspect", path).printed
    return {
        "pairs": len(triples),
        "newest only": sum(f"1-{n}" in ids and f"0-{n}" not in ids for n, ids in enumerate(given)),
        "old too": sum(f"0-{n}" in ids for n, ids in enumerate(given)),
        "listed": len(described["unsure"]),
    }


def with_another_answer(facts):
    """Each fact with an answer of another fact of its relation."""
    rng, answers = random.Random(0), {}
    for own in facts:
        answers.setdefault(own["relation_id"], set()).add(own["answers"][0])
    return [(own, rng.choice(sorted(answers[own["relation_id"]] - set(own["answers"])))) for own in facts]


def changed(record, answer):
    return answer.join(record["text"].rsplit(record["answers"][0], 1))


def updates(bench):
    zsre = [own for own in records(bench, "zsre") if own.get("update", own)["answers"] != own["answers"]][:PAIRS]
    edits = [(stripped(own), stripped(own) | own["update"], own["paraphrases"][0]) for own in zsre]
    pairs = with_another_answer([own for own in stream(bench) if own["relation_id"] != SPOKEN][:PAIRS])

    def bare(wording):
        return [({"text": own["text"]}, {"text": new}, own["question"]) for own, a in pairs if (new := wording(own, a))]

    return {
        "ZsRE": retrieval(bench, edits),
        "ZsRE, dates out of order": retrieval(bench, edits, late=True),
        "bare sentences, same wording": retrieval(bench, bare(changed)),
        "bare sentences, reworded": retrieval(bench, bare(reworded)),
    }


def compatible(bench):
    facts = records(bench, "pararel")
    spoken = with_another_answer([own for own in facts if own["relation_id"] == SPOKEN])
    two = [fact for own, a in spoken for fact in (own, own | {"id": None, "text": changed(own, a), "answers": [a]})]
    distinct = list({(own["subject"], own["relation_id"]): own for own in facts}.values())
    # Every subject of one relation also gets a fact of each other relation.
    kinds = {own["relation_id"]: own for own in facts}.values()
    subjects = [own["subject"] for own in facts if own["relation_id"] == "P19"][:50]
    shared = [{"text": own["text"].replace(own["subject"], subject, 1)} for subject in subjects for own in kinds]
    sets = {
        "two languages, with fields": [stripped(own) for own in two],
        "two languages, bare": [{"text": own["text"]} for own in two],
        "one subject, 22 relations, bare": shared,
        "all of ParaRel, bare": [{"text": own["text"]} for own in distinct],
    }
    described = {name: agentmem("inspect", routed(bench, own)).printed for name, own in sets.items()}
    return {name: [own["ledger"], own["superseded"], len(own["unsure"])] for name, own in described.items()}
