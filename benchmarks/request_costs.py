"""The time of single requests on a store, and on one of ten times its size. It should not grow with the store."""

import os
import tempfile
import time
from itertools import count
from pathlib import Path
from statistics import median

import agentmem
from agentmem_compilers.guidelines.job import Evolve
from agentmem_compilers.models.settings import SMALL_DEFAULTS
from agentmem_compilers.progress import silent
from agentmem_compilers.workflows.toolbox import open_toolbox
from agentmem_compilers.workflows.toolbox_options import ToolOptions
from benchmarks.growth import reply
from benchmarks.harness import Bench
from benchmarks.speed import column
from tests import logs, mock_server, samples

EPISODES = 200
FACTS = 1000
TOOLS = 20
TIMES = 15
ENCODER = SMALL_DEFAULTS[1]


def episode(number):
    """A log of one episode. All episodes have one error in common, and each has one of twenty others."""
    tool, order = f"tool_{'abcdefghijklmnopqrst'[number % TOOLS]}", {"order": f"A{number}"}
    steps = [
        (tool, order, f"Error: the {tool[::-1]} of the order is locked"),
        ("unlock", order, "ok"),
        (tool, order, "ok"),
    ]
    shipping = [("ship", order, logs.UNPAID), ("pay", order, "paid"), ("ship", order, "shipped")]
    return logs.chat(f"Ship order A{number}.", *steps, *shipping)


def usual_seconds(request, times=TIMES):
    """The first call loads a model, and is left out."""
    seconds = []
    for number in range(1 + times):
        started = time.perf_counter()
        request(number)
        seconds.append(time.perf_counter() - started)
    return median(seconds[1:])


def costs(bench, size):
    sentences, numbers = column(bench, "squad/qa", "question") + column(bench, "facts/pararel", "text"), count()
    with tempfile.TemporaryDirectory(dir=bench.out) as name, mock_server.serving() as server:
        os.environ["AGENTMEM_CACHE"], server.script = f"{name}/cache", reply
        rules, facts = Path(name, "rules"), Path(name, "facts")
        log = samples.write(Path(name, "logs.jsonl"), [episode(next(numbers)) for _ in range(EPISODES * size)])
        agentmem.extract_guidelines(log, out=rules, no_model=True)
        records = [
            {"text": f"{sentences[-1 - n % len(sentences)]} ({n})", "valid_from": 2000 + n % 24}
            for n in range(FACTS * size)
        ]
        source = samples.write(Path(name, "facts.jsonl"), records)
        agentmem.route(source, out=facts, keep_all=True, encoder=ENCODER)

        def evolve_four(_):
            tasks = [{"question": f"Double {next(numbers)}", "answer": "right"} for _ in range(4)]
            path = samples.write(Path(name, "tasks.jsonl"), tasks)
            evolving = Evolve(path, out=rules, model="mock", encoder=ENCODER, base_url=server.url)
            assert evolving.make(silent).attempts == len(tasks)

        with open_toolbox(ToolOptions(facts=facts, guidelines=rules, encoder=ENCODER)) as tools:
            return {
                "`save_trajectory`": usual_seconds(lambda _: tools.save_trajectory(episode(next(numbers))["messages"])),
                "`evolve`, four tasks": usual_seconds(evolve_four, 5),
                "`recall_facts`": usual_seconds(lambda n: tools.recall_facts(sentences[-1 - n])),
                "the same, `as_of`": usual_seconds(lambda n: tools.recall_facts(sentences[-1 - n], as_of="2012")),
                "`remember_fact`": usual_seconds(lambda n: tools.remember_fact(f"Gate {n} opens at six.")),
            }


def main():
    bench = Bench("requests", "a scripted server")
    small, large = (bench.measure(f"{size} times", costs, bench, size) for size in (1, 10))
    rows = [
        (name, f"{1000 * small[name]:.0f}", f"{1000 * large[name]:.0f}", f"{large[name] / small[name]:.2f}")
        for name in small
    ]
    bench.show([(("request", f"{EPISODES} episodes or {FACTS:,} facts, ms", "ten times that, ms", "ratio"), rows)])


if __name__ == "__main__":
    main()
