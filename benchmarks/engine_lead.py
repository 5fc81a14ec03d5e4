"""The time from transformers' `generate` to our `ask`, one change at a time. Every variant computes in fp32."""

import random
from functools import partial

import torch

from agentmem_compilers.models.decoding.local import LocalGenerator
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.hub import locate
from agentmem_compilers.models.kernels.cpu import use_onednn, use_quick_kernels
from agentmem_compilers.models.llm.decoder import Decoder
from benchmarks.peers import timed
from benchmarks.speed import column
from tests import tiny

REPLY_TOKENS = 32


def with_generate(decoder, texts, **options):
    tokens, mask = decoder.pad([decoder.prompt(tiny.request(text)).tokens for text in texts], "left")
    rows = decoder.model.generate(tokens, attention_mask=mask.long(), max_new_tokens=REPLY_TOKENS, **options)
    return [decoder.text(row) for row in rows[:, tokens.shape[1] :].tolist()]


def with_our_loop(decoder, texts):
    return [reply.text for reply in LocalGenerator(decoder).write([*map(tiny.request, texts)], Decoding(REPLY_TOKENS))]


STEPS = {
    "generate": (with_generate, None),
    "generate with a static cache": (partial(with_generate, cache_implementation="static"), None),
    "our loop": (with_our_loop, None),
    "and weights packed for oneDNN": (with_our_loop, use_onednn),
    "and weights stored in 16 bits, as in ask": (with_our_loop, use_quick_kernels),
}


def measured(bench, write, prepare, jobs):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    files = locate(bench.model)
    model = AutoModelForCausalLM.from_pretrained(files.folder, dtype=torch.float32)
    decoder = Decoder(model, AutoTokenizer.from_pretrained(files.folder), files.identity)
    if prepare:
        prepare(model)
    write(decoder, ["Hello"])
    return {name: timed(partial(write, decoder), batches, warm_up=False) for name, batches in jobs.items()}


def table(bench):
    questions, problems = column(bench, "prompts/nq_open", "prompt")[:8], column(bench, "gsm8k/test", "question")[:4]
    summaries = [f"Summarise this.\n\n{text}" for text in column(bench, "squad/docs", "text")[:4]]
    random.Random(0).shuffle(mixed := [*questions, *problems, *summaries])
    jobs = {"a batch of 16": [mixed], "4, one at a time": [[text] for text in mixed[:4]]}
    runs = {name: bench.measure(f"lead {name}", measured, bench, *step, jobs) for name, step in STEPS.items()}

    def cell(run, job):
        first = runs["generate"][job]
        same = sum(a == b for a, b in zip(run[job]["results"], first["results"], strict=True))
        return f"{run[job]['seconds']:.1f} s ({first['seconds'] / run[job]['seconds']:.2f}), {same} equal"

    return ("", *jobs), [(name, *(cell(run, job) for job in jobs)) for name, run in runs.items()]
