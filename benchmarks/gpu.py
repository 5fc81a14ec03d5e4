"""Timings on a GPU, on random weights in the shapes of Qwen3. It needs no network and no data."""

import gc
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from statistics import median

import numpy as np
import torch
import transformers

from agentmem_compilers.memorilla.module import Memorilla, SoftReader
from agentmem_compilers.memorilla.module_file import Shape
from agentmem_compilers.models.decoding.local import LocalGenerator
from agentmem_compilers.models.decoding.scheduler import Scheduler
from agentmem_compilers.models.everyday import everyday_prompts
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.kernels.cuda import use_fused_norms
from agentmem_compilers.models.llm.abilities import checked_decoder
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.training.loop import TrainingPlan
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.job import CompileSkill
from agentmem_compilers.skill.model.lora import tied_rate
from agentmem_compilers.skill.model.reader import Reader, random_reader, reader_layers
from agentmem_compilers.skill.training.distillation import (
    Distillation,
    fidelity,
    prepare_examples,
    score,
)
from agentmem_compilers.skill.training.fit import fit
from agentmem_compilers.skill.training.sizes import Size, SkillWeights
from agentmem_compilers.skill.training.students import learner_of
from agentmem_compilers.skill.training.teacher import run_teacher
from agentmem_compilers.workflows.evaluating.report import markdown_table
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.skill_file import SLOTS
from benchmarks.gpu_memory import memory_table
from benchmarks.gpu_shapes import QWEN3, on_gpu, tokenizer
from tests import tiny
from tests.callers import submit

DOCUMENTS = 512
TOKENS = 32
ENCODER_WIDTH = 1024
QUESTION = "Where is the crate?"
CAPTURED = "default"
EAGER = "--no-cuda-graphs"
MEMORY = Size(SLOTS)
LORA = Size(values=14_000)


def decoders(name):
    """Yield one model, prepared in each way in turn. It has no stop tokens, so every reply has the full length."""
    model = on_gpu(QWEN3[name])
    parts = (model, tokenizer(), ModelIdentity(name, name))
    use_fused_norms(model)
    for way in (EAGER, CAPTURED):
        decoder = checked_decoder(*parts, capture=way == CAPTURED)
        decoder.stop_tokens = set()
        yield way, decoder


@torch.no_grad()
def forced_logits(decoder):
    """Return the logits [TOKENS, V] along one fixed text, decoded a step at a time."""
    tokens = decoder.chat.encode_text(" ".join(everyday_prompts()))[: 2 * TOKENS]
    cache = decoder.prefill([Prompt(tokens[:TOKENS])])[1]
    columns = decoder.embeddings(torch.tensor([tokens[TOKENS:]], device="cuda")).split(1, dim=1)
    return torch.cat([decoder.logits(decoder.step(column, cache, ())[:, 0]) for column in columns])


def generate_seconds(decoder, times=5):
    """Time transformers' own loop, on a prompt of the same length and with no documents to read."""
    soft_tokens = torch.zeros(Shape(ENCODER_WIDTH, decoder.width).slots, decoder.width)
    prompt, seconds = decoder.prompt(tiny.request(QUESTION, soft_tokens=(soft_tokens,))), []
    tokens, mask = decoder.pad([prompt.tokens], "left")
    for _ in range(1 + times):
        started = time.perf_counter()
        decoder.model.generate(tokens, attention_mask=mask, min_new_tokens=TOKENS, max_new_tokens=TOKENS).cpu()
        seconds.append(time.perf_counter() - started)
    return median(seconds[1:])


def answer_seconds(decoder, times=9):
    """Return the first and the median time from the vectors of a question and its documents to the reply's text."""
    reader, writer = SoftReader(Memorilla(Shape(ENCODER_WIDTH, decoder.width)), decoder), LocalGenerator(decoder)
    vectors, seconds = np.random.default_rng(0).standard_normal((DOCUMENTS + 1, ENCODER_WIDTH), np.float32), []
    for _ in range(3 + times):  # warming up and recording come first
        started = time.perf_counter()
        ((soft_tokens, _),) = reader.read(vectors[:1], [[*map(str, range(DOCUMENTS))]], [vectors[1:]])
        (reply,) = writer.write([tiny.request(QUESTION, soft_tokens=(soft_tokens,))], Decoding(TOKENS))
        seconds.append(time.perf_counter() - started)
        assert reply.new_tokens == TOKENS
    return seconds[0], median(seconds[3:])


