"""The second closed loop, examples/depot/front_desk.py, whose rules show only in corrections and in rewards."""

import io
import itertools
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.guidelines.attempting.calibrate import calibrate
from agentmem_compilers.guidelines.attempting.evolve import evolve
from agentmem_compilers.guidelines.job import Evolve
from agentmem_compilers.guidelines.options import Calibrate
from agentmem_compilers.jobs.build import BuildContext
from agentmem_compilers.progress import silent
from agentmem_stores.sources.trajectories.logs import LogReader
from benchmarks.document_data import write_records
from benchmarks.guideline_loop import GREEDY, attempt, depot_agent, guidelines_for, settings_of
from benchmarks.harness import agentmem

front_desk = depot_agent.PLACES["front-desk"]
MINED, EVOLVED, TRIALS = "desk-mined", "desk-evolved", 4
LARGER = "HuggingFaceTB/SmolLM3-3B"
SAMPLING = replace(GREEDY, temperature=1.0)
CONDITIONS = {
    "mined": (MINED, "memory"),
    "the most similar past episodes": (MINED, "episodes"),
    "evolve": (EVOLVED, "memory"),
    "irrelevant": (MINED, "wrong"),
    "none": (MINED, "none"),
}


def training_logs(bench):
    """Sampled, so that some trials of a task keep to a custom by luck."""
    tasks = front_desk.tasks("train")
    with open_agent(settings_of(bench)) as agent:
        rounds = (_attempt(agent, tasks, [""] * len(tasks), replace(SAMPLING, seed=trial)) for trial in range(TRIALS))
        return [log | {"trial": trial} for trial, logs in enumerate(rounds) for log in logs]


def extracted(bench, logs):
    log = write_records(bench.out / "desk.jsonl", logs)
    result = agentmem("extract-guidelines", log, "--out", bench.out / MINED, "--no-model").printed
    agentmem("review", bench.out / MINED, "--pending", "--approve")  # the supervisor's words are not private
    return result | {"texts": _texts(bench, MINED)}


def calibrated(bench, store):
    """On the tuning tasks, with --drop."""
    job = Calibrate(
        bench.out / store, input=_task_file(bench, "tuning"), drop=True, model=bench.model, dtype=bench.dtype
    )
    with open_agent(settings_of(bench)) as agent:
        calibration = calibrate(job, generator=_generator(agent, retries=False))
    return {"best": calibration.best.record(), "guidelines": [ablation.record() for ablation in calibration.ablations]}


def evolved(bench):
    """One pass over the training tasks, in which a larger model reflects and curates."""
    job = Evolve(_task_file(bench, "train"), out=bench.out / EVOLVED, batch_size=8, model=LARGER, dtype=bench.dtype)
    with open_agent(settings_of(bench)) as agent:
        result = evolve(job.plan(BuildContext(silent)), generator=_generator(agent, SAMPLING))
    return vars(result) | {"texts": _texts(bench, EVOLVED)}


def tested(bench, store, condition):
    tasks = front_desk.tasks("test")
    with open_agent(settings_of(bench, bench.out / store)) as agent:
        memory = agent.memories[0].control(condition, []) if condition == "wrong" else agent.memories[0]
        texts, count = guidelines_for(memory, tasks), memory.deliverer.count
        if condition == "episodes":
            texts = _similar_episodes(memory.deliverer, tasks, bench.results["desk logs"], max(map(count, texts)))
        texts = [""] * len(tasks) if condition == "none" else texts
        passed = [log["reward"] for log in _attempt(agent, tasks, texts, retries=False)]
        is_corrected = [bool(front_desk.TOOLS[task["tool"]].corrections) for task in tasks]
        return {"passed": passed, "is_corrected": is_corrected, "tokens": fmean(map(count, texts))}


def _similar_episodes(deliverer, tasks, logs, budget):
    """Nearest task first, and of its trials a passed one first. The nearest goes in even if it is over the budget."""
    encoder, stories = deliverer.runtime.encoder, [*map(_story, logs)]
    past = encoder.documents([log["messages"][1]["content"] for log in logs])
    texts = []
    for cosines in (encoder.queries([task["question"] for task in tasks]) @ past.T).round(4):
        ranked = sorted(range(len(logs)), key=lambda row: (-cosines[row], -logs[row]["reward"]))
        nearest, *others = dict.fromkeys(stories[row] for row in ranked)
        text = f"Earlier runs:\n{nearest}"
        for story in others:
            if deliverer.count(longer := f"{text}\n{story}") > budget:
                break
            text = longer
        texts.append(text)
    return texts


def _story(log):
    def line(message):
        if message["role"] == "user":
            return f"User: {message['content']}"
        call = message["tool_calls"][0]["function"]
        arguments = (f'{name}="{value}"' for name, value in json.loads(call["arguments"]).items())
        return f"Agent: {call['name']}({', '.join(arguments)})"

    lines = [line(message) for message in log["messages"] if message["role"] in ("user", "assistant")]
    return "\n".join([*lines, f"Outcome: {'passed' if log['reward'] else 'failed'}"])


def _attempt(agent, tasks, texts, decoding=GREEDY, retries=True):
    return attempt(agent, tasks, texts, decoding, retries=retries, place=front_desk)


def _generator(agent, decoding=GREEDY, retries=True):
    seeds = itertools.count()  # or else a replay would repeat its attempt's luck

    def generator(questions, guidelines):
        tasks = [question.extra | {"id": question.id, "question": question.text} for question in questions]
        logs = _attempt(agent, tasks, guidelines, replace(decoding, seed=next(seeds)), retries)
        return [next(LogReader().read(Path("desk"), io.BytesIO(json.dumps(log).encode()))) for log in logs]

    return generator


def _task_file(bench, part):
    return write_records(bench.out / f"desk-{part}.jsonl", front_desk.tasks(part))


def _texts(bench, store):
    return [guideline["text"] for guideline in agentmem("export", bench.out / store).printed]
