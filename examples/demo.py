"""`make demo`: compile a small agent from its prompt, tools and logs, and show its replies beside those of its text."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

ROOT = Path(__file__).parent.parent
MODEL, LIBRARY = "ibm-granite/granite-4.0-350m", "build/demo"
AGENT = ["--system-file", "examples/agent/parcels.txt", "--tools", "examples/agent/tools.json", "--model", MODEL]
BRIEFLY = ["--steps", "40"]
TESTS, FAILING = "examples/agent/tests.jsonl", "examples/agent/failed_call.jsonl"


def agentmem(*arguments: str) -> list[dict]:
    command = [sys.executable, "-m", "agentmem_cli", *arguments, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=ROOT, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    return [json.loads(line) for line in done.stdout.splitlines()]


def spelled(calls: list[dict]) -> list[str]:
    return [f"{call['name']} {json.dumps(call['arguments'], sort_keys=True)}" for call in calls]


def shown(answer: dict) -> str:
    return "; ".join(spelled(answer["tool_calls"])) or " ".join(answer["answer"].split())[:96]


def main() -> None:
    started = time.monotonic()
    (built,) = agentmem("compile-skill", *AGENT, "--examples", "examples/agent/logs.jsonl", "--out", LIBRARY, *BRIEFLY)
    (skill,) = built["skills"]
    print(f"\n{skill['path']}: {skill['bytes']:,} bytes, built in {time.monotonic() - started:.0f} s")

    expected = [spelled(json.loads(line)["tool_calls"]) for line in (ROOT / TESTS).read_text().splitlines()]
    failure = json.loads((ROOT / FAILING).read_text())["messages"][-1]["content"]
    # The model was trained to call tools, so its text is a fair rival. Both get the same prompt and tools.
    for title, flags in {"Before, as text": [], "After, compiled": ["--skills", LIBRARY]}.items():
        asking = [*AGENT, *flags, "--max-new-tokens", "48", "--quiet"]
        answers, (to_failure,) = (agentmem("ask", "--input", path, *asking) for path in (TESTS, FAILING))
        right = [spelled(answer["tool_calls"]) == calls for answer, calls in zip(answers, expected, strict=True)]
        tokens = fmean(answer["prompt_tokens"] for answer in answers)
        print(f"\n{title}: {sum(right)} of {len(right)} right, with {tokens:.0f} prompt tokens")
        for answer, is_right in zip(answers, right, strict=True):
            print(f"  {'right' if is_right else 'wrong'}  {answer['question']:<52}{shown(answer)}")
        print(f"  When a refund fails with {failure}: {shown(to_failure)}", flush=True)


if __name__ == "__main__":
    main()
