"""How long `hook` keeps a coding agent waiting. `--sessions` is a folder of Claude Code's transcripts."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.harness import Bench, agentmem

CALLS = 10


def seconds_of(command, event):
    started = time.perf_counter()
    subprocess.run(command, input=json.dumps(event), text=True, check=True, capture_output=True)
    return time.perf_counter() - started


def timings(bench):
    sessions, store = Path(bench.options.sessions).expanduser(), bench.out / "rules"
    largest = max(sessions.rglob("*.jsonl"), key=lambda path: path.stat().st_size)
    shutil.rmtree(store, ignore_errors=True)
    agentmem("extract-guidelines", sessions, "--exclude", largest.name, "--out", store, "--no-model")
    hook = [sys.executable, "-P", "-m", "agentmem_cli", "hook", "--guidelines", store]
    start, end = {"hook_event_name": "SessionStart"}, {"hook_event_name": "SessionEnd", "transcript_path": str(largest)}
    prompt = {"hook_event_name": "UserPromptSubmit", "prompt": "Rebase this branch on main."}
    seconds_of(hook, prompt)  # the store's vectors are made once
    ending = f"at the end, of {largest.stat().st_size / 1e6:.1f} MB"
    seconds = {
        "agentmem --version": median(seconds_of([*hook[:4], "--version"], {}) for _ in range(CALLS)),
        "at the start": median(seconds_of(hook, start) for _ in range(CALLS)),
        "on a prompt": seconds_of(hook, prompt),
        f"{ending}, with --wait": seconds_of([*hook, "--wait"], end),
        ending: seconds_of(hook, end),
    }
    return [(name, f"{value:.2f}") for name, value in seconds.items()]


if __name__ == "__main__":
    bench = Bench("hook", "none", sessions="~/.claude/projects")
    bench.show([(("the hook", "seconds"), bench.measure("timings", timings, bench))])
