"""Mining a skill for a model that fails often and for one reason: it wraps an answer that must be exact in a sentence.

The tasks are SQuAD's, each with its paragraph. Those to test on are from other articles than those that are mined.
"""

import json
import random
import re
from pathlib import Path
from statistics import fmean

from agentmem_compilers.models.request import DEFAULT_SYSTEM
from benchmarks.document_data import write_records
from benchmarks.harness import Bench, agentmem, agentmem_lines, paired_difference, percent

MODEL, WRITER = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM3-3B"
MINED, TESTED, LONGEST_PARAGRAPH, REPLY_TOKENS = 200, 150, 600, 24
RIVAL = "Answer in a few words."
ASKERS = {"one agent": (), "latent team": ("--team", "latent")}


def tasks_of(bench):
    """Tasks to mine, and tasks to test on. A reply passes if it is an answer alone, but for an article or a stop."""

    def records(name):
        return [*map(json.loads, (bench.data / f"squad/{name}.jsonl").read_text("utf-8").splitlines())]

    paragraphs = {record["id"]: record for record in records("docs") if len(record["text"]) <= LONGEST_PARAGRAPH}
    tested_titles = sorted({record["title"] for record in paragraphs.values()})[::2]
    parts = [], []
    for record in random.Random(0).sample(questions := records("qa"), len(questions)):
        if paragraph := paragraphs.get(record["doc_ids"][0]):
            answers = "|".join(re.escape(answer.rstrip(".")) for answer in record["answers"])
            task = {"question": f"{paragraph['text']}\n\n{record['question']}", "answers": record["answers"]}
            parts[paragraph["title"] in tested_titles].append(task | {"pattern": rf"(?i)^(the |an? )?({answers})\.?$"})
    return parts[0][:MINED], parts[1][:TESTED]


def mined(bench, tasks):
    flags = ["--model", bench.model, "--writer", WRITER, "--single", "--max-new-tokens", REPLY_TOKENS]
    flags += ["--dtype", "bf16"]  # in fp32, the writer and the model take 18 GB
    run = agentmem("mine-skills", write_records(bench.out / "tasks.jsonl", tasks), "--out", bench.out / "mined", *flags)
    return run.printed | {"seconds": run.seconds}


def compiled(bench, folder):
    flags = ["--out", bench.out / "lib", "--model", bench.model, "--form", "compiled"]
    return agentmem("compile-skill", folder, *flags).printed["skills"][0]


def passed(bench, tests, *flags):
    questions = write_records(bench.out / "tests.jsonl", tests)
    model = ["--model", bench.model, "--max-new-tokens", REPLY_TOKENS]
    answers = agentmem_lines("ask", "--input", questions, *model, *flags)
    return [int(bool(re.search(test["pattern"], row["answer"]))) for test, row in zip(tests, answers, strict=True)]


def main():
    bench = Bench("mined_skills", MODEL)
    tasks, tests = tasks_of(bench)
    result = bench.measure("mined", mined, bench, tasks)
    conditions = {"no skill": (), "a line of our own": ("--system", f"{DEFAULT_SYSTEM}\n\n{RIVAL}")}
    for skill in result["skills"][:1]:
        bench.measure("compiled", compiled, bench, skill["path"])
        text = Path(skill["path"], "SKILL.md").read_text().rpartition("---")[2].strip()
        conditions["mined, as text"] = ("--system", f"{DEFAULT_SYSTEM}\n\n{text}")
        conditions["mined, compiled"] = ("--skills", bench.out / "lib", "--skill", skill["name"])
    rows = []
    for asker, team in ASKERS.items():
        for name, flags in conditions.items():
            scores = bench.measure(f"{asker}, {name}", passed, bench, tests, *flags, *team)
            gain = paired_difference(scores, bench.results[f"{asker}, no skill"])
            rows.append((asker, name, percent(fmean(scores)), gain))
    drafts = [draft for draft in result["skills"] + result["rejected"] if "p" in draft]
    tried = [(draft["name"], draft["before"], draft["after"], f"{draft['p']:.2g}") for draft in drafts]
    header = (f"drafts from {result['pairs']} pairs", f"right of {result['held_out']} before", "after", "p")
    bench.show([(header, tried), ((f"{len(tests)} tasks", "", "% right", "gain"), rows)])


if __name__ == "__main__":
    main()
