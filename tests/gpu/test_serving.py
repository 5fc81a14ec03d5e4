"""The running batch and the fallback to `generate` on CUDA, on random weights."""

import pytest
import torch

from agentmem_compilers.models.decoding.local import LocalGenerator
from agentmem_compilers.models.decoding.scheduler import Scheduler
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.abilities import checked_decoder
from agentmem_compilers.models.llm.graph import CapturedStep
from tests import tiny
from tests.callers import submit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
REQUESTS = [tiny.request("Why do cats purr? " * count) for count in (1, 9, 2, 5)]


@pytest.mark.parametrize("is_captured", [False, True])
def test_requests_that_join_midway_get_the_cpus_replies(is_captured):
    decoder, callers = tiny.decoder("qwen3", "cuda"), []
    decoder.captured = CapturedStep(decoder) if is_captured else None
    scheduler = Scheduler(decoder)
    for request in REQUESTS:
        callers.append(submit(scheduler, decoder, request, Decoding(6)))
        scheduler.step()
    scheduler.drain()
    assert [caller.outcome for caller in callers] == LocalGenerator(tiny.decoder("qwen3")).write(REQUESTS, Decoding(6))


@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma4"])
def test_newer_architectures_get_the_cpus_replies(architecture):
    plain = [tiny.decoder(architecture, place) for place in ("cuda", "cpu")]
    decoders = [checked_decoder(decoder.model, decoder.chat.tokenizer, decoder.identity) for decoder in plain]
    on_gpu, on_cpu = (LocalGenerator(decoder).write(REQUESTS, Decoding(4)) for decoder in decoders)
    assert on_gpu == on_cpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "granite", "phi3", "qwen3_moe", "gemma4", "qwen3_5"])
def test_steps_are_captured_where_the_model_allows_and_the_card_stays_usable(architecture, dtype):
    plain = tiny.decoder(architecture, "cuda", dtype, spread=0.05)
    decoder = checked_decoder(plain.model, plain.chat.tokenizer, plain.identity, capture=True)
    if architecture in ("llama", "qwen3", "gemma3", "granite"):
        assert decoder.captured
    assert all(reply.new_tokens for reply in LocalGenerator(decoder).write(REQUESTS, Decoding(4)))
    assert torch.rand(1, device="cuda").isfinite()  # a failed capture leaves the generator broken
