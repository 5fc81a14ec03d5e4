"""The closed loop in examples/depot: run a model, extract from its logs, and run tasks that it never saw."""

import sys
from pathlib import Path
from statistics import fmean

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import Request
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.questions import Question
from benchmarks.document_data import write_records
from benchmarks.harness import agentmem

sys.path.insert(0, str(Path(__file__).parents[1] / "examples/depot"))
import agent as depot_agent
import depot

STORE = "mined"
GREEDY = Decoding(depot_agent.REPLY_TOKENS, batch_size=depot_agent.BATCH_SIZE)


def settings_of(bench, store=None):
    return AgentOptions(guidelines=store, model=bench.model, dtype=bench.dtype)


def attempt(agent, tasks, texts, decoding=GREEDY, **options):
    """The example's own loop, with a decoding that may change from one call to the next."""

    def ask_all(conversations):
        requests = [Request.of([Message(**message) for message in messages]) for messages in conversations]
        return agent.writer.write(requests, decoding)

    return depot_agent.attempt(ask_all, tasks, texts, **options)


def guidelines_for(memory, tasks):
    questions = [Question.of(task["question"]) for task in tasks]
    return [part.text for part in memory.contribute([Request(question.messages) for question in questions], questions)]


def training_logs(bench):
    with open_agent(settings_of(bench)) as agent:
        tasks = depot.tasks("train")
        return attempt(agent, tasks, [""] * len(tasks))


def extracted(bench, logs):
    log = write_records(bench.out / "depot.jsonl", logs)
    result = agentmem("extract-guidelines", log, "--out", bench.out / STORE, "--no-model").printed
    return result | {"texts": [guideline["text"] for guideline in agentmem("export", bench.out / STORE).printed]}


def tested(bench, condition):
    """`condition` is `none`, `memory`, or one of `eval`'s controls."""
    tasks = depot.tasks("test")
    with open_agent(settings_of(bench, bench.out / STORE)) as agent:
        memory = agent.memories[0] if condition == "memory" else agent.memories[0].control(condition, [])
        texts = [""] * len(tasks) if condition == "none" else guidelines_for(memory, tasks)
        logs = attempt(agent, tasks, texts, retries=False)
        tokens = fmean(map(memory.deliverer.count, texts))
    passed = [log["reward"] for log in logs]
    failing = sorted({task["tool"] for task, is_passed in zip(tasks, passed, strict=True) if not is_passed})
    return {"passed": passed, "tokens": tokens, "failing": failing}
