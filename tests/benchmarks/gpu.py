"""The GPU targets, on random weights in the shapes of Qwen3. It needs no network, no data and no FAISS."""

import os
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


def main():
    if not torch.cuda.is_available():
        print("skipped: needs a CUDA GPU")
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AGENTMEM_CACHE"] = folder
        rows = [("a skill, 4B", skill_seconds(random_decoder("4B")), 30)]
    rows.append(
        (f"{TOKENS} tokens over {DOCUMENTS} documents, 8B", answer_seconds(decoder := random_decoder("8B")), 0.3)
    )
    decoder.compiled = CompiledStep(decoder)
    rows.append(("the same with --compile", answer_seconds(decoder), 0.3))
    cells = [(name, f"{seconds:.2f}", f"{target:g}") for name, seconds, target in rows]
    print(markdown_table((torch.cuda.get_device_name(), "seconds", "target on an H100"), cells))


if __name__ == "__main__":
    main()