def skill_seconds(decoder, size, **changes):
    """Time the teacher and the training with a GPU's default recipe, and measure fidelity on training prompts."""
    recipe = replace(CompileSkill("skill", out="lib").text_recipe(on_gpu=True), **changes)
    texts, started = everyday_prompts(), time.perf_counter()
    requests = [tiny.request(f"{n}. {texts[n % len(texts)]}") for n in range(recipe.max_prompts)]
    reader = Reader(random_reader(decoder.width, reader_layers(len(decoder.layers))), decoder)
    decoding = Decoding(recipe.reply_tokens, batch_size=recipe.decoded_rows)
    teacher_outputs = run_teacher(decoder, " ".join(texts[:4]), requests, decoding, "", silent)
    examples = prepare_examples(decoder, reader.first_layer, teacher_outputs, 2 * recipe.batch_size, "", silent)
    student = learner_of(decoder, reader, SkillWeights.initial(decoder, size, 0))
    objective, taught = Distillation(examples, recipe.batch_size, 0), time.perf_counter()
    rate = tied_rate(size.values) if size.values else recipe.slot_rate
    fit([(student, objective)], TrainingPlan(str(size), "", recipe.steps), rate, silent)
    with torch.no_grad():
        reached = fidelity(score(student, examples[:32]))
    return taught - started, time.perf_counter() - taught, reached


def serving_rate(decoder, agents, clients=16, requests=64):
    """Measure the new tokens a second of the running batch, which a new request joins whenever one ends.

    The requests are shared among so many `agents`, each of which is a LoRA.
    """
    loras = [tiny.random_lora(decoder, np.random.RandomState(seed), 0.01) for seed in range(agents)] or [None]
    scheduler, texts, callers, started = Scheduler(decoder), everyday_prompts(), [], time.perf_counter()
    for number in range(requests):
        request = tiny.request(f"{number}. {' '.join(texts[: 1 + number % 16])}", weights=loras[number % len(loras)])
        callers.append(submit(scheduler, decoder, request, Decoding(TOKENS * (1 + number % 3))))
        while len(scheduler) >= clients:
            scheduler.step()
    scheduler.drain()
    return sum(caller.outcome.new_tokens for caller in callers) / (time.perf_counter() - started)


@contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AGENTMEM_CACHE"] = folder
        yield


def skill_table():
    rows = []
    for way, decoder in decoders("4B"):
        for size in (MEMORY, LORA) if way == CAPTURED else (MEMORY,):
            with empty_cache():
                teaching, training, reached = skill_seconds(decoder, size)
            seconds = (f"{part:.1f}" for part in (teaching, training, teaching + training))
            rows.append((f"{size}, {way}", *seconds, f"{reached:.2f}"))
    return ("a skill, 4B", "teacher, s", "training, s", "in all, s", "fidelity"), rows


def answer_table():
    """The error is that of the logits, against the same weights in fp32, as a share of their size."""
    stock = Decoder(on_gpu(QWEN3["8B"]), tokenizer(), ModelIdentity("8B", "8B"))
    seconds, rounded = generate_seconds(stock), forced_logits(stock)
    exact = forced_logits(Decoder(stock.model.float(), tokenizer(), stock.identity))
    del stock

    def error(logits):
        return f"{(logits - exact).norm() / exact.norm():.4f}"

    rows = [("transformers' generate", "-", f"{seconds:.3f}", error(rounded))]
    for way, decoder in decoders("8B"):
        first, usual = answer_seconds(decoder)
        rows.append((way, f"{first:.2f}", f"{usual:.3f}", error(forced_logits(decoder))))
    return (f"{TOKENS} tokens over {DOCUMENTS} documents, 8B", "first, s", "median, s", "error"), rows


def serving_table():
    rows = [(way, *(f"{serving_rate(decoder, n):.0f}" for n in (0, 1, 2))) for way, decoder in decoders("4B")]
    return ("tokens a second, 16 clients, 4B", "no LoRA", "one agent", "two agents"), rows


PARTS = {"skill": skill_table, "answer": answer_table, "serve": serving_table, "memory": memory_table}


def main(names):
    if not torch.cuda.is_available():
        print("skipped: needs a CUDA GPU")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    torch.backends.cuda.enable_cudnn_sdp(False)  # as while a command has a model open
    for name in names:
        with empty_cache():
            print("\n" + markdown_table(*PARTS[name]()), flush=True)
        gc.collect()


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name in PARTS] or PARTS)
