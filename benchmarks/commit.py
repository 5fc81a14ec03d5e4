"""The working tree beside an earlier commit, for a change that should alter neither replies nor speed.

Both sides do each job at the same time, with one thread each, so that the machine's load falls on them alike.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from openai import OpenAI

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
SKILL = "shell-command"
QUESTIONS = EXAMPLES / f"questions/{SKILL}.jsonl"
AGENT = ["--system-file", EXAMPLES / "agent/parcels.txt", "--tools", EXAMPLES / "agent/tools.json"]
REPLY = ["--max-new-tokens", 48]
CALLERS = 8
STARTS = 10


class Side:
    """One tree's command, with a working folder and a cache of its own."""

    def __init__(self, tree, folder, model):
        self.folder, self.model = folder, model
        folder.mkdir()
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(tree / part) for part in ("", "compilers", "stores")),
            "PYTHONDONTWRITEBYTECODE": "",  # pip compiles what it installs, but not a checkout
            "AGENTMEM_CACHE": str(folder / "cache"),
            "OMP_NUM_THREADS": "1",
        }

    def python(self, *arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, stdout=subprocess.PIPE)

    def timed(self, *arguments):
        started = time.perf_counter()
        with self.python(*arguments) as process:
            printed = process.stdout.read()
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        return time.perf_counter() - started, printed

    def agentmem(self, *arguments):
        seconds, printed = self.timed("-m", "agentmem_cli", *arguments, "--model", self.model, "--json", "--quiet")
        return seconds, [json.loads(line) for line in printed.splitlines()]

    def compiled(self, *sources, out):
        seconds, (built,) = self.agentmem("compile-skill", *sources, "--out", out)
        return seconds, [(self.folder / skill["path"]).read_bytes() for skill in built["skills"]]

    def asked(self, questions, *flags):
        seconds, answers = self.agentmem("ask", "--input", questions, *REPLY, *flags)
        return seconds, [(answer["answer"], answer.get("tool_calls")) for answer in answers]

    def served(self):
        """The time leaves out the server's start."""
        questions = [json.loads(line)["question"] for line in QUESTIONS.read_text("utf-8").splitlines()]
        flags = ["--skills", "lib", "--skill", SKILL, *REPLY, "--port", 0, "--json"]
        with self.python("-m", "agentmem_cli", "serve", *flags) as server:
            try:
                client = OpenAI(base_url=json.loads(server.stdout.readline())["url"], api_key="none")
                model = client.models.list().data[0].id

                def reply(question):
                    messages = [{"role": "user", "content": question}]
                    return client.chat.completions.create(model=model, messages=messages).choices[0].message.content

                started = time.perf_counter()
                with ThreadPoolExecutor(CALLERS) as callers:
                    replies = list(callers.map(reply, questions))
                return time.perf_counter() - started, replies
            finally:
                server.terminate()

    def started(self, *arguments):
        return min(self.timed(*arguments)[0] for _ in range(STARTS)), []


JOBS = {
    "--help": lambda side: side.started("-m", "agentmem_cli", "--help"),
    "import torch": lambda side: side.started("-c", "import torch"),
    "compile a skill": lambda side: side.compiled(EXAMPLES / "skills" / SKILL, out="lib"),
    "compile an agent": lambda side: side.compiled(*AGENT, "--examples", EXAMPLES / "agent/logs.jsonl", out="agent"),
    "ask": lambda side: side.asked(QUESTIONS, "--skills", "lib", "--skill", SKILL),
    "ask, one at a time": lambda side: side.asked(QUESTIONS, "--skills", "lib", "--skill", SKILL, "--batch-size", 1),
    "ask, sampled": lambda side: side.asked(QUESTIONS, "--temperature", 1),
    "ask the agent": lambda side: side.asked(EXAMPLES / "agent/tests.jsonl", "--skills", "agent"),
    f"serve {CALLERS} callers": Side.served,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="HEAD")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(2) as both:
        folder = Path(name)
        (earlier := folder / "tree").mkdir()
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        sides = [Side(earlier, folder / "before", options.model), Side(ROOT, folder / "after", options.model)]
        print(f"| job | {options.commit}, s | now, s | ratio | same replies or files |\n|---|---|---|---|---|")
        for job, run in JOBS.items():
            (before, expected), (after, results) = both.map(run, sides)
            same = sum(one == other for one, other in zip(expected, results, strict=True))
            agreement = f"{same} of {len(results)}" if results else ""
            print(f"| {job} | {before:.2f} | {after:.2f} | {after / before:.2f} | {agreement} |", flush=True)


if __name__ == "__main__":
    main()
