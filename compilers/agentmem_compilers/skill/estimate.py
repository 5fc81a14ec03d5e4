"""Estimating a build's time and memory from token counts and a short timing of this machine. No weights are loaded."""

import time
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from agentmem_compilers.models.decoding.scheduler import SMALL_BATCH_TOKENS
from agentmem_compilers.models.device import (
    activation_budget,
    choose_device,
    choose_dtype,
    layer_activation_bytes,
    token_bytes,
)
from agentmem_compilers.models.kernels.cpu import use_quick_kernels
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.loading import load_chat, loaded_bytes
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress
from agentmem_compilers.skill.inputs import SkillInputs, usable_part
from agentmem_compilers.skill.model.lora import linear_shapes
from agentmem_compilers.skill.options import Estimate, SkillRecipe
from agentmem_compilers.skill.plan import SkillPlan
from agentmem_compilers.skill.text.outline import outline_of
from agentmem_compilers.skill.text.statements import testable_statements
from agentmem_compilers.skill.training.agent_examples import (
    TELLING_TURNS,
    ThreadMaker,
    gaps_in,
    makers_to_try,
    turns_of,
)
from agentmem_compilers.skill.training.agent_material import cases_from, predecessor_of, split_for
from agentmem_compilers.skill.training.agent_training import TRIAL_TURNS, schedule_of
from agentmem_compilers.skill.training.sizes import Size, sizes_for
from agentmem_compilers.skill.training.targets import Demonstration, Thread
from agentmem_stores.sources.messages import Message
from agentmem_stores.staleness import require_replaceable

_LOADING_SECONDS = 15
_LIBRARY_BYTES = 10**9
_USUAL_KEY_WIDTH = 384
_TURN_TOKENS = 24  # of a written message, or of a reply to one
_FILLED_SHARE = 0.7  # of the tokens that a reply has room for
_HEAD_SHARE = 0.4  # of an agent's tokens, which are choices and so run through the output head
_OVERHEAD = 1.3  # attention, norms and hooks add to the cost of the matrix products
_BF16_CPU_OVERHEAD = 2.6  # bf16 speeds up a CPU's products, and none of that other work
_DECODING_COST = 2.5  # a decoded token costs more, as its batches are smaller and its rows read long caches
_RECOGNISER_WEIGHTS = 85e6
_RECOGNISER_BYTES = 8e8  # in fp32, with its embeddings and a packed copy
_TIMED_SECONDS = 1.0


@dataclass
class _Work:
    """Tokens that run through the model's layers, where a backward pass counts them again, and that are `decoded`.

    `searched` tokens go through the recogniser. `held_bytes` is the most that any stage holds beside the weights.
    """

    prompts: int
    passes: float = 0
    decoded: float = 0
    searched: float = 0
    held_bytes: float = 0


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
        model: Any = AutoModelForCausalLM.from_config(config, trust_remote_code=models.trust_remote_code, dtype=dtype)
    decoder = Decoder(model, chat.tokenizer, files.identity)
    shapes, head = linear_shapes(decoder), model.get_output_embeddings().weight.numel()
    layers = sum(inputs * outputs for inputs, outputs in shapes.values())
    overhead = _BF16_CPU_OVERHEAD if (device.type, dtype) == ("cpu", torch.bfloat16) else _OVERHEAD
    product_seconds = overhead / _products_a_second(max(shapes.values()), device, dtype)
    fixed_bytes = _LIBRARY_BYTES + loaded_bytes(files, models, training=True)
    estimates = []
    for inputs in map(usable_part, plan.stale):
        sizes = sizes_for(plan.job, _USUAL_KEY_WIDTH, shapes, is_agent=inputs.is_imitated)
        if inputs.is_imitated:
            work = _imitating(plan, inputs, decoder, sizes[0], device, progress)
        else:
            work = _distilling(inputs, decoder, sizes, device)
        products = work.passes * (layers + _HEAD_SHARE * head) + work.decoded * _DECODING_COST * (layers + head)
        seconds = (
            _LOADING_SECONDS / len(plan.stale) + (products + work.searched * _RECOGNISER_WEIGHTS) * product_seconds
        )
        memory = round(fixed_bytes + work.held_bytes + (_RECOGNISER_BYTES if work.searched else 0))
        estimates.append(
            Estimate(inputs.name, work.prompts, [*map(str, sizes)], round(seconds), memory, _statements(inputs))
        )
    return estimates


def _statements(inputs: SkillInputs) -> list[str]:
    if inputs.is_hybrid and not inputs.is_imitated:
        return [part.body for part in outline_of(inputs.source).core]
    return [statement.text for statement in testable_statements(inputs.source.body)]


def _distilling(inputs: SkillInputs, decoder: Decoder, sizes: list[Size], device: torch.device) -> _Work:
    chat, recipe = decoder.chat, inputs.job.text_recipe(on_gpu=device.type == "cuda")
    body, reply = len(chat.encode_text(inputs.source.body)), _FILLED_SHARE * recipe.reply_tokens
    prompts = min(len(inputs.prompts) or recipe.max_prompts, recipe.max_prompts)
    prompt = fmean([len(chat.encode("", q.messages)) for q in inputs.prompts[:prompts]] or [_TURN_TOKENS])
    work = _Work(prompts, body + prompts * (2 * prompt + reply), prompts * reply)
    work.decoded += 0 if inputs.prompts else prompts * _TURN_TOKENS / 2
    _add_statement_tests(work, inputs, recipe, recipe.requests_a_statement, body)
    rows = recipe.steps * recipe.batch_size
    work.passes += sum(rows * (2 * (prompt + reply) if size.values else reply) for size in sizes)
    cached = prompts * (prompt + reply) + 2 * recipe.decoded_rows * body
    work.held_bytes = cached * token_bytes(decoder.config, decoder.dtype) / 2
    return work


