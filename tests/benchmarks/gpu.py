"""The GPU targets, on random weights in the shapes of Qwen3. It needs no network, no data and no FAISS."""

import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from agentmem_compilers.memorilla.module import Memorilla
from agentmem_compilers.memorilla.shape import Shape
from agentmem_compilers.memorilla.soft import SoftReader
from agentmem_compilers.models.decoder import Decoder
from agentmem_compilers.models.generate import LocalWriter
from agentmem_compilers.models.graphs import CompiledStep
from agentmem_compilers.models.scheduler import Scheduler
from agentmem_compilers.models.training import TrainingPlan
from agentmem_compilers.models.writer import Decoding
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.fit import fit_memories
from agentmem_compilers.skill.prompts import everyday_prompts
from agentmem_compilers.skill.reader import Reader, random_reader, reader_layers
from agentmem_compilers.skill.settings import CompileSettings
from agentmem_compilers.skill.student import prepare_examples
from agentmem_compilers.skill.teacher import teach
from agentmem_compilers.workflows.report import markdown_table
from agentmem_stores.identity import ModelIdentity
from tests import tiny
from tests.callers import drain, submit

_SHARED = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
QWEN3 = {
    "4B": Qwen3Config(hidden_size=2560, intermediate_size=9728, tie_word_embeddings=True, **_SHARED),
    "8B": Qwen3Config(hidden_size=4096, intermediate_size=12288, **_SHARED),
}
DOCUMENTS, TOKENS, ENCODER_WIDTH = 512, 32, 1024


def random_decoder(name):
    """It never stops by itself, so every reply has the full length."""
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(QWEN3[name], dtype=torch.bfloat16)
    decoder = Decoder(model, tiny.tokenizer(), ModelIdentity(name, name))
    decoder.stop_tokens = set()
    return decoder


def answer_seconds(decoder, times=20):
    """The median, from the vectors of a question and its documents to the reply's text."""
    reader, writer = SoftReader(Memorilla(Shape(ENCODER_WIDTH, decoder.width)), decoder), LocalWriter(decoder)
    vectors, seconds = np.random.default_rng(0).standard_normal((DOCUMENTS + 1, ENCODER_WIDTH), np.float32), []
    for _ in range(3 + times):  # compiling, warming up and recording come first
        started = time.perf_counter()
        ((soft_tokens, _),) = reader.read(vectors[:1], [[*map(str, range(DOCUMENTS))]], [vectors[1:]])
        (reply,) = writer.write([tiny.request("Where is the crate?", soft_tokens=(soft_tokens,))], Decoding(TOKENS))
        seconds.append(time.perf_counter() - started)
        assert reply.new_tokens == TOKENS
    return median(seconds[3:])


def skill_seconds(decoder, **changes):
    """The teacher's replies and the training, with a GPU's default recipe."""
    recipe = replace(CompileSettings(sources=[Path()], out=Path()).recipe(on_gpu=True), **changes)
    texts, started = everyday_prompts(), time.perf_counter()
    requests = [tiny.request(f"{n}. {texts[n % len(texts)]}") for n in range(recipe.max_prompts)]
    reader = Reader(random_reader(decoder.width, reader_layers(len(decoder.layers))), decoder)
    decoding = Decoding(recipe.reply_tokens, batch_size=recipe.decoded_rows)
    lessons = teach(decoder, " ".join(texts[:4]), requests, decoding, "", silent)
    examples = prepare_examples(decoder, reader.first_layer, lessons, 2 * recipe.batch_size, "", silent)
    options = {"batch_size": recipe.batch_size, "learning_rate": recipe.learning_rate, "seed": 0}
    fit_memories(decoder, reader, [examples], TrainingPlan("timed", "", recipe.steps), silent, **options)[0].cpu()
    return time.perf_counter() - started


def serving_rate(decoder, clients=16, requests=128):
    """New tokens a second of the running batch, which a new request joins whenever one ends."""
    scheduler, texts, callers, started = Scheduler(decoder), everyday_prompts(), [], time.perf_counter()
    for number in range(requests):
        request = tiny.request(f"{number}. {' '.join(texts[: 1 + number % 16])}")
        callers.append(submit(scheduler, decoder, request, Decoding(TOKENS * (1 + number % 3))))
        while len(scheduler) >= clients:
            scheduler.step()
    drain(scheduler)
    return sum(caller.outcome.new_tokens for caller in callers) / (time.perf_counter() - started)


def decoder_for(name, is_compiled=False):
    decoder = random_decoder(name)
    decoder.compiled = CompiledStep(decoder) if is_compiled else None
    return decoder


_ANSWER = f"seconds for {TOKENS} tokens over {DOCUMENTS} documents, 8B"
PARTS = {
    "skill": ("seconds for a skill, 4B", lambda: skill_seconds(decoder_for("4B")), 30),
    "answer": (_ANSWER, lambda: answer_seconds(decoder_for("8B")), 0.3),
    "compiled": (f"{_ANSWER}, with --compile", lambda: answer_seconds(decoder_for("8B", True)), 0.3),
    "serve": ("tokens a second for 16 clients, 4B", lambda: serving_rate(decoder_for("4B")), "-"),
}


def main(names):
    if not torch.cuda.is_available():
        print("skipped: needs a CUDA GPU")
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AGENTMEM_CACHE"] = folder
        rows = [(label, f"{measure():.2f}", str(target)) for label, measure, target in map(PARTS.get, names)]
    print(markdown_table((torch.cuda.get_device_name(), "measured", "target on an H100"), rows))


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name in PARTS] or PARTS)
