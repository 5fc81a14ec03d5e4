"""Loading a decoder onto the right device."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from agentmem_compilers.models.chat import ChatFormat
from agentmem_compilers.models.decoder import Decoder, context_length
from agentmem_compilers.models.device import gpu_turn, out_of_memory_advice, place
from agentmem_compilers.models.locate import ModelFiles
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.errors import ModelError, first_line
from agentmem_stores.identity import weight_files


def load_chat(files: ModelFiles, settings: ModelSettings) -> tuple[ChatFormat, int]:
    """The chat format and the context length, for checking inputs before the weights load."""
    with _loading(files):
        tokenizer = _tokenizer(files, settings)
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=settings.trust_remote_code)
    return ChatFormat(tokenizer), context_length(config, tokenizer)


@contextmanager
def open_decoder(
    files: ModelFiles, settings: ModelSettings, progress: Progress = silent, *, training: bool = False
) -> Iterator[Decoder]:
    """Wait for the GPU, load the model, and give the GPU back at the end."""
    weight_bytes = sum(path.stat().st_size for path in weight_files(files.folder))
    placement = place(settings.device, settings.dtype, weight_bytes, training=training)
    with gpu_turn(placement.cards, progress):
        progress(Note(f"model: {files.identity.name} on {placement}"))
        with _loading(files):
            tokenizer = _tokenizer(files, settings)
            # Attention is left to transformers, whose default is torch's fused kernel wherever a model has it.
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                files.folder,
                dtype=placement.dtype,
                device_map="auto" if len(placement.cards) > 1 else placement.device,
                use_safetensors=True,
                trust_remote_code=settings.trust_remote_code,
                output_loading_info=True,
            )
        model, report = loaded
        if missing := report["missing_keys"]:  # transformers would fill these with random values
            raise ModelError(f"{files.identity.name} is not a whole language model: it lacks {min(missing)}")
        decoder = Decoder(model, tokenizer, files.identity)
        try:
            yield decoder
        finally:
            if placement.cards:  # the next job starts as soon as the lock is free
                decoder.forget_prefixes()
                model.to_empty(device="meta")
                gc.collect()
                torch.cuda.empty_cache()


def _tokenizer(files: ModelFiles, settings: ModelSettings) -> Any:
    return AutoTokenizer.from_pretrained(files.folder, trust_remote_code=settings.trust_remote_code)


@contextmanager
def _loading(files: ModelFiles) -> Iterator[None]:
    try:
        with out_of_memory_advice("use a smaller --model, --dtype bf16, or --device auto to spread it over GPUs"):
            yield
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"cannot load {files.identity.name} as a language model: {first_line(error)}") from error
