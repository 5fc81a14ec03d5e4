"""A skill compiled through the team, on GSM8K's training problems."""

import re

from benchmarks.document_data import write_records
from benchmarks.harness import agentmem
from benchmarks.skill_data import EXAMPLES
from benchmarks.team_answers import SKILL, SYSTEM, problems

FIRST_PROMPT, TRAINING_PROMPTS = 100, 60


def compiled_in_team(folder, data, models, held_out):
    """Only replies that end in the right number are trained on."""
    system = {"role": "system", "content": SYSTEM}
    records = [
        {"messages": [system, {"role": "user", "content": problem.text}], "pattern": _ends_in_answer(problem)}
        for problem in problems(data, "train")[FIRST_PROMPT : FIRST_PROMPT + TRAINING_PROMPTS + held_out]
    ]
    flags = ["--prompts", write_records(folder / "prompts.jsonl", records), "--max-prompts", len(records)]
    flags += ["--held-out-prompts", held_out, "--reply-tokens", 200, "--form", "compiled"]
    flags += ["--steps", 30, "--team", "--team-steps", 14]
    run = agentmem("compile-skill", EXAMPLES / "team" / SKILL, "--out", folder / "lib", *flags, *models)
    return run.printed["skills"][0] | {"seconds": run.seconds, "peak_bytes": run.peak_bytes}


def _ends_in_answer(problem):
    number = re.escape(f"{int(problem.answers[0].replace(',', '')):,}").replace(",", ",?")
    return rf"(?<![\d,.]){number}(?:\.0+)?\D*$"
