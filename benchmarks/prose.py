"""The figures for soft tokens on prose in docs/benchmarks.md: `--variant tokens` on SQuAD's unseen articles."""

import time
from dataclasses import replace
from statistics import fmean

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.memorilla.usage import DocumentUsage
from agentmem_compilers.metrics import answer_f1, contains_answer
from agentmem_stores.sources.questions import QUESTION
from agentmem_stores.sources.records import read_records
from benchmarks.document_data import squad
from benchmarks.documents import MODEL, REPLY_TOKENS, build, prepared
from benchmarks.harness import Bench, paired_difference, percent

MODULE, BATCH = "selector", 25
MODES = ("soft", "sentence", "passage", "hybrid", "wrong", "rag")


def answered(agent, mode, questions):
    """Seconds are the processor's, and cover searching and selecting too."""
    (memory,) = agent.memories
    as_short = DocumentUsage(memory_tokens=memory.module.selector.slots)
    memories = {
        "sentence": replace(memory, mode="sentence", options=as_short),
        "wrong": replace(memory, mode="soft", wrong=True),
    }
    started = time.process_time()
    answers = list(replace(agent, memories=[memories.get(mode) or replace(memory, mode=mode)]).ask_all(questions))
    return {
        "seconds": (time.process_time() - started) / len(answers),
        "right": [contains_answer(answer.text, answer.question.answers) for answer in answers],
        "f1": [answer_f1(answer.text, answer.question.answers) for answer in answers],
        "prompt_tokens": fmean(answer.prompt_tokens for answer in answers),
        "new_tokens": fmean(answer.new_tokens for answer in answers),
        "modes": [answer.labels["mode"] for answer in answers],
    }


def table(results):
    rows = []
    for mode in MODES:
        row = results[mode]
        scores = [
            cell
            for score in ("right", "f1")
            for cell in (percent(fmean(row[score])), paired_difference(results["soft"][score], row[score]))
        ]
        costs = (f"{row['prompt_tokens']:.0f}", f"{row['new_tokens']:.0f}", f"{row['seconds']:.2f}")
        rows.append((mode, len(row["right"]), *scores, *costs))
    return ("", "n", "% right", "lead of soft", "F1", "lead of soft", "prompt tokens", "written", "seconds"), rows


def main():
    bench = Bench("prose", MODEL, controls=200)
    built = bench.measure("build", build, bench, MODULE, squad, "--variant", "tokens")
    store, questions = prepared(bench, squad, "test")
    questions = read_records(questions, QUESTION).items
    replying = {"max_new_tokens": REPLY_TOKENS, "batch_size": BATCH, "dtype": bench.dtype}
    settings = AgentOptions(docs=store, memorilla=bench.out / MODULE, **replying)
    with open_agent(settings, questions=questions) as agent:
        for mode in MODES:
            count = bench.options.controls if mode in ("wrong", "rag") else None
            bench.measure(mode, answered, agent, mode, questions[:count])
    picks = bench.results["hybrid"]["modes"]
    costs = [(built["bytes"], f"{built['seconds']:.0f}", f"{built['peak_bytes'] / 1e9:.1f}")]
    bench.show(
        [
            table(bench.results),
            (("hybrid picks", "times"), [(mode, picks.count(mode)) for mode in sorted(set(picks))]),
            (("the module's bytes", "build, s", "peak, GB"), costs),
        ]
    )


if __name__ == "__main__":
    main()