def _add_statement_tests(work: _Work, inputs: SkillInputs, recipe: SkillRecipe, checked: int, body: int) -> None:
    """Each statement gets requests written and answered, and the `checked` ones are scored five times."""
    count = 0 if inputs.job.form == "compiled" else min(len(_statements(inputs)), recipe.tested_statements)
    work.decoded += count * recipe.requests_a_statement * 2 * _TURN_TOKENS
    work.passes += count * (body + (2 * recipe.requests_a_statement + 5 * 2 * checked) * _TURN_TOKENS)


def _imitating(
    plan: SkillPlan, inputs: SkillInputs, decoder: Decoder, size: Size, device: torch.device, progress: Progress
) -> _Work:
    """Also gives the warnings that a build would give about the examples."""
    recipe, chat = inputs.job.agent_recipe(on_gpu=device.type == "cuda"), decoder.chat
    makers, predecessor = makers_to_try(decoder, inputs), predecessor_of(plan.library, inputs)
    work, taught, checked = _Work(0), 4 * recipe.cases_a_kind, 4 * recipe.cases_a_kind
    thread_maker = ThreadMaker(makers[-1], recipe.seed, None if size.values else recipe.batch_size)
    if inputs.examples and not inputs.prompts:
        split = split_for(inputs.examples, inputs, recipe, predecessor)
        training, held_out = thread_maker.of_split(split)
        gaps = [*gaps_in(inputs, recipe, split.unused_turns + inputs.left_over, training, held_out)]
        taught, checked = map(len, cases_from(split, inputs, recipe))
        calibration = thread_maker.threads(split.calibration)
        work.searched = sum(thread.tokens for thread in (*training, *held_out, *calibration))
        work.passes += sum(thread.tokens for thread in calibration)
        work.decoded += sum(len(chat.encode_reply(turn.reply)) for turn in turns_of(calibration))
    else:
        written = _typical_threads(len(inputs.prompts) or recipe.written_prompts)
        threads, gaps = [*written, *thread_maker.threads(inputs.examples)], []
        training, held_out = threads[len(threads) // 4 :], threads[: len(threads) // 4]
        work.decoded += 0 if inputs.job.teacher else 3 * len(written) * _TURN_TOKENS
    for remark in (*thread_maker.remarks(), *gaps):
        progress(Note(f"{inputs.name}: {remark}", warning=True))
    work.prompts = len(turns_of([*training, *held_out]))

    made = _typical_threads(taught)
    schedule, text = schedule_of(training, made, makers[-1], recipe), len(chat.prefix(inputs.source.body, inputs.tools))
    trials = len(makers) + bool(size.values) if schedule.trial_steps else 0
    held = sum(thread.tokens for thread in held_out)
    step_bytes = schedule.tokens_a_step * len(decoder.layers) * layer_activation_bytes(decoder.config, decoder.dtype)
    kept_share = min(1.0, activation_budget(device) / step_bytes)
    if len(turns_of(held_out)) >= TELLING_TURNS or inputs.job.form == "compiled":
        steps = schedule.steps + max(0, trials - 1) * schedule.trial_steps
        work.passes += steps * schedule.tokens_a_step * (3 - kept_share if size.values else 1.5)
        work.passes += (2 + trials * min(1, TRIAL_TURNS / max(1, len(turns_of(held_out))))) * held
    replies = sum(len(chat.encode_reply(turn.reply)) or _TURN_TOKENS for turn in turns_of(held_out))
    rivals = 3 if predecessor else 2
    work.passes += rivals * (text + held + checked * 3 * _TURN_TOKENS) + taught * 3 * _TURN_TOKENS
    work.decoded += rivals * (replies + checked * _TURN_TOKENS) + taught * _TURN_TOKENS
    _add_statement_tests(work, inputs, recipe, recipe.requests_a_statement // 2, len(chat.prefix(makers[-1].text)))
    decoding = min(SMALL_BATCH_TOKENS, recipe.decoded_rows * text) * token_bytes(decoder.config, decoder.dtype)
    work.held_bytes = max(kept_share * step_bytes, decoding)
    return work


def _typical_threads(count: int) -> list[Thread]:
    """Stand for exchanges that a model has yet to write."""
    turn = Demonstration((), "", Message("assistant", ""))
    return [Thread([turn], 4 * _TURN_TOKENS) for _ in range(count)]


@torch.no_grad()
def _products_a_second(shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> float:
    """Measure multiplications a second in a linear layer of this shape, with the kernels that a build uses.

    The median is taken, since another job may hold the processor for a moment.
    """
    layer, rows = torch.nn.Linear(*shape, bias=False, device="meta").to_empty(device=device), 256
    layer.to(dtype).weight.fill_(1)
    use_quick_kernels(layer)
    inputs = torch.ones(rows, shape[0], device=device, dtype=dtype)
    layer(inputs).sum().item()
    times = [time.perf_counter()]
    while times[-1] - times[0] < _TIMED_SECONDS:
        layer(inputs).sum().item()
        times.append(time.perf_counter())
    return rows * shape[0] * shape[1] / median(end - start for start, end in pairwise(times))
