"""Every figure for guidelines in docs/benchmarks.md."""

import json
import shutil

from benchmarks import guideline_customs as customs
from benchmarks import guideline_loop as loop
from benchmarks.document_data import write_records
from benchmarks.guideline_lessons import WRITER, lesson_tables, lessons, tokens_read
from benchmarks.guideline_tables import tables
from benchmarks.harness import Bench, agentmem

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FLIGHT_ERROR, REPEATS = "not available on date", 20
CONDITIONS = {
    "mined, picked for the task": "memory",
    "mined, whole playbook": "text",
    "irrelevant": "wrong",
    "none": "none",
}


def tau_episodes(bench):
    return json.loads((bench.data / "trajectories/tau-bench-full/gpt-4o-airline.json").read_text())


def variant(episode, number, **fields):
    """A distinct run: another trial, in which the customer opens with other words."""
    system, opening, *rest = episode["traj"]
    opening = opening | {"content": f"{opening['content']} (Call {number}.)"}
    return {"task_id": episode["task_id"], "reward": episode["reward"], "trial": 100 + number} | {
        "traj": [system, opening, *rest],
        **fields,
    }


def mined(bench, name, episodes):
    shutil.rmtree(store := bench.out / name, ignore_errors=True)
    log = write_records(bench.out / f"{name}.jsonl", episodes)
    run = agentmem("extract-guidelines", log, "--out", store, "--no-model")
    kept = [{key: lesson[key] for key in ("text", "support", "tasks")} for lesson in agentmem("export", store).printed]
    return {"episodes": run.printed["episodes"], "seconds": run.seconds, "peak_bytes": run.peak_bytes, "kept": kept}


def with_repeats(bench):
    """The flight error is repeated in the task that has it most."""
    episodes = tau_episodes(bench)
    worst = max(episodes, key=lambda episode: json.dumps(episode["traj"]).count(FLIGHT_ERROR))
    return mined(bench, "repeated", [*episodes, *(variant(worst, number) for number in range(REPEATS))])


def scaled(bench, count):
    """The 200 episodes again and again, each round under new task ids."""
    episodes = tau_episodes(bench)
    rounds = ((number, episode) for number in range(count // len(episodes)) for episode in episodes)
    copies = (variant(run, 4 * n + run["trial"], task_id=f"{n}-{run['task_id']}") for n, run in rounds)
    return mined(bench, "scaled", copies) | {"kept": None}


def main():
    bench = Bench("guidelines", MODEL, "int8")
    bench.measure("tau", mined, bench, "tau", tau_episodes(bench))
    bench.measure("repeated", with_repeats, bench)
    bench.measure("scale", lambda: [scaled(bench, count) for count in (1000, 10_000)])
    logs = bench.measure("depot logs", loop.training_logs, bench)
    bench.measure("depot mined", loop.extracted, bench, logs)
    for name, condition in CONDITIONS.items():
        bench.measure(f"test {name}", loop.tested, bench, condition)
    logs = bench.measure("desk logs", customs.training_logs, bench)
    bench.measure("desk mined", customs.extracted, bench, logs)
    bench.measure("desk calibration", customs.calibrated, bench, customs.MINED)
    bench.measure("desk evolved", customs.evolved, bench)
    bench.measure("desk evolved calibration", customs.calibrated, bench, customs.EVOLVED)
    for name, (store, condition) in customs.CONDITIONS.items():
        bench.measure(f"desk test {name}", customs.tested, bench, store, condition)
    bench.measure("lessons code alone", lessons, bench, "by-code", "--no-model")
    bench.measure("lessons with a model", lessons, bench, "by-model", *WRITER, "--concurrency", 24)
    bench.measure("tokens read", tokens_read, bench)
    bench.show([*lesson_tables(bench.results), *tables(bench.results, FLIGHT_ERROR)])


if __name__ == "__main__":
    main()
