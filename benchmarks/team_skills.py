"""A skill compiled through the team, and skills mined from attempts, both on GSM8K's training problems."""

import re

from benchmarks.document_data import write_records
from benchmarks.harness import agentmem
from benchmarks.skill_data import EXAMPLES
from benchmarks.team_answers import REPLY_TOKENS, SKILL, SYSTEM, problems

FIRST_PROMPT, TRAINING_PROMPTS, MINED_ON = 100, 60, slice(300, 360)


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


def mined(folder, data, models):
    records = [
        {"question": problem.text, "pattern": _ends_in_answer(problem)} for problem in problems(data, "train")[MINED_ON]
    ]
    flags = ["--single", "--attempts", 2, "--candidates", 2, "--system", SYSTEM]
    flags += ["--max-new-tokens", REPLY_TOKENS, "--batch-size", 30]
    tasks = write_records(folder / "tasks.jsonl", records)
    run = agentmem("mine-skills", tasks, "--out", folder / "mined", *flags, *models)
    return run.printed | {"seconds": run.seconds}


def _ends_in_answer(problem):
    number = re.escape(f"{int(problem.answers[0].replace(',', '')):,}").replace(",", ",?")
    return rf"(?<![\d,.]){number}(?:\.0+)?\D*$"
