"""Storing turns against mem0ai, and searching many of them with and without a scope."""

import os
import time
from statistics import median

import numpy as np

from agentmem_compilers.facts.folder import FactFolder
from agentmem_compilers.facts.routing.intake import new_store
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.workflows.memory import ServedMemory
from agentmem_stores.collection.records import View
from agentmem_stores.facts.incoming import IncomingChat
from agentmem_stores.facts.ledger_writer import open_writer
from agentmem_stores.facts.new_turns import store_turns
from agentmem_stores.sources.conversations import USER, Conversation, Said
from benchmarks.conversation_recall import ENCODER
from benchmarks.speed import column, side_by_side

TURNS, TURNS_A_CONVERSATION, SCOPES = 100_000, 50, 100


def storing(bench, size, count):
    """Measure the rate of storing `count` sentences as users' turns, with `size` turns in each call."""
    sentences = column(bench, "facts/pararel", "text")[:count]
    sides = ["our_turns", "our_int8_turns", *["mem0_facts"] * ("MEM0_PACKAGES" in os.environ)]
    runs = side_by_side(bench, sides, [sentences[start : start + size] for start in range(0, count, size)])
    return {side: count / run["seconds"] for side, run in runs.items()}


def searching(bench):
    """Each turn is two real sentences with their mean vector. One scope has half of them, and 100 share the rest."""
    sentences = column(bench, "clinc150/clinc150", "text")[::4]
    questions, random = column(bench, "clinc150/clinc150", "text")[1::200][:50], np.random.default_rng(0)
    with Runtime(ModelSettings(encoder=ENCODER, text_only=True)) as runtime:
        if not (path := bench.out / "large").exists():
            new_store(path, runtime).close()
            fill(path, sentences, runtime.encoder.documents(sentences), random)
        folder, seconds = FactFolder(path, runtime), {}
        views = {"every scope": View(all_scopes=True), "a scope of half": View("half"), "one of 500": View("user-1")}
        for question in questions:
            for name, view in views.items():
                started = time.perf_counter()
                assert ServedMemory(folder, view).search(question)
                seconds.setdefault(name, []).append(time.perf_counter() - started)
    return {name: {"first": times[0], "median": median(times[1:])} for name, times in seconds.items()}


def fill(path, sentences, vectors, random, turns=TURNS):
    with open_writer(path) as writer, writer.change():
        for number in range(turns // TURNS_A_CONVERSATION):
            pairs = random.integers(len(sentences), size=(TURNS_A_CONVERSATION, 2))
            means = {
                f"{sentences[first]}. {sentences[second]}.": vectors[first] + vectors[second] for first, second in pairs
            }
            scope = "half" if number % 2 else f"user-{number // 2 % SCOPES}"
            conversation = Conversation([Said(USER, USER, text) for text in means], str(number), scope)

            def passages(turn, means=means):
                return [(turn.text, means[turn.text] / np.linalg.norm(means[turn.text]))]

            store_turns(writer.database, IncomingChat(conversation, ""), writer.now(), passages)


def tables(results):
    names = {"our_turns": "ours", "our_int8_turns": "ours, 8 bits", "mem0_facts": "mem0ai"}
    ways = ("a batch of 1,000", "one at a time")
    rates = [
        (name, *(f"{results[way][side]:.0f}" for way in ways))
        for side, name in names.items()
        if side in results[ways[0]]
    ]
    times = [(name, *(f"{1000 * t[key]:.0f}" for key in ("median", "first"))) for name, t in results["search"].items()]
    return [(("turns stored a second", *ways), rates), ((f"a search in {TURNS:,} turns", "ms", "the first, ms"), times)]
