"""Evidence recall on BEAM, in ten hits and in a budget of tokens, beside plain rivals on the same encoder."""

import json
import sqlite3
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean

import numpy as np

import agentmem
from agentmem_compilers.facts.recall.prompting import DEFAULT_BUDGET, Asking
from agentmem_compilers.facts.usage import FactUsage
from agentmem_compilers.models.request import without_tags
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import SMALL_DEFAULTS, ModelSettings
from agentmem_compilers.models.tokens import estimate_tokens
from agentmem_stores.collection.records import View
from agentmem_stores.collection.words import match_expression
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.vector_scan import unpacked
from benchmarks import harness

ENCODER, HITS = SMALL_DEFAULTS[1], 10
RIVALS_HITS, TEN_HITS = 30, "ten hits"
BUDGETS = {"a budget of 500": 500, "the default budget": DEFAULT_BUDGET}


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
    session = {(chat["scope"], turn["id"]): chat["id"] for chat in beam.chats for turn in chat["messages"]}
    sessions = [
        bool(hits) and session[q["scope"], hits[0][0][0]] in {session[q["scope"], id] for id in q["evidence"]}
        for q, hits in zip(beam.asked, found, strict=True)
    ]
    tokens = mean(sum(encoder().count([text for _, text in hits])) for hits in found)
    return {"recalls": recalls, "tokens": tokens, "updates": updates, "sessions": sessions}


def within(hits, budget):
    """A rival's best hits that fit, by the estimate that `context` uses. They need no dates and no tags."""
    kept = []
    for ids, text in hits:
        if (tokens := estimate_tokens(text) + 1) <= budget:
            kept.append((ids, text))
            budget -= tokens
    return kept


def every_way(beam, found):
    """Score a rival's hits by the first ten, and by what fits each budget."""
    ways = {TEN_HITS: [hits[:HITS] for hits in found]}
    ways |= {name: [within(hits, budget) for hits in found] for name, budget in BUDGETS.items()}
    return {name: scored(beam, hits) for name, hits in ways.items()}


def filled(path, beam, encoder=ENCODER):
    memory = agentmem.Memory(path, encoder=encoder)
    for chat in beam.chats:
        memory.add(chat)
    return memory


def turn_numbers(ids):
    return [int(id.rpartition("#")[2]) for id in ids]


def ours(folder, beam):
    with filled(folder / "memory", beam) as memory:
        ways = {TEN_HITS: [memory.search(q["question"], q["scope"], count=HITS) for q in beam.asked]}
        ways |= {name: [in_context(memory, q, budget) for q in beam.asked] for name, budget in BUDGETS.items()}
    return {name: scored(beam, [[as_hit(item) for item in items] for items in found]) for name, found in ways.items()}


def in_context(memory, question, budget=None):
    """The memories that `context` shows."""
    text, scope = question["question"], question["scope"]
    shown = memory.context(text, scope, budget=budget)
    found = memory._for_prompt(Asking(text, budget=budget), View(scope), FactUsage())
    return [item for item in found if without_tags(item.shown) in shown]


def as_hit(item):
    return turn_numbers(item.metadata["turns"]), item.text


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

    return every_way(beam, [[(shown(hit), hit["text"]) for hit in row["hits"]] for row in printed])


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
            if scope == question["scope"] and len(best) < RIVALS_HITS:
                best.setdefault(id, text)
        return [([id], text) for id, text in best.items()]

    orders = {"BM25": by_words, "the bare encoder": lambda text: np.argsort(-vectors @ encoder().queries([text])[0])}
    return {name: every_way(beam, [hits(question, order) for question in beam.asked]) for name, order in orders.items()}


def mem0(folder, beam):
    (given := folder / "mem0.json").write_text(json.dumps({"chats": beam.chats, "asked": beam.asked}))
    with tempfile.TemporaryDirectory() as store:
        found = harness.run_python(Path(__file__).with_name("peers.py"), "mem0_turns", given, store).printed
    ids = {(scope, turn["content"]): turn["id"] for scope, turn in beam.turns}
    rows = zip(beam.asked, found, strict=True)
    return every_way(beam, [[([ids[question["scope"], text]], text) for text in texts] for question, texts in rows])


def table(results, ours_name, way):
    def row(name, result):
        lead = harness.paired_difference(results[ours_name][way]["recalls"], result["recalls"], 1)
        shares = (f"{100 * mean(values):.1f}" for values in (result["recalls"], [not r for r in result["recalls"]]))
        updates = f"{sum(result['updates'])} of {len(result['updates'])}"
        session = harness.percent(mean(result["sessions"])) if way == TEN_HITS else "-"
        return name, *shares, lead if name != ours_name else "-", f"{result['tokens']:,.0f}", updates, session

    header = ("recall, %", "no evidence, %", "our lead", "tokens", "update found", "first hit's session, %")
    return (way, *header), [row(name, result[way]) for name, result in results.items()]
