"""Answering the test questions from a store."""

import json
from dataclasses import replace

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.metrics import contains_answer
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import Request, combine
from agentmem_stores.hashing import content_hash
from benchmarks.fact_data import test_question

DECODING = Decoding(max_new_tokens=32, batch_size=50)


def right(bench, store, facts, way):
    """Whether each fact's question is answered with the `store`, the `adapter` alone, a `full` store, or `none`.

    A prompt that the same weights have already answered is not run again.
    """
    questions, saved = [test_question(fact) for fact in facts], bench.out / "replies.json"
    replies = json.loads(saved.read_text()) if saved.exists() else {}
    settings = AgentOptions(facts=store, model=bench.model, dtype=bench.dtype)
    with open_agent(settings) as agent:
        memory = agent.memories[0].control("text", questions) if way in ("full", "none") else agent.memories[0]
        bare = [Request(question.messages) for question in questions]
        parts = memory.contribute(bare, questions)
        if way in ("adapter", "none"):
            parts = [replace(part, context="") for part in parts]
        requests = [combine(request, [part]) for request, part in zip(bare, parts, strict=True)]
        weights = memory.store.rounds()[-1].checksum if requests[0].weights else None
        keys = [content_hash(weights, request.question) for request in requests]
        due = [row for row, key in enumerate(keys) if key not in replies]
        due.sort(key=lambda row: len(requests[row].question))
        for start in range(0, len(due), DECODING.batch_size):
            rows = due[start : start + DECODING.batch_size]
            written = agent.writer.write([requests[row] for row in rows], DECODING)
            replies |= {keys[row]: reply.text for row, reply in zip(rows, written, strict=True)}
            saved.write_text(json.dumps(replies))
    return [int(contains_answer(replies[key], question.answers)) for key, question in zip(keys, questions, strict=True)]
