"""Continuous batching, against each request decoded alone."""

import random
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from agentmem_compilers.models.decoding import scheduler as scheduling
from agentmem_compilers.models.decoding.local import LocalGenerator
from agentmem_compilers.models.decoding.scheduler import Limits, PrefixCache, Scheduler
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.decoder import Prompt
from agentmem_compilers.skill.model.reader import Reader, SkillHooks, random_reader, reader_layers
from tests import tiny
from tests.callers import submit

SENTENCE = "Why do cats purr, and why do they sleep all day? "


def mixed_requests(decoder, count):
    rng, numpy_rng = random.Random(0), np.random.RandomState(0)
    hooks = SkillHooks(decoder, Reader(random_reader(decoder.width, reader_layers(len(decoder.layers))), decoder))
    skills = [(), *((hooks.hook(numpy_rng.standard_normal((24, 256)).astype("f4"), "s"),) for _ in range(2))]
    lora = tiny.random_lora(decoder, numpy_rng)
    for number in range(count):
        soft = (
            torch.tensor(numpy_rng.standard_normal((30, decoder.width)), dtype=torch.float32).to(decoder.device),
        ) * (number % 5 == 0)
        fields = {"hooks": rng.choice(skills), "weights": lora if number % 4 == 3 else None, "soft_tokens": soft}
        request = tiny.request(SENTENCE * rng.choice([0, 1, 1, 6]) + str(number % 7), **fields)
        yield request, Decoding(rng.choice([1, 3, 9, 40]), temperature=rng.choice([0, 0, 1]), seed=number)


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "gemma4"])
def test_requests_that_come_and_go_get_the_replies_that_they_get_alone(architecture, monkeypatch):
    monkeypatch.setattr(scheduling, "_SMALL_CHUNK_TOKENS", 48)
    decoder = tiny.decoder(architecture)
    cases, rng, callers = list(mixed_requests(decoder, 24)), random.Random(1), []
    expected = [LocalGenerator(decoder).write([request], decoding)[0] for request, decoding in cases]
    scheduler = Scheduler(decoder)
    for request, decoding in cases:
        callers.append(submit(scheduler, decoder, request, decoding))
        for _ in range(rng.choice([0, 0, 1, 6])):
            scheduler.step()
    scheduler.drain()
    assert [caller.outcome for caller in callers] == expected and scheduler.reused_tokens > 0


def test_a_short_request_overtakes_a_long_prompt_and_a_running_reply_goes_on(monkeypatch):
    monkeypatch.setattr(scheduling, "_SMALL_CHUNK_TOKENS", 64)
    scheduler = Scheduler(decoder := tiny.decoder())
    running = submit(scheduler, decoder, tiny.request("Hi"), Decoding(100))
    scheduler.step()
    long, short = (submit(scheduler, decoder, tiny.request(text), Decoding(2)) for text in (SENTENCE * 30, "Go"))
    for _ in range(4):
        scheduler.step()
    assert (running.tokens, short.tokens, long.tokens) == (6, 2, 0)
    scheduler.drain()
    assert long.outcome.new_tokens == 2


def test_a_prefix_is_read_once_and_never_shared_between_scopes():
    scheduler, request = Scheduler(decoder := tiny.decoder()), tiny.request("Hi", system=SENTENCE * 4)
    reused = []
    for scopes in (["a", "a"], ["b"], ["b"]):
        before = scheduler.reused_tokens
        for scope in scopes:
            submit(scheduler, decoder, request, Decoding(1), scope)
        scheduler.drain()
        reused.append(scheduler.reused_tokens - before)
    assert reused == [len(decoder.prompt(request).tokens) - 1, 0, reused[0]]


def test_scopes_share_an_agents_own_prompt_and_nothing_after_it():
    scheduler, prompt = Scheduler(decoder := tiny.decoder()), SENTENCE * 4
    request, replies = tiny.request(SENTENCE, system=f"{prompt}\n\nThe user is Ana.", public=prompt), []
    for scope in "ab":
        replies.append(submit(scheduler, decoder, request, Decoding(4), scope))
        scheduler.drain()
    assert scheduler.reused_tokens == decoder.prompt(request).public >= len(decoder.chat.encode_text(prompt))
    assert "The user" not in decoder.chat.decode(decoder.prompt(request).tokens[: scheduler.reused_tokens])
    assert replies[0].outcome == replies[1].outcome


def test_a_prefix_that_waiting_prompts_share_runs_once_and_the_others_ends_run_together():
    scheduler, shapes = Scheduler(decoder := tiny.decoder()), []
    decoder.layers[0].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2]))
    for text in "abc":
        submit(scheduler, decoder, tiny.request(text, system=SENTENCE * 4), Decoding(1))
    scheduler.drain()
    assert [rows for rows, _ in shapes] == [1, 2] and scheduler.reused_tokens == 2 * (shapes[0][1] - shapes[1][1])


