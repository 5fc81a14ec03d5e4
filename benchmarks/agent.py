"""Every figure for memories together and for training by reward in docs/benchmarks.md."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.facts import MODEL, SMALL, all_rounds
from benchmarks.harness import Bench, agentmem, percent
from benchmarks.skill_data import EXAMPLES, SKILLS

SKILL, GAMES = "shell-command", 80
GAME = ["custom", "--world-size", "2", "--nb-objects", "2", "--quest-length", "2"]
RECIPE = ["--steps", 30, "--batch-size", 2, "--turns", 3]


def beside_adapter(bench, store):
    """Evaluate a skill that was compiled for the base model, with the fact adapter on. No fact is relevant."""
    models, library = ["--model", bench.model, "--dtype", bench.dtype], bench.out / "lib"
    agentmem("compile-skill", SKILLS / SKILL, "--out", library, *models, "--form", "compiled")
    questions = ["--input", EXAMPLES / "questions" / f"{SKILL}.jsonl", "--max-new-tokens", 32]
    return agentmem("eval", *questions, "--skills", library, "--skill", SKILL, "--facts", store, *models).printed


def played(bench):
    make, folder = [sys.executable, Path(sys.executable).with_name("tw-make"), *GAME], bench.out / "games"
    for seed in range(1, GAMES + 1):
        if not (game := folder / f"{seed}.z8").exists():
            subprocess.run([*make, "--seed", str(seed), "--output", game, "--silent"], check=True)
    flags = ["--out", bench.out / "player.safetensors", "--model", SMALL, "--dtype", bench.dtype]
    run = agentmem("build-memorilla", "--env", folder, *RECIPE, *flags)
    return run.printed | {"seconds": run.seconds}


def main():
    store, bench = all_rounds(Bench("facts", MODEL)), Bench("agent", MODEL)
    scores = bench.measure("beside", beside_adapter, bench, store)
    rows = [
        (name, percent(figures["followed"]), percent(figures["correct"]))
        for name, figures in scores["conditions"].items()
    ]
    tables = [((f"{scores['questions']} questions", "% in form", "% correct"), rows)]
    if find_spec("textworld"):
        games = bench.measure("games", played, bench)
        rows = [
            (
                name,
                percent(figures["score"]),
                "{} ({} to {})".format(*map(percent, (figures["gain"], *figures["gain_interval"]))),
            )
            for name, figures in games["control"].items()
        ]
        tables.append(((f"{games['held_out']} games", "% won", "gain over history"), rows))
    else:
        print("skipped the games: install the games extra")
    bench.show(tables)


if __name__ == "__main__":
    main()
