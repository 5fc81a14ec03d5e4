"""Compiled agents under their guards, before a server on loopback that replays the logs as the large model.

It shares its builds and their answers with `benchmarks.tools`.
"""

import json
import random
import time
from dataclasses import replace
from math import ceil
from statistics import fmean, median
from types import SimpleNamespace

import numpy as np

from agentmem_compilers.metrics import wilson_interval
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.guard.doubts import CHANGING, HARMLESS, group_of
from agentmem_compilers.skill.guard.drift import DriftWatch
from agentmem_compilers.skill.guard.familiarity import are_familiar, exemplars_of, uncalled_tools
from agentmem_compilers.skill.text.lookup import KeySpace
from agentmem_stores.skill_library import open_library
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.tools.definitions import tools_of
from agentmem_stores.sources.tools.dialogues import parse_dialogue_lines
from benchmarks.harness import Bench, percent
from benchmarks.recording import replaying, served
from benchmarks.tool_agents import PROMPTS, Case
from benchmarks.tools import GRANITE

OTHER_AGENT = {"events": "bank", "bank": "events", "voice": "bank"}
ON_TOPIC = {"bank": ("banking", "credit_cards"), "voice": ("home", "kitchen_and_dining", "utility")}
STRANGERS, SERVED_TURNS, JUDGED = 300, 60, 100
STREAMS, STREAM_TURNS, AUDIT = 50, 5000, 0.02


def guard_of(case):
    case.built()
    return open_library(case.library).guards[case.data]


def rows_of(case):
    return case.compiled("calls", case.turns(case.bench.options.calls))


def guard_table(case):
    """Confidence alone gives every turn the threshold of words and of calls that only read."""
    guard, rows = guard_of(case), rows_of(case)
    threshold = guard.thresholds.get(HARMLESS, 2)
    conditions = {
        "the guard": [row for row in rows if not row["reason"]],
        "confidence alone": [row for row in rows if row["confidence"] >= threshold],
        "no guard": rows,
    }

    def figures(answered):
        changing = [row for row in answered if group_of(row["tools"], guard.promise) == CHANGING]
        wrong, wrong_changes = (sum(not row["agrees"] for row in part) for part in (answered, changing))
        error = f"{100 * wrong / len(answered):.1f} ({interval(wrong, len(answered))})" if answered else "-"
        return percent(len(answered) / len(rows)), error, len(changing), wrong_changes

    header = (f"{case.data}, {len(rows)} turns", "answered", "with another action", "changing calls", "of those, wrong")
    return header, [(name, *figures(answered)) for name, answered in conditions.items()]


def interval(count, trials):
    return " to ".join(f"{100 * end:.1f}" for end in wilson_interval(count, trials))


def curve_table(case):
    rows, table = sorted(rows_of(case), key=lambda row: -row["confidence"]), []
    for share in (0.1, 0.2, 1 / 3, 0.5, 0.75, 1):
        surest = rows[: ceil(share * len(rows))]
        errors = (sum(not row[key] for row in surest) / len(surest) for key in ("agrees", "has_its_tools"))
        table.append((percent(share), *(f"{100 * error:.1f}" for error in errors)))
    return (f"{case.data}, the surest", "with another action", "with another tool"), table


def through_the_server(case, conversations):
    """Each turn's reason and seconds, and the seconds that the replaying server takes by itself."""
    system = {"role": "system", "content": PROMPTS[case.data]}
    shared = {"tools": json.loads(case.file("tools.json").read_text()), "max_tokens": 96}
    shared["metadata"] = {"message": {"role": "assistant", "content": "As logged."}, "finish_reason": "stop"}
    with replaying() as url:
        flags = ["--skills", case.library, "--fallback-url", url, "--fallback-model", "logs", "--audit", 0]
        with served(*flags) as (_, client):

            def timed(address, turns):
                body, started = shared | {"messages": [system, *(turn.record() for turn in turns)]}, time.perf_counter()
                reply = client.post(f"{address}/chat/completions", json=body, timeout=600).raise_for_status().json()
                return reply.get("compiled", {}).get("reason"), time.perf_counter() - started

            return {
                name: [(*timed("", turns), timed(url, turns)[1]) for turns in asked]
                for name, asked in conversations.items()
            }


def served_tables(case):
    """Strangers come with this agent's own prompt and tools. With another prompt, all would go to the fallback."""
    requests = [*map(json.loads, (case.bench.data / "clinc150/clinc150.jsonl").open())]
    random.Random(0).shuffle(requests)  # the last 500 chose the score of familiarity
    off_topic = [request["text"] for request in requests if request["label"] not in ON_TOPIC.get(case.data, ())]
    other = Case(case.bench, OTHER_AGENT[case.data], case.model)
    conversations = {
        "its own test turns": [turn.messages for turn in case.turns()[:SERVED_TURNS]],
        f"the turns of {other.data}": [turn.messages for turn in other.turns()[:STRANGERS]],
        "CLINC150": [[Message("user", text)] for text in off_topic[:STRANGERS]],
    }
    case.built()
    found = case.bench.measure(f"{case.library.name} served", through_the_server, case, conversations)
    shares = [(name, len(rows), percent(sum(bool(row[0]) for row in rows) / len(rows))) for name, rows in found.items()]
    own = found["its own test turns"]
    alike = sum(row[0] == batched["reason"] for row, batched in zip(own, rows_of(case), strict=False))
    usual = median(seconds for reason, seconds, _ in own if reason != "strange")
    lost = median(seconds - alone for rows in found.values() for reason, seconds, alone in rows if reason == "strange")
    header = (case.data, "same verdict as in a batch", "the skill's seconds", "lost on a strange turn", "ratio")
    costs = [("served", f"{alike} of {len(own)}", f"{usual:.2f}", f"{lost:.3f}", f"{lost / usual:.3f}")]
    return [((case.data, "turns", "to the fallback"), shares), (header, costs)]


