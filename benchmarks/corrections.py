"""How many of users' lasting corrections are found in real sessions of Claude Code.

`--sessions` is a checkout of entireio/cli at 394f81f. `lessons/corrections.json` has each correction's turns as hashes,
since those logs state no licence. Tune on the earlier half only.
"""

import json
import shlex
import shutil
from pathlib import Path

from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.trajectories.episode import USER
from agentmem_stores.sources.trajectories.logs import LogReader
from benchmarks.harness import Bench, agentmem

LABELS = json.loads((Path(__file__).parent / "lessons/corrections.json").read_text())
LATER_FROM = "2026-02-03T06:57"
PENDING_READ = 50


def sessions_of(checkout, half):
    """Checkpoints overlap, so each session's longest transcript stands for it."""
    longest = {}
    for path in sorted(checkout.glob("*/*/*/full.jsonl"), key=lambda path: path.stat().st_size):
        lines = [line for line in path.read_bytes().splitlines() if b'"sessionId"' in line and b'"uuid"' in line]
        if lines:
            first, last = json.loads(lines[0]), json.loads(lines[-1])
            longest[last["sessionId"]] = path, "later" if first["timestamp"] >= LATER_FROM else "earlier"
    return {session: path for session, (path, its_half) in longest.items() if its_half == half}


def labelled_turns(logs, half):
    """Return the texts of each correction's turns."""
    reader = LogReader(skip_bad=True)
    steps = (step for path in logs.iterdir() for episode in reader.read(path) for step in episode.steps)
    turns = {content_hash(step.text)[:12]: step.text for step in steps if step.kind == USER}
    return [[turns[key] for key in keys] for keys in LABELS[half].values()]


def count_found(corrections, lessons):
    quotes = {source["quote"] for lesson in lessons for source in lesson["sources"]}
    return sum(any(quote in turn for quote in quotes for turn in turns) for turns in corrections)


def extracted(bench):
    half, logs, store = bench.options.half, bench.out / "logs", bench.out / "rules"
    for folder in (logs, store):
        shutil.rmtree(folder, ignore_errors=True)
    logs.mkdir()
    for session, path in (sessions := sessions_of(Path(bench.options.sessions), half)).items():
        shutil.copy(path, logs / f"{session}.jsonl")
    agentmem("extract-guidelines", logs, "--out", store, "--skip-bad", *shlex.split(bench.options.flags), partial=True)
    lessons, corrections = agentmem("export", store, "--all").printed, labelled_turns(logs, half)
    exported, pending = ([lesson for lesson in lessons if lesson["status"] == status] for status in ("active", "held"))
    return {
        "sessions": len(sessions),
        "corrections": len(corrections),
        "exported": len(exported),
        "found among those": count_found(corrections, exported),
        "pending": len(pending),
        f"found among the first {PENDING_READ}": count_found(corrections, pending[:PENDING_READ]),
    }


if __name__ == "__main__":
    bench = Bench("corrections", "none", sessions="sessions", half="later", flags="--no-model")
    found = bench.measure(f"{bench.options.half} {bench.options.flags}", extracted, bench)
    bench.show([(tuple(found), [tuple(found.values())])])
