"""Lessons from logs that no miner or prompt was tuned on, with labels that a model gave them by lessons/rubric.md."""

import json
import shutil
from pathlib import Path

from agentmem_stores.guidelines.playbook import open_playbook
from benchmarks.document_data import write_records
from benchmarks.harness import agentmem

WRITER = ["--model", "HuggingFaceTB/SmolLM3-3B", "--dtype", "int8"]
LABELS, TOP = Path(__file__).with_name("lessons") / "labels.json", 20
FIRST_UNTUNED_TASK = 25
_NOT_LOGS = ("sidecars", "tau-bench", "tau-bench-full")


def untuned_logs(bench):
    folder = bench.data / "trajectories"
    airline = json.loads((folder / "tau-bench-full/gpt-4o-airline.json").read_text())
    untuned = [episode for episode in airline if episode["task_id"] >= FIRST_UNTUNED_TASK]
    others = sorted(path for path in folder.iterdir() if path.is_dir() and path.name not in _NOT_LOGS)
    outcomes = ["--outcomes", folder / "sidecars/swebench-report.json"]
    return [write_records(bench.out / "airline.jsonl", untuned), *others, *outcomes]


def lessons(bench, name, *flags):
    shutil.rmtree(store := bench.out / name, ignore_errors=True)
    run = agentmem("extract-guidelines", *untuned_logs(bench), "--out", store, *flags, partial=True)
    agentmem("review", store, "--pending", "--approve")  # the miners are measured, whatever waits for a review
    kept = [{"line": guideline.line, "tasks": guideline.tasks} for guideline in open_playbook(store).usable()]
    return run.printed | {"seconds": run.seconds, "kept": kept}


def tokens_read(bench):
    """By the estimate of a dry run, with the context that a local writer has."""
    extract = ["extract-guidelines", *untuned_logs(bench), "--out", bench.out / "unwritten", "--dry-run", *WRITER]
    ways = {"moments": [], "whole episodes": ["--whole-episodes"]}
    return {
        name: agentmem(*extract, "--context-tokens", 8192, "--seed", 1, *flags).printed for name, flags in ways.items()
    }


def lesson_tables(results):
    labels, summary, listings = json.loads(LABELS.read_text()), [], []
    for name in ("code alone", "with a model"):
        kept = results[f"lessons {name}"]["kept"]
        top = [(lesson["line"], lesson["tasks"], labels.get(lesson["line"], "unlabelled")) for lesson in kept[:TOP]]
        counts = [sum(label == wanted for *_, label in top) for wanted in ("useful", "weak", "false", "unlabelled")]
        summary.append((name, len(kept), *counts))
        listings.append(((f"{name}, best first", "tasks", "label"), top))
    reading = [
        (name, run["estimated_calls"], f"{run['estimated_tokens'] / run['episodes']:,.0f}")
        for name, run in results["tokens read"].items()
    ]
    return [
        (("lessons by", "kept", f"useful of the top {TOP}", "weak", "false", "unlabelled"), summary),
        *listings,
        (("the writer reads", "calls", "tokens for an episode"), reading),
    ]
