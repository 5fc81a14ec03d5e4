"""`make demo`: compile one skill, then answer new questions without it, with it as text, and compiled."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SKILL, LIBRARY = "shell-command", "build/demo"
QUESTIONS = ["Make a new folder called reports.", "Delete the file old.log.", "Rename draft.txt to final.txt."]


def agentmem(*arguments: str, stdin: str = "") -> list[dict]:
    command = [sys.executable, "-m", "agentmem_cli", *arguments, "--json"]
    root = Path(__file__).parent.parent
    done = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, cwd=root, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    return [json.loads(line) for line in done.stdout.splitlines()]


def main() -> None:
    started = time.monotonic()
    (built,) = agentmem("compile-skill", f"examples/skills/{SKILL}", "--out", LIBRARY, "--model", MODEL)
    (skill,) = built["skills"]
    seconds = time.monotonic() - started
    print(f"\n{skill['path']}: {skill['bytes']:,} bytes, fidelity {skill['fidelity']:.2f}, built in {seconds:.0f} s")

    with_skill = ["--skills", LIBRARY, "--skill", SKILL]
    ways = {"no skill": ["--model", MODEL], "skill as text": [*with_skill, "--as-text"], "compiled skill": with_skill}
    for way, flags in ways.items():
        answers = agentmem("ask", "--input", "-", "--quiet", *flags, stdin="\n".join(QUESTIONS))
        tokens, seconds = (fmean(answer[key] for answer in answers) for key in ("prompt_tokens", "seconds"))
        print(f"\n{way}: {tokens:.0f} prompt tokens and {seconds:.1f} s a question")
        for answer in answers:
            print(f"  {answer['question']:<35}{' '.join(answer['answer'].split())}", flush=True)


if __name__ == "__main__":
    main()