def test_a_prompt_that_our_cache_cannot_hold_gets_its_reply_beside_running_ones():
    decoder, requests = tiny.decoder("phi3"), [tiny.request("Hi"), tiny.request(SENTENCE * 4)]
    assert [decoder.can_cache(decoder.prompt(request), 5) for request in requests] == [True, False]
    scheduler = Scheduler(decoder)
    callers = [submit(scheduler, decoder, request, Decoding(5)) for request in requests]
    scheduler.drain()
    assert [caller.outcome for caller in callers] == LocalGenerator(decoder).write(requests, Decoding(5))


def test_a_failing_prompt_ends_alone():
    scheduler = Scheduler(decoder := tiny.decoder())
    good = submit(scheduler, decoder, request := tiny.request("Hi"), Decoding(6))
    scheduler.step()
    bad = submit(scheduler, decoder, replace(request, soft_tokens=(torch.zeros(2, 5),)), Decoding(6))
    scheduler.drain()
    assert isinstance(bad.outcome, RuntimeError) and [good.outcome] == LocalGenerator(decoder).write(
        [request], Decoding(6)
    )


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), max_size=12), st.integers(1, 20))
def test_the_prefix_cache_gives_only_true_prefixes_and_keeps_its_limit(prompts, limit):
    cache = PrefixCache(limit)
    for tokens in map(np.array, prompts):
        length, past = cache.longest("", tokens)
        assert (past[0][0][0, :length, 0].tolist() if past else []) == tokens[:length].tolist()
        cache.add("", tokens, [(torch.tensor(tokens)[None, :, None],) * 2])
        assert cache.tokens <= limit and (len(tokens) > limit or cache.longest("", tokens)[0] == len(tokens))


def test_rows_that_outgrow_the_memory_end_one_by_one_and_the_last_goes_on():
    decoder = tiny.decoder(depth=1)
    decoder.stop_tokens = set()
    scheduler = Scheduler(decoder, replace(Limits.of_server(decoder), batch_tokens=lambda: 150))
    callers = [submit(scheduler, decoder, tiny.request(text), Decoding(200)) for text in "abc"]
    scheduler.drain()
    shortest, middle, longest = sorted(caller.outcome.new_tokens for caller in callers)
    assert 40 < shortest < middle < longest == 200


def test_the_prefix_cache_counts_only_keys_and_values(monkeypatch):
    decoder = tiny.decoder()
    held = sum(part.nbytes for layer in decoder.past_of(Prompt([*range(20)]), 10) for part in layer)
    monkeypatch.setattr(scheduling, "available_bytes", lambda _: held / scheduling._PREFIX_SHARE_OF_FREE + 1)
    assert Limits.of_server(decoder).cached_tokens == 10


def test_waiting_rows_keep_nothing_that_the_prefix_cache_has_dropped():
    decoder = tiny.decoder(depth=1)
    limits = replace(Limits.of_server(decoder), batch_tokens=lambda: 0, cached_tokens=60)
    scheduler, decoding = Scheduler(decoder, limits), Decoding(1)
    submit(scheduler, decoder, tiny.request("Why do cats purr?"), decoding)
    scheduler.drain()
    waiting = scheduler.add(decoder.prompt(tiny.request("Why do cats purr? " * 9)), decoding)
    dropped = weakref.ref(waiting.prompt.past[0][0])
    submit(scheduler, decoder, tiny.request("Name a long river."), decoding)
    scheduler.step()
    assert dropped() is None and len(scheduler) == 1


@pytest.mark.parametrize("failures", [1, 2])
def test_a_prefill_that_runs_out_of_memory_gets_one_more_try_and_running_rows_go_on(failures):
    decoder, requests = tiny.decoder(), [tiny.request("Why do cats purr?"), tiny.request("Name a river in Peru.")]
    decoder.stop_tokens, left = set(), [torch.OutOfMemoryError("CUDA out of memory") for _ in range(failures)]
    expected, scheduler = LocalGenerator(decoder).write(requests, Decoding(6)), Scheduler(decoder)
    running = submit(scheduler, decoder, requests[0], Decoding(6))
    scheduler.step()

    def short_of_memory(_, inputs):
        if left and inputs[0].shape[1] > 1:
            raise left.pop()

    decoder.layers[1].register_forward_pre_hook(short_of_memory)
    late = submit(scheduler, decoder, requests[1], Decoding(6))
    scheduler.drain()
    assert running.outcome == expected[0] and not left
    assert late.outcome == expected[1] if failures == 1 else "out of memory" in str(late.outcome)
