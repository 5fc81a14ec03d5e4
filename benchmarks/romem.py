"""Every figure for memory across models in docs/benchmarks.md."""

import json
import random

from agentmem_compilers.romem.episodes import split
from agentmem_compilers.romem.job import TrainRomem
from agentmem_stores.sources.kinds import TASK
from agentmem_stores.sources.records import read_records
from benchmarks.document_data import write_records
from benchmarks.harness import Bench, agentmem, percent
from benchmarks.skill_data import EXAMPLES

POOL = EXAMPLES / "pool.yaml"
TESTS = {"musique/musique": 130, "hotpotqa/gold_only": 270}
MOST_TRAINING = 350  # of each file


def task_files(bench):
    """Training tasks, and test tasks that share no paragraph with them."""
    training, tests = [], []
    for name, held_out in TESTS.items():
        path = bench.data / f"{name}.jsonl"
        records = {record["id"]: record for record in map(json.loads, path.read_text("utf-8").splitlines())}
        parts = split(read_records(path, TASK).items, held_out, 0, share=1)
        training += [records[task.id] for task in parts[0][:MOST_TRAINING]]
        tests += [records[task.id] for task in parts[1]]
    random.Random(0).shuffle(tests)
    tests = tests[: bench.options.tasks]
    return write_records(bench.out / "train.jsonl", training), write_records(bench.out / "test.jsonl", tests)


def pool_flags(bench):
    return ["--pool", POOL, "--dtype", bench.dtype, "--distractors", bench.options.distractors]


def trained(bench, tasks, *flags):
    out = bench.out / "operators.safetensors"
    run = agentmem("train-romem", tasks, "--out", out, "--rounds", bench.options.rounds, *pool_flags(bench), *flags)
    return run.printed | {"seconds": run.seconds, "peak_bytes": run.peak_bytes}


def scored(bench, tasks):
    """A report with every context and reply is written beside the results."""
    files = ["--romem", bench.out / "operators.safetensors", "--report", bench.out / "report.json"]
    return agentmem("eval", "--input", tasks, *files, *pool_flags(bench)).printed


def tables(training, scores):
    conditions = scores["conditions"]
    memory = conditions["memory"]

    def row(name, figures, ours):
        lead = (100 * x for x in (ours["score"] - figures["score"], *figures["lead_interval"]))
        rest = (percent(figures["exact"]), percent(figures["contains"]), f"{figures['tokens']:.0f}")
        return name, f"{100 * figures['score']:.1f}", "{:+.1f} ({:+.1f} to {:+.1f})".format(*lead), *rest

    def gain_and_draws(record, id):
        return f"{100 * record['gain'][id]:+.1f} ({percent(record['draw_rate'][id])} %)"

    header = ("F1", "the operators' lead", "% exact", "% contains", "prompt tokens")
    by_reader = [
        ((reader, *header), [row(name, figures["readers"][reader], ours) for name, figures in conditions.items()])
        for reader, ours in memory["readers"].items()
    ]
    ids = [*training["gain"]]
    rounds = [(record["round"], *(gain_and_draws(record, id) for id in ids)) for record in training["rounds"]]
    cost = (training["model_calls"], f"{training['seconds'] / 60:.1f}", f"{training['peak_bytes'] / 1e9:.1f}")
    return [
        ((f"{scores['questions']} tasks", *header), [row(*item, memory) for item in conditions.items()]),
        *by_reader,
        (("round: gain (drawn)", *ids), rounds),
        (("calls", "minutes", "GB"), [cost]),
    ]


def main():
    """With `--model`, the operators are adapters on that model."""
    bench = Bench("romem", "", tasks=300, rounds=TrainRomem.rounds, minutes=40, distractors=2)
    training, tests = task_files(bench)
    flags = ["--max-minutes", bench.options.minutes, *(["--model", bench.model] if bench.model else [])]
    built = bench.measure("training", trained, bench, training, *flags)
    bench.show(tables(built, bench.measure("scores", scored, bench, tests)))


if __name__ == "__main__":
    main()