def drift_table(case):
    """Streams are drawn from the test turns and their replies. In a shift, the large model changes all its calls."""
    guard, rows = guard_of(case), rows_of(case)

    def turns_until_down(seed, is_shifted):
        watch = DriftWatch(case.data, replace(guard, skill=f"{time.time()}:{seed}"), AUDIT, silent)
        for count, row in enumerate(random.Random(seed).choices(rows, k=STREAM_TURNS)):
            if watch.is_down:
                return count
            if watch.reason() and not row["reason"]:
                watch.score(row["tools"], row["agrees"] and not (is_shifted and row["tools"]))
        return None

    table = []
    for name, is_shifted in (("as it was", False), ("shifted", True)):
        counts = sorted(filter(None, (turns_until_down(seed, is_shifted) for seed in range(STREAMS))))
        table.append(
            (name, f"{len(counts)} of {STREAMS}", *((f"{median(counts):.0f}", counts[-1]) if counts else "--"))
        )
    return (f"{case.data}, streams of {STREAM_TURNS:,} turns", "stood down", "after turns, median", "at most"), table


def write_pairs(case):
    """Worded replies of the skill beside the log's, in a random order, for a judge. The key is a file of its own."""
    turns, shuffler = case.turns(case.bench.options.calls), random.Random(0)
    pairs = [(t, row) for t, row in zip(turns, rows_of(case), strict=True) if not (row["reason"] or row["tools"])]
    blind, key = [], []
    for turn, row in shuffler.sample(pairs, min(JUDGED, len(pairs))):
        replies = [row["draft"], turn.extra.get("reference") or " ".join(map(str, turn.expected_calls))]
        key.append(shuffler.randrange(2))
        blind.append({"turns": [m.record() for m in turn.messages], "replies": replies[:: 1 - 2 * key[-1]]})
    for name, value in (("pairs", blind), ("key", key)):
        (case.bench.out / f"{case.data}-{name}.json").write_text(json.dumps(value))


def held_out_tool_table(bench):
    """Each tool in turn loses every conversation that calls it. The test turns that call it should then be strange.

    That takes no weights. A reply's own doubts can only add to these turns, so each share is a lower bound.
    """
    rows = []
    for case in (Case(bench, data, bench.model) for data in ("voice", "events")):
        for tool, figures in bench.measure(f"{case.data} with tools held out", strange_shares, case).items():
            rows.append((tool, *figures[:2], *map(percent, figures[2:])))
    return ("held out", "conversations left", "requests", "strange", "by the logs alone", "other turns lost"), rows


def strange_shares(case):
    logs, turns = parse_dialogue_lines(case.file("train.jsonl").read_text()), case.turns()
    tools, figures = tools_of(json.loads(case.file("tools.json").read_text())), {}
    with Runtime(ModelSettings()) as runtime:
        keys, vectors = KeySpace(runtime, use_encoder=True), {}

        def embed_once(texts):
            if new := [text for text in dict.fromkeys(texts) if text not in vectors]:
                vectors.update(zip(new, KeySpace.embed(keys, new), strict=True))
            return np.stack([vectors[text] for text in texts])

        def strange(known, uncalled, asked):
            guard = SimpleNamespace(exemplars=known, unrelated=keys.unrelated, uncalled=uncalled)
            return 1 - fmean(are_familiar(guard, keys, [turn.messages for turn in asked]))

        keys.embed = embed_once
        for tool in tools:
            rest = [log for log in logs if tool.name not in called_in(log.turns)]
            random.Random(0).shuffle(rest)
            known, uncalled = exemplars_of(rest, keys), uncalled_tools(rest, tools, keys)
            asked = [turn for turn in turns if any(call.name == tool.name for call in turn.expected_calls or ())]
            others = [
                turn
                for conversation in case.conversations()
                if not any(turn in asked for turn in conversation.by_turn())
                for turn in conversation.by_turn()
            ]
            lost = strange(known, uncalled, others) - strange(known, None, others) if others else None
            figures[tool.name] = (
                len(rest),
                len(asked),
                strange(known, uncalled, asked),
                strange(known, None, asked),
                lost,
            )
    return figures


def called_in(turns):
    return {call.name for turn in turns for call in turn.tool_calls}


def tables(bench, part):
    if part == "held-out-tool":
        return [held_out_tool_table(bench)]
    write_pairs(case := Case(bench, part, bench.model))
    return [guard_table(case), curve_table(case), *served_tables(case), drift_table(case)]


if __name__ == "__main__":
    bench = Bench("tools", GRANITE, parts="events,bank,voice,held-out-tool", calls=0)
    bench.show([table for part in bench.options.parts.split(",") for table in tables(bench, part)])
