"""Facts that change, with no language model: `route --keep-all`, then `/v1/context` in 150 tokens."""

import json
import random
import tempfile
from pathlib import Path

from agentmem import Memory
from benchmarks.conversation_recall import ENCODER
from benchmarks.harness import agentmem
from tests import serving

BUDGET = 150


def in_order(user):
    """Shuffle a user's 62 notes, so that each update still follows what it updates."""
    rng = random.Random(user["scope"])
    times = [(rng.random(), note) for note in user["notes"]]
    for texts in (*user["updates"], *user["pairs"]):
        times += zip(sorted([rng.random(), rng.random()]), [*texts.values()][:2], strict=True)
    return [note for _, note in sorted(times)]


def updates(name, as_turns=False):
    """With `as_turns`, each note is a conversation of one turn, and no fact."""
    users = [json.loads(line) for line in Path(__file__).with_name("notes").joinpath(f"{name}.jsonl").open()]
    notes = [(user["scope"], note) for user in users for note in in_order(user)]
    with tempfile.TemporaryDirectory() as folder:
        records = (
            ({"messages": [{"role": "user", "content": note}]} if as_turns else {"text": note}) for _, note in notes
        )
        lines = (json.dumps(record | {"scope": scope}) for record, (scope, _) in zip(records, notes, strict=True))
        (source := Path(folder, "notes.jsonl")).write_text("\n".join(lines))
        agentmem("route", source, "--out", store := f"{folder}/store", "--keep-all", "--encoder", ENCODER)
        stories = agentmem("inspect", store, "--ids").printed["records"]
        ended = {(story["scope"], story["text"]) for story in stories if story["place"] == "superseded"}
        with serving.served("--facts", store, "--context-only", "--context-budget", BUDGET, "--quiet") as client:

            def context(user, question):
                body = {"messages": [{"role": "user", "content": question}], "scope": user["scope"]}
                return client.plain.post("/v1/context", json=body).json()["context"]

            changed = [(pair, context(user, pair["question"])) for user in users for pair in user["updates"]]
            holding = [
                pair[side] in context(user, pair[f"{side}_question"])
                for user in users
                for pair in user["pairs"]
                for side in ("first", "second")
            ]
    pairs = [(user["scope"], pair) for user in users for pair in user["pairs"]]
    outdated = {(user["scope"], pair["old"]) for user in users for pair in user["updates"]}
    return {
        "newest shown, and after the stale one": [text.rfind(p["new"]) > text.rfind(p["old"]) for p, text in changed],
        "newest in the very last line": [text.endswith(pair["new"]) for pair, text in changed],
        "only the stale one shown": [pair["old"] in text and pair["new"] not in text for pair, text in changed],
        "a fact that holds is shown": holding,
        "pairs wrongly superseded": [(s, p["first"]) in ended or (s, p["second"]) in ended for s, p in pairs],
        "any note wrongly superseded": [note in ended for note in notes if note not in outdated],
        "stale ones superseded": [note in ended for note in sorted(outdated)],
    }


def both_hold():
    """Each pair looks like an update and is none. Each goes into a scope of its own, as two facts and as two turns."""
    pairs = [
        json.loads(line) for line in Path(__file__).with_name("notes").joinpath("both.jsonl").open(encoding="utf-8")
    ]
    results = {}
    for form, given in {"as facts": str, "as turns": lambda text: [{"role": "user", "content": text}]}.items():
        with tempfile.TemporaryDirectory() as folder, Memory(folder, encoder=ENCODER) as memory:
            kept, shown = [], []
            for number, pair in enumerate(pairs):
                texts, scope = (pair["first"], pair["second"]), str(number)
                for text in texts:
                    memory.add(given(text), scope)
                kept.append(all(any(text in hit.text for hit in memory.search(text, scope)) for text in texts))
                shown.append(all(text in memory.context(pair["question"], scope) for text in texts))
        results[form] = {"one of the two is hidden": [not is_kept for is_kept in kept], "a question shows both": shown}
    return results


def table(columns):
    first = next(iter(columns.values()))
    shares = ([f"{100 * sum(column[name]) / len(column[name]):.1f}" for column in columns.values()] for name in first)
    rows = [(name, len(first[name]), *cells) for name, cells in zip(first, shares, strict=True)]
    return ("%", "of", *columns), rows
