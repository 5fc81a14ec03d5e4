"""Server throughput with sixteen clients, each of which sends its next request when its last has ended."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles

import openai

from agentmem_compilers.models.request import DEFAULT_SYSTEM, with_text
from agentmem_stores.skill_library import open_library
from benchmarks.speed import column
from tests.engines.servers import running

SKILLS, CLIENTS, LIMITS = ("bullet-points", "formal-letter", "french"), 16, (16, 32, 64)
_BATCHING = ["--continuous-batching", "--cb-block-size", 32, "--cb-num-blocks", 400, "--cb-max-batch-tokens"]
THEIR_SETTINGS = {
    "one at a time": [],
    "batching 128 tokens": [*_BATCHING, 128],
    "batching 512 tokens": [*_BATCHING, 512],
}


def workload(bench):
    """Half are short questions, and a quarter each word problems and paragraphs. A quarter have no skill."""
    quarter, rng = bench.options.requests // 4, random.Random(0)
    texts = [
        *column(bench, "prompts/nq_open", "prompt")[: 2 * quarter],
        *column(bench, "gsm8k/test", "question")[:quarter],
        *(f"Summarise this.\n\n{text}" for text in column(bench, "squad/docs", "text")[:quarter]),
    ]
    rng.shuffle(texts)
    return [(text, (*SKILLS, None)[number % 4], rng.choice(LIMITS)) for number, text in enumerate(texts)]


def load(url, model, requests, bodies):
    """Each client sends its skill's body as the system prompt, which only a server with the library recognises."""

    def call(request):
        text, skill, limit = request
        messages = [{"role": "system", "content": bodies.get(skill, DEFAULT_SYSTEM)}, {"role": "user", "content": text}]
        started, first, pieces, usage = time.perf_counter(), None, [], None
        options = {"max_tokens": limit, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        for chunk in client.chat.completions.create(model=model, messages=messages, **options):
            usage = chunk.usage or usage
            if piece := "".join(choice.delta.content or "" for choice in chunk.choices):
                first = first or time.perf_counter() - started
                pieces.append(piece)
        tokens = {"read": usage.prompt_tokens, "written": usage.completion_tokens}
        return {"first": first or time.perf_counter() - started, "text": "".join(pieces).strip(), **tokens}

    with openai.OpenAI(base_url=url, api_key="none", timeout=3600, max_retries=0) as client:
        call(("Hello", None, 2))
        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            replies = list(pool.map(call, requests))
    return {"seconds": time.perf_counter() - started, "replies": replies}


def table(bench, library):
    sources, programs = open_library(library), Path(sys.executable).parent
    bodies = {name: with_text("", sources.source(name).body) for name in SKILLS}
    ours = [sys.executable, "-m", "agentmem_cli", "serve", "--model", bench.model, "--dtype", "fp32"]
    theirs = [programs / "transformers", "serve", bench.model, "--device", "cpu", "--dtype", "float32"]
    commands = {"ours, skills compiled": [*ours, "--skills", library], "ours, skills as text": ours}
    commands |= {f"transformers, {name}": [*theirs, *flags] for name, flags in THEIR_SETTINGS.items()}

    def measured(command):
        with running(command, bench.out, {"HF_HUB_OFFLINE": "1"}) as url:
            return load(url, bench.model, workload(bench), bodies)

    runs = {name: bench.measure(f"serving {name}", measured, command) for name, command in commands.items()}
    rates = {name: sum(reply["written"] for reply in run["replies"]) / run["seconds"] for name, run in runs.items()}
    firsts = {name: [reply["first"] for reply in run["replies"]] for name, run in runs.items()}
    peers = [name for name in runs if name.startswith("transformers")]
    best_rate, best_first = max(rates[name] for name in peers), min(median(firsts[name]) for name in peers)
    reference = [reply["text"] for reply in runs["ours, skills as text"]["replies"]]
    rows = [
        (
            name,
            *(f"{sum(reply[kind] for reply in run['replies']):,}" for kind in ("read", "written")),
            f"{rates[name]:.1f} ({rates[name] / best_rate:.2f})",
            f"{median(firsts[name]):.1f} ({median(firsts[name]) / best_first:.2f})",
            f"{quantiles(firsts[name], n=10)[-1]:.1f}",
            sum(reply["text"] == text for reply, text in zip(run["replies"], reference, strict=True)),
        )
        for name, run in runs.items()
    ]
    times = ("tokens a second (to their best)", "first token, median s (to their best)", "90th percentile")
    return ("server", "prompt tokens", "new tokens", *times, "replies equal to ours as text"), rows
