"""Evidence recall in ten hits on BEAM: ours, the document store, and the plain rivals on the same encoder."""

import json
import sqlite3
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean

import numpy as np

import agentmem
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import SMALL_DEFAULTS, ModelSettings
from agentmem_stores.collection.words import match_expression
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.vector_scan import unpacked
from benchmarks import harness

ENCODER, RERANKER, HITS = SMALL_DEFAULTS[1], "cross-encoder/ms-marco-MiniLM-L6-v2", 10


@dataclass
class Beam:
    chats: list
    questions: list

    @classmethod
    def of(cls, bench, users):
        chats, questions = (
            [record for line in (bench.data / f"beam/{name}.jsonl").open() if (record := json.loads(line))]
            for name in ("chats", "questions")
        )
        scopes = {f"user-{number}" for number in users}
        return cls([c for c in chats if c["scope"] in scopes], [q for q in questions if q["scope"] in scopes])

    @property
    def asked(self):
        return [question for question in self.questions if question["evidence"]]

    @property
    def turns(self):
        return [(chat["scope"], turn) for chat in self.chats for turn in chat["messages"]]


@cache
def encoder():
    return Runtime(ModelSettings(encoder=ENCODER, text_only=True)).encoder


def scored(beam, found):
    """`found` has, for each question, its hits as (the ids of the turns shown, the text shown)."""
    shown = [{id for ids, _ in hits for id in ids} for hits in found]
    recalls = [
        len(ids & set(q["evidence"])) / len(set(q["evidence"])) for q, ids in zip(beam.asked, shown, strict=True)
    ]
    updates = [bool(ids & set(q["newest"])) for q, ids in zip(beam.asked, shown, strict=True) if "newest" in q]
    tokens = mean(sum(encoder().count([text for _, text in hits])) for hits in found)
    return {"recalls": recalls, "tokens": tokens, "updates": updates}


def filled(path, beam, **options):
    memory = agentmem.Memory(path, encoder=ENCODER, **options)
    for chat in beam.chats:
        memory.add(chat)
    return memory


def turn_numbers(ids):
    return [int(id.rpartition("#")[2]) for id in ids]


def ours(folder, beam, options):
    with filled(folder / ("int8" if options.get("int8") else "memory"), beam, **options) as memory:
        found = [memory.search(question["question"], question["scope"], count=HITS) for question in beam.asked]
    return scored(beam, [[(turn_numbers(hit.metadata["turns"]), hit.text) for hit in hits] for hits in found])


def documents(folder, beam):
    """`encode-docs` and `search`. A hit counts for each turn of its exchange of which it shows any words."""
    for name, records in (("chats", beam.chats), ("asked", beam.asked)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    with tempfile.TemporaryDirectory() as store:
        harness.agentmem("encode-docs", folder / "chats.jsonl", "--out", f"{store}/docs", "--encoder", ENCODER)
        printed = harness.agentmem_lines("search", f"{store}/docs", "--input", folder / "asked.jsonl", "-k", HITS)
    turns = {chat["id"]: chat["messages"] for chat in beam.chats}

    def shown(hit):
        start = int(hit["source"].rpartition("#turn=")[2]) - 1
        (asking, reply), words = turns[hit["id"]][start : start + 2], hit["text"]
        is_asking = "] user:" in words[:40]
        return [
            turn["id"]
            for turn, is_in in ((asking, is_asking), (reply, not is_asking or "\nassistant:" in words))
            if is_in
        ]

    return scored(beam, [[(shown(hit), hit["text"]) for hit in row["hits"]] for row in printed])


def plain_rivals(folder, beam):
    """BM25 and the bare encoder, over the passages that `ours` stored. A turn is shown once, by its best passage."""
    with FactStore(folder / "memory") as store:
        sql = "SELECT turns.scope, id, passages.text, vector FROM passages JOIN turns ON turns.key = turn"
        scopes, ids, texts, packed = zip(*store.database.run(sql), strict=True)
        vectors = unpacked(store.database, packed, store.space.width)
    rows, words = list(zip(scopes, turn_numbers(ids), texts, strict=True)), sqlite3.connect(":memory:")
    words.execute("CREATE VIRTUAL TABLE words USING fts5(text, tokenize='porter unicode61')")
    words.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", enumerate(text for *_, text in rows))

    def by_words(text):
        matches = words.execute("SELECT rowid FROM words WHERE words MATCH ? ORDER BY rank", [match_expression(text)])
        return [row for (row,) in matches]

    def hits(question, order):
        best = {}
        for scope, id, text in (rows[row] for row in order(question["question"])):
            if scope == question["scope"] and len(best) < HITS:
                best.setdefault(id, text)
        return [([id], text) for id, text in best.items()]

    orders = {"BM25": by_words, "the bare encoder": lambda text: np.argsort(-vectors @ encoder().queries([text])[0])}
    return {name: scored(beam, [hits(question, order) for question in beam.asked]) for name, order in orders.items()}


def mem0(folder, beam):
    (given := folder / "mem0.json").write_text(json.dumps({"chats": beam.chats, "asked": beam.asked}))
    with tempfile.TemporaryDirectory() as store:
        found = harness.run_python(Path(__file__).with_name("peers.py"), "mem0_turns", given, store).printed
    ids = {(scope, turn["content"]): turn["id"] for scope, turn in beam.turns}
    rows = zip(beam.asked, found, strict=True)
    return scored(beam, [[([ids[question["scope"], text]], text) for text in texts] for question, texts in rows])


def table(results, ours_name):
    def row(name, result):
        lead = 100 * (np.array(results[ours_name]["recalls"]) - result["recalls"])
        margin = 1.96 * lead.std(ddof=1) / len(lead) ** 0.5
        shown = f"{lead.mean():.1f} ± {margin:.1f}" if name != ours_name else "-"
        updates = f"{sum(result['updates'])} of {len(result['updates'])}"
        return name, f"{100 * mean(result['recalls']):.1f}", shown, f"{result['tokens']:,.0f}", updates

    header = (f"{len(results[ours_name]['recalls'])} questions", "recall, %", "our lead", "tokens", "update found")
    return header, [row(*item) for item in results.items()]
