"""Every figure against peers in docs/benchmarks.md. The sides take turns, and each one's quickest turn counts."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time

from benchmarks import document_speed, large_search
from benchmarks.harness import Bench, run_python

MODEL, TURNS, PASSAGES = "HuggingFaceTB/SmolLM2-360M-Instruct", 2, 1_000_000


def column(bench, name, field):
    return [json.loads(line)[field] for line in (bench.data / f"{name}.jsonl").read_text("utf-8").splitlines()]


def side_by_side(bench, sides, batches, *arguments):
    """Without `arguments`, each turn gets an empty folder."""
    (source := bench.out / "batches.json").write_text(json.dumps(batches))
    runs = {side: [] for side in sides}
    for side in sides * TURNS:
        with tempfile.TemporaryDirectory(dir=bench.out) as folder:
            run = run_python("-m", "benchmarks.peers", side, source, *(arguments or [folder]))
        runs[side].append(run.printed | {"peak_bytes": run.peak_bytes, "whole": run.seconds})
    return {side: min(turns, key=lambda run: run["seconds"]) for side, turns in runs.items()}


def starting(bench):
    document_speed.encode_notes(bench.out, 1000, store := bench.out / "notes")
    ours = [sys.executable, "-m", "agentmem_cli"]
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "--help": [*ours, "--help"],
        "inspect": [*ours, "inspect", store],
        "an up-to-date encode-docs": [*ours, "encode-docs", bench.out / "notes.jsonl", "--out", store],
    }
    seconds = {name: [] for name in commands}
    as_installed = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # pip compiles what it installs, but not a checkout
    for name in [*commands] * 5:
        started = time.perf_counter()
        subprocess.run(commands[name], capture_output=True, check=True, env=as_installed)
        seconds[name].append(time.perf_counter() - started)
    return {name: min(times) for name, times in seconds.items()}


def tables(results):
    def row(job, ours, theirs):
        cells = (
            f"{run['seconds']:.1f} s ({run['whole']:.1f} in all), {run['peak_bytes'] / 1e9:.1f} GB"
            for run in (ours, theirs)
        )
        return job, *cells, f"{theirs['seconds'] / ours['seconds']:.2f}"

    rows = []
    for job in ("a batch of 32", "one at a time"):
        ours, theirs = results[job].values()
        same = sum(a == b for a, b in zip(ours["results"], theirs["results"], strict=True))
        rows.append(row(f"{job}, against generate; {same} of {len(ours['results'])} replies equal", ours, theirs))
    limit = theirs["read_seconds"] * sum(tokens for _, tokens in ours["results"]) / ours["seconds"]
    ours, *others = results["facts"].items()
    rows += [row(f"{ours[1]['results'][0]:,} facts, against {name[:-6]}", ours[1], run) for name, run in others]
    found, torch = results["search"], results["start"]["import torch"]
    times = [
        (name, f"{1000 * seconds:.1f}", f"{found['seconds']['exact'] / seconds:.1f}")
        for name, seconds in found["seconds"].items()
    ]
    return [
        (("job", "ours", "theirs", "times faster"), rows),
        (("one at a time",), [(f"{100 * limit:.0f} % of the speed of reading the weights once a token",)]),
        ((f"{found['passages']:,} passages, built in {found['built']:.0f} s", "ms", "times faster"), times),
        (("recall@10 by meaning", "with words"), [(f"{found['recall']:.3f}", f"{found['agreed']:.3f}")]),
        (
            ("start", "s", "share"),
            [(name, f"{seconds:.2f}", f"{seconds / torch:.2f}") for name, seconds in results["start"].items()],
        ),
    ]


def main():
    bench = Bench("speed", MODEL)
    questions, facts = column(bench, "prompts/nq_open", "prompt"), column(bench, "facts/pararel", "text")
    summaries = [f"Summarise this.\n\n{text}" for text in column(bench, "squad/docs", "text")]
    problems, answerers = column(bench, "gsm8k/test", "question"), ["our_answers", "generated_answers"]
    random.Random(0).shuffle(mixed := [*questions[:16], *problems[:8], *summaries[:8]])
    bench.measure("a batch of 32", side_by_side, bench, answerers, [mixed], bench.model)
    bench.measure("one at a time", side_by_side, bench, answerers, [[text] for text in mixed[:8]], bench.model)
    storers = ["our_facts", "bare_facts"]
    bench.measure("facts", side_by_side, bench, storers, [facts[:1000]])
    bench.measure("start", starting, bench)
    sentences = sorted({*facts, *column(bench, "squad/qa", "question"), *column(bench, "clinc150/clinc150", "text")})
    bench.measure("search", large_search.search, bench.out / "large", sentences, questions, PASSAGES)
    bench.show(tables(bench.results))


if __name__ == "__main__":
    main()
