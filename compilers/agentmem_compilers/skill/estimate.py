"""Estimating a build's time and memory from token counts and a short timing of this machine. No weights are loaded."""

import time
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from agentmem_compilers.models.device import choose_device, choose_dtype, token_bytes
from agentmem_compilers.models.kernels.cpu import PACKED_BYTES, use_quick_kernels
from agentmem_compilers.models.llm.chat import ChatFormat
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.loading import load_chat, loaded_bytes
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress
from agentmem_compilers.skill.inputs import SkillInputs
from agentmem_compilers.skill.model.lora import linear_shapes
from agentmem_compilers.skill.options import Estimate
from agentmem_compilers.skill.plan import SkillPlan
from agentmem_compilers.skill.training.agent_examples import check_examples, split_dialogues
from agentmem_compilers.skill.training.sizes import Size, sizes_within
from agentmem_stores.skill_file import MAX_KEY_WIDTH
from agentmem_stores.staleness import require_replaceable

_LOADING_SECONDS = 15
_LIBRARY_BYTES = 10**9
_TYPICAL_TURN_TOKENS = 24
_FILLED_SHARE = 0.7  # of the tokens that a reply or a batch has room for
_OVERHEAD = 1.3  # padding, attention and norms add to the cost of the matrix products
_DECODING_COST = 1.6  # a decoded token costs more, as its batches are smaller


@dataclass(frozen=True)
class _Work:
    """`passes` counts the tokens that run through the whole model; a backward pass counts them once more."""

    prompts: int
    passes: float
    cached_tokens: float


def estimate_build(plan: SkillPlan, progress: Progress) -> list[Estimate]:
    require_replaceable(plan.conflict, plan.job.force)
    if not plan.stale:
        return []
    models = plan.models
    files = Runtime(models, progress).files("model")
    chat, device = load_chat(files, models)[0], choose_device(models.device)
    dtype = choose_dtype(models.dtype, device, training=True)
    config = AutoConfig.from_pretrained(files.folder, trust_remote_code=models.trust_remote_code)
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, trust_remote_code=models.trust_remote_code)
    decoder = Decoder(model, chat.tokenizer, files.identity)
    for inputs in plan.stale:
        if inputs.examples:
            for remark in check_examples(decoder, inputs, inputs.job.agent_recipe(on_gpu=device.type == "cuda")):
                progress(Note(f"{inputs.name}: {remark}", warning=True))
    shapes = linear_shapes(decoder)
    weights = (
        sum(inputs * outputs for inputs, outputs in shapes.values()) + model.get_output_embeddings().weight.numel()
    )
    token_seconds = _OVERHEAD * weights / _products_a_second(max(shapes.values()), device, dtype)
    sizes = sizes_within(plan.job.max_bytes, MAX_KEY_WIDTH, shapes, plan.job.form)
    loaded = loaded_bytes(files, models)
    packed = min(loaded // 3, PACKED_BYTES) if device.type == "cpu" else 0
    fixed_bytes = _LIBRARY_BYTES + loaded + packed
    estimates = []
    for inputs in plan.stale:
        work = (_imitating if inputs.is_imitated else _distilling)(inputs, chat, sizes, device.type == "cuda")
        memory = fixed_bytes + work.cached_tokens * token_bytes(config.get_text_config(), dtype) / 2
        seconds = _LOADING_SECONDS / len(plan.stale) + work.passes * token_seconds
        estimates.append(Estimate(inputs.name, work.prompts, [*map(str, sizes)], round(seconds), round(memory)))
    return estimates


def _distilling(inputs: SkillInputs, chat: ChatFormat, sizes: list[Size], on_gpu: bool) -> _Work:
    recipe, body = inputs.job.text_recipe(on_gpu=on_gpu), len(chat.encode_text(inputs.source.body))
    prompts = min(len(inputs.prompts) or recipe.max_prompts, recipe.max_prompts)
    reply = _FILLED_SHARE * recipe.reply_tokens
    prompt_tokens = fmean(
        [len(chat.encode("", q.messages)) for q in inputs.prompts[:prompts]] or [_TYPICAL_TURN_TOKENS]
    )
    written = 0 if inputs.prompts else prompts * _TYPICAL_TURN_TOKENS * _DECODING_COST
    preparation = written + body + prompts * (2 * prompt_tokens + (1 + _DECODING_COST) * reply)
    rows = recipe.steps * recipe.batch_size
    training = sum(rows * (2 * (prompt_tokens + reply) if size.rank else reply) for size in sizes)
    return _Work(prompts, preparation + training, prompts * (prompt_tokens + reply) + 2 * recipe.decoded_rows * body)


def _imitating(inputs: SkillInputs, chat: ChatFormat, sizes: list[Size], on_gpu: bool) -> _Work:
    recipe = inputs.job.agent_recipe(on_gpu=on_gpu)
    if inputs.examples:
        split = split_dialogues(inputs.examples, recipe)
        sample, turns = split.training[:200], sum(len(dialogue.learned) for dialogue in split.training)
        replies = [len(chat.encode_reply(dialogue.turns[place])) for dialogue in sample for place in dialogue.learned]
        reply, whole = fmean(replies), sum(len(chat.encode("", d.turns)) for d in sample) / len(replies)
        held_out, written = sum(len(dialogue.learned) for dialogue in split.held_out), 0.0
    else:
        turns, reply = len(inputs.prompts) or recipe.written_prompts, _FILLED_SHARE * recipe.reply_tokens
        whole, held_out = reply + _TYPICAL_TURN_TOKENS, turns // 7
        written = 0 if inputs.job.teacher else 2 * turns * whole * _DECODING_COST
    passes = written + turns * whole * _FILLED_SHARE
    for index, size in enumerate(sizes):
        steps = recipe.for_turns(turns).steps_for(is_lora=bool(size.rank), is_continued=index > 0 and not size.rank)
        passes += steps * recipe.batch_size * (2 * whole if size.rank else reply)
        passes += held_out * whole * (1 + _DECODING_COST)
    return _Work(turns + held_out, passes, turns * whole)


@torch.no_grad()
def _products_a_second(shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> float:
    """Measure multiplications a second in a linear layer of this shape, with the kernels that a build uses."""
    layer, rows, repeats = torch.nn.Linear(*shape, bias=False, device="meta").to_empty(device=device), 256, 0
    layer.to(dtype).weight.fill_(1)
    use_quick_kernels(layer)
    inputs = torch.ones(rows, shape[0], device=device, dtype=dtype)
    layer(inputs).sum().item()
    started = time.perf_counter()
    while (seconds := time.perf_counter() - started) < 0.3:
        layer(inputs).sum().item()
        repeats += 1
    return repeats * rows * shape[0] * shape[1] / seconds
