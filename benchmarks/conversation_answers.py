"""A model writes facts from two users' turns, then answers their questions from the memory and from recent turns."""

import json
import re
from statistics import mean

import agentmem
from agentmem_compilers.facts.english import content
from agentmem_compilers.models.generator import Decoding, write_cached
from agentmem_compilers.models.request import Request, framed
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.models.tokens import estimate_tokens
from agentmem_stores.sources.messages import Message
from benchmarks import harness
from benchmarks.conversation_recall import ENCODER

BUDGET, REPLY_TOKENS, STATED_SHARE = 300, 64, 0.75
KINDS = ("information_extraction", "knowledge_update", "multi_session_reasoning", "temporal_reasoning")
SYSTEM = "You are a helpful assistant. Answer in one or two sentences."


def users_turns(beam):
    return [chat | {"messages": [t for t in chat["messages"] if t["role"] == "user"]} for chat in beam.chats]


def write(bench, beam):
    """The facts are left in `facts.jsonl` beside their turns, for whoever labels them."""
    (source := bench.out / "said.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in users_turns(beam)))
    models = ("--model", bench.model, "--encoder", ENCODER, "--dtype", bench.dtype, "--batch-size", 64)
    run = harness.agentmem("route", source, "--out", bench.out / "written", *models)
    with agentmem.Memory(bench.out / "written") as memory:
        listed = [item for scope in sorted({chat["scope"] for chat in beam.chats}) for item in memory.list(scope)]
    turns = {item.id: item.text for item in listed if item.metadata["kind"] == "turn"}
    facts = [{"fact": i.text, "turn": turns[i.metadata["turns"][0]]} for i in listed if i.metadata["kind"] == "fact"]
    (bench.out / "facts.jsonl").write_text("".join(json.dumps(fact) + "\n" for fact in facts))
    dropped = sum(run.printed["dropped"].values())
    return {"turns": len(turns), "facts": len(facts), "dropped": dropped, "seconds": run.seconds}


def recent(beam, scope):
    lines = [
        f"[{c['date']}] user: {t['content']}" for c in users_turns(beam) if c["scope"] == scope for t in c["messages"]
    ]
    start = next(start for start in range(len(lines) + 1) if estimate_tokens("\n".join(lines[start:])) <= BUDGET)
    return "\n".join(lines[start:])


def states(answer, item):
    """Whether an answer has every number of a rubric's item, and most of its words."""
    wanted, given = (set(content(text)) for text in (item.partition(": ")[2], answer))
    numbers = {word for word in wanted if re.search(r"\d", word)}
    return numbers <= given and len(wanted & given) >= STATED_SHARE * len(wanted)


def answer(bench, beam):
    asked = [question for question in beam.questions if question["kind"] in KINDS]
    with agentmem.Memory(bench.out / "written") as memory:
        contexts = {
            "the memory": [memory.context(q["question"], q["scope"], budget=BUDGET) for q in asked],
            "the most recent turns": [recent(beam, question["scope"]) for question in asked],
        }
    results = {}
    with Runtime(ModelSettings(bench.model, dtype=bench.dtype)) as runtime:
        for name, texts in contexts.items():
            turns = (Message("user", framed(text, q["question"])) for text, q in zip(texts, asked, strict=True))
            requests = [Request((turn,), SYSTEM) for turn in turns]
            replies = list(write_cached(runtime.writer, requests, Decoding(REPLY_TOKENS)))
            results[name] = {
                "stated": [
                    mean(states(r.text, item) for item in q["rubric"]) for r, q in zip(replies, asked, strict=True)
                ],
                "tokens": mean(reply.prompt_tokens for reply in replies),
                "answers": [reply.text for reply in replies],
            }
    return results


def table(results):
    rows = [(name, f"{100 * mean(r['stated']):.0f}", f"{r['tokens']:.0f}") for name, r in results.items()]
    return (f"{len(next(iter(results.values()))['stated'])} questions", "rubric stated, %", "prompt tokens"), rows
