"""Every figure for memory across models in docs/benchmarks.md."""

import json
import random

import yaml

from agentmem_compilers.romem.episodes import split
from agentmem_compilers.romem.job import TrainRomem
from agentmem_stores.sources.kinds import TASK
from agentmem_stores.sources.records import read_records
from benchmarks.document_data import write_records
from benchmarks.harness import Bench, agentmem, percent
from benchmarks.skill_data import EXAMPLES

MODEL, POOL = "HuggingFaceTB/SmolLM2-135M-Instruct", EXAMPLES / "pool.yaml"
MEMBERS = yaml.safe_load(POOL.read_text())["models"]
UNSEEN = {
    "id": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "description": "A small decoder-only chat model. It answers in sentences.",
    "family": "SmolLM2",
    "size": "360M",
}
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


def pool_file(bench, name, models):
    (path := bench.out / f"{name}.yaml").write_text(yaml.safe_dump(models))
    return path


def trained(bench, name, tasks, pool, *flags):
    models = ["--pool", pool, "--dtype", bench.dtype, "--rounds", bench.options.rounds]
    run = agentmem("train-romem", tasks, "--out", bench.out / f"{name}.safetensors", *models, *flags)
    return run.printed | {"seconds": run.seconds, "peak_bytes": run.peak_bytes}


def scored(bench, name, tasks, pool, *flags):
    """Evaluate the operators `name`. A report with every context and reply is written beside the results."""
    memory = ["--romem", bench.out / f"{name}.safetensors", "--pool", pool, "--dtype", bench.dtype]
    return agentmem("eval", "--input", tasks, *memory, "--report", bench.out / f"{name}.json", *flags).printed


def within_a_time_limit(bench, training, tests):
    """The default variant, on the pool's two smallest models."""
    pool = pool_file(bench, "small", [model for model in MEMBERS if model["id"] != "google/flan-t5-base"])
    bench.measure("limited", trained, bench, "limited", training, pool, "--max-minutes", bench.options.minutes)
    bench.measure("limited scores", scored, bench, "limited", tests, pool, "--controls-only")


def tables(results):
    def row(name, figures):
        gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in (figures["gain"], *figures["gain_interval"])))
        return (
            name,
            f"{100 * figures['score']:.1f}",
            gain,
            percent(figures["exact"]),
            percent(figures["contains"]),
            f"{figures['tokens']:.0f}",
        )

    scores, header = results["scores"], ("F1", "gain over raw", "% exact", "% contains", "prompt tokens")
    others = {"uniform sampling": "uniform scores", "--variant layouts": "layouts scores"}
    conditions = scores["conditions"] | {name: results[key]["conditions"]["memory"] for name, key in others.items()}
    limited = results["limited scores"]["conditions"]["memory"]
    costs = [
        (name, len(run["rounds"]), run["model_calls"], f"{run['seconds'] / 60:.1f}", f"{run['peak_bytes'] / 1e9:.1f}")
        for name, run in (("lora", results["training"]), *((key, results[key]) for key in ("layouts", "limited")))
    ]
    readers = conditions["memory"]["readers"]
    rounds = [
        (
            record["round"],
            *(f"{100 * record['gain'][id]:+.1f} ({percent(record['draw_rate'][id])} %)" for id in record["gain"]),
        )
        for record in results["training"]["rounds"]
    ]
    return [
        ((f"{scores['questions']} tasks", *header), [row(*item) for item in conditions.items()]),
        (("reader", *header), [row(*item) for item in readers.items()]),
        (("round: gain (drawn)", *results["training"]["gain"]), rounds),
        (("within a time limit", *header), [row(*item) for item in {"all": limited, **limited["readers"]}.items()]),
        (("training", "rounds", "calls", "minutes", "GB"), costs),
    ]


def main():
    bench = Bench("romem", MODEL, tasks=sum(TESTS.values()), rounds=TrainRomem.rounds, minutes=30)
    training, tests = task_files(bench)
    within_a_time_limit(bench, training, tests)
    readers, lora = pool_file(bench, "readers", [*MEMBERS, UNSEEN]), ["--model", bench.model]
    bench.measure("layouts", trained, bench, "layouts", training, POOL)
    bench.measure("layouts scores", scored, bench, "layouts", tests, readers, "--controls-only")
    bench.measure("training", trained, bench, "operators", training, POOL, *lora)
    bench.measure("scores", scored, bench, "operators", tests, readers)
    bench.measure("uniform", trained, bench, "uniform", training, POOL, *lora, "--strength", 0)
    bench.measure("uniform scores", scored, bench, "uniform", tests, readers, "--controls-only")
    bench.show(tables(bench.results))


if __name__ == "__main__":
    main()
