"""Loading a language model onto the right device."""

import gc
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from agentmem_compilers.models.decoding.local import LocalGenerator, Seq2SeqGenerator
from agentmem_compilers.models.device import choose_device, choose_dtype, gpu_turn, out_of_memory_advice, place
from agentmem_compilers.models.generator import TextGenerator
from agentmem_compilers.models.hub import ModelFiles, without_bars
from agentmem_compilers.models.kernels.cpu import PACKED_BYTES, use_quick_kernels
from agentmem_compilers.models.kernels.cuda import use_fused_norms
from agentmem_compilers.models.kernels.int8 import free_int8, round_to_int8
from agentmem_compilers.models.llm.abilities import checked_abilities, checked_decoder, decoder_with
from agentmem_compilers.models.llm.chat import ChatFormat
from agentmem_compilers.models.llm.decoder import Abilities, Decoder, context_length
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
    """Wait for the GPU, load the model, and release the GPU at the end."""
    with _open_model(AutoModelForCausalLM, files, settings, progress, training) as (model, tokenizer, abilities):
        parts = (model, tokenizer, files.identity)
        with out_of_memory_advice("use a smaller --model"):
            decoder = (
                decoder_with(parts, abilities) if abilities else checked_decoder(*parts, capture=settings.cuda_graphs)
            )
        if not decoder.abilities.cache:
            progress(Note(f"{files.identity.name} decodes with its own generate, which is slower than our loop"))
        try:
            yield decoder
        finally:
            decoder.captured = None
            decoder.forget_prefixes()


@contextmanager
def open_generator(files: ModelFiles, settings: ModelSettings, progress: Progress = silent) -> Iterator[TextGenerator]:
    """Like `open_decoder`, for a model that only has to generate text, and so may be an encoder-decoder."""
    with _loading(files):
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=settings.trust_remote_code)
    if not config.is_encoder_decoder:
        with open_decoder(files, settings, progress) as decoder:
            yield LocalGenerator(decoder)
        return
    if choose_dtype(settings.dtype, choose_device(settings.device)) == torch.float16:  # T5 overflows in fp16
        settings = replace(settings, dtype="fp32")
    with _open_model(AutoModelForSeq2SeqLM, files, settings, progress, False) as (model, tokenizer, _):
        yield Seq2SeqGenerator(model, tokenizer, files.identity)


def load_hollow(files: ModelFiles, settings: ModelSettings) -> Decoder:
    """Load only the tokenizer and embeddings, on the CPU. This decoder makes prompts for a server, and cannot run."""
    remote_code, dtype = settings.trust_remote_code, choose_dtype(settings.dtype, torch.device("cpu"))
    with _loading(files):
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=remote_code)
        with init_empty_weights(include_buffers=False):
            model: Any = AutoModelForCausalLM.from_config(config, trust_remote_code=remote_code, dtype=dtype)
        table = model.get_input_embeddings()
        name = next(name for name, module in model.named_modules() if module is table).rpartition(".")[2]
        stored = _stored_tensor(files, f"{name}.weight", list(table.weight.shape))
        table.weight = torch.nn.Parameter(stored.to(dtype))
        if (files.folder / "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(files.folder)
        decoder = Decoder(model, _tokenizer(files, settings), files.identity)
    decoder.is_hollow = True
    return decoder


def _stored_tensor(files: ModelFiles, ending: str, shape: list[int]) -> torch.Tensor:
    """Find a tensor by its shape and the end of its name, since checkpoints differ in how their names begin."""
    for path in weight_files(files.folder):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name.endswith(ending) and file.get_slice(name).get_shape() == shape:
                    tensor: torch.Tensor = file.get_tensor(name)
                    return tensor
    raise ModelError(f"{files.identity.name} is not a whole language model: it lacks {ending}")


def loaded_bytes(files: ModelFiles, settings: ModelSettings, *, training: bool = False) -> int:
    """Estimate the memory that the loaded weights will take, from their files' headers."""
    values = 0
    for path in weight_files(files.folder):
        with safe_open(path, "pt") as file:
            values += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118 (no dict)
    device = choose_device(settings.device)
    if settings.dtype == "int8":
        return 2 * values  # one byte for each value, and about as much again for the embeddings and while loading
    size = values * choose_dtype(settings.dtype, device, training=training).itemsize
    return size + min(size, PACKED_BYTES) if device.type == "cpu" else size


@contextmanager
def _open_model(
    model_class: Any, files: ModelFiles, settings: ModelSettings, progress: Progress, training: bool
) -> Iterator[tuple[Any, Any, Abilities | None]]:
    """Yield the model, its tokenizer and, for a decoder in 8 bits, its abilities.

    Those are checked before rounding, whose errors would make every check fail.
    """
    weight_bytes = sum(path.stat().st_size for path in weight_files(files.folder))
    placement = place(settings.device, settings.dtype, weight_bytes, training=training)
    with ExitStack() as gpu_lock, _without_cudnn_attention():
        gpu_lock.enter_context(gpu_turn(placement.cards, progress))
        progress(Note(f"model: {files.identity.name} on {placement}"))
        with _loading(files), without_bars():
            tokenizer = _tokenizer(files, settings)
            # Attention is left to transformers, whose default is torch's fused kernel wherever a model has it.
            loaded: Any = model_class.from_pretrained(
                files.folder,
                # A model that is to be rounded stays mapped from its files, so it never has to fit the device whole.
                dtype="auto" if placement.int8 else placement.dtype,
                device_map="cpu" if placement.int8 else "auto" if len(placement.cards) > 1 else placement.device,
                use_safetensors=True,
                trust_remote_code=settings.trust_remote_code,
                output_loading_info=True,
            )
        model, report = loaded
        if missing := report["missing_keys"]:  # transformers would fill these with random values
            raise ModelError(f"{files.identity.name} is not a whole language model: it lacks {min(missing)}")
        abilities = None
        if placement.int8:
            with _loading(files):
                if model_class is AutoModelForCausalLM:
                    abilities = checked_abilities(model, tokenizer, files.identity)
                round_to_int8(model, placement.device, placement.dtype)
        # CPU kernels are not for layers offloaded from a GPU, which keep their hooks.
        if placement.device.type == "cpu":
            use_quick_kernels(model)
        elif placement.device.type == "cuda":
            use_fused_norms(model)
        if settings.shares_gpu:
            gpu_lock.close()
        try:
            yield model, tokenizer, abilities
        finally:
            if placement.cards:  # the next job starts as soon as the lock is free
                model.to_empty(device="meta")
                free_int8(model)
                gc.collect()
                torch.cuda.empty_cache()


_cudnn_settings: list[bool] = []


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """cuDNN's attention plans anew for each shape, and decoding has a new shape at every token."""
    # Models may close in any order, so the last to close restores the setting that the first to open found.
    _cudnn_settings.append(_cudnn_settings[0] if _cudnn_settings else torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(_cudnn_settings.pop() and not _cudnn_settings)


def _tokenizer(files: ModelFiles, settings: ModelSettings) -> Any:
    # The clean-up would take the spaces before punctuation out of a reply, even in code.
    return AutoTokenizer.from_pretrained(
        files.folder, trust_remote_code=settings.trust_remote_code, clean_up_tokenization_spaces=False
    )


@contextmanager
def _loading(files: ModelFiles) -> Iterator[None]:
    try:
        with out_of_memory_advice(
            "use a smaller --model, --dtype bf16 or int8, or --device auto to spread it over GPUs"
        ):
            yield
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"cannot load {files.identity.name} as a language model: {first_line(error)}") from error
