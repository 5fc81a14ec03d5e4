"""Architectures that our shortcuts do not fit, against their own forward pass and `generate`."""

import pytest
import torch

from agentmem_compilers.facts.adapter import Adapter
from agentmem_compilers.models.decoding.local import LocalGenerator, decode
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.abilities import checked_decoder
from agentmem_compilers.models.llm.decoder import Abilities
from agentmem_compilers.models.llm.kv import BatchCache
from agentmem_compilers.skill.model.reader import Reader, SkillHooks, random_reader, reader_layers
from agentmem_compilers.skill.training.distillation import (
    prepare_examples,
    score,
)
from agentmem_compilers.skill.training.students import SlotStudent
from agentmem_compilers.skill.training.teacher import run_teacher
from agentmem_stores.identity import ModelIdentity
from tests import tiny

UNUSUAL = ("qwen3_5", "gemma4", "mamba", "hyperclovax", "qwen3_moe")
TEXTS = ("Hi", "Why do cats purr, and why do they sleep all day?")
CLOSE = {"atol": 5e-4, "rtol": 1e-3}


def checked(architecture, model=None):
    return checked_decoder(model or tiny.model(architecture), tiny.tokenizer(), ModelIdentity("tiny", architecture))


def logits_by_row(decoder, requests, count=5):
    rows = [[] for _ in requests]
    for step in decode(decoder, [decoder.prompt(request) for request in requests], Decoding(count)):
        for row, logits in zip(step.rows, step.logits, strict=True):
            rows[row].append(logits)
    return [torch.stack(row) for row in rows]


def generated(decoder, request, count=5):
    tokens = torch.tensor([decoder.prompt(request).tokens])
    options = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    output = decoder.model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return torch.cat(output.logits)


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "granite"])
def test_usual_models_keep_every_shortcut(architecture):
    assert checked(architecture).abilities == Abilities()


@pytest.mark.parametrize("architecture", UNUSUAL)
def test_a_batch_gives_the_logits_of_generate(architecture):
    decoder, requests = checked(architecture), [*map(tiny.request, TEXTS)]
    assert decoder.abilities.cache == (architecture not in ("qwen3_5", "mamba"))
    for ours, request in zip(logits_by_row(decoder, requests), requests, strict=True):
        torch.testing.assert_close(ours, generated(decoder, request), **CLOSE)


@pytest.mark.parametrize("architecture", UNUSUAL)
def test_a_skill_scores_in_training_as_it_does_in_answering(architecture):
    decoder, memory = checked(architecture), torch.randn(24, 256, generator=torch.Generator().manual_seed(0))
    reader = Reader(random_reader(decoder.width, reader_layers(len(decoder.layers))), decoder)
    outputs = run_teacher(decoder, "Be brief.", [*map(tiny.request, TEXTS)], Decoding(1), "", lambda _: None)
    examples = prepare_examples(decoder, reader.first_layer, outputs, 2, "", lambda _: None)
    student = SlotStudent(decoder, reader, memory.numpy())
    student.module.requires_grad_()
    scores = score(student, examples)
    hook = SkillHooks(decoder, reader).hook(memory.numpy(), outputs[0].role)
    answering = torch.cat(logits_by_row(decoder, [tiny.request(text, hooks=(hook,)) for text in TEXTS], 1))
    top_tokens = torch.cat([output.top_tokens for output in outputs])
    torch.testing.assert_close(scores.student, answering.log_softmax(-1).gather(1, top_tokens), **CLOSE)
    assert not torch.allclose(scores.student, scores.base, atol=1e-2)
    assert torch.autograd.grad(scores.student.sum(), student.memory)[0].abs().sum() > 0


@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma4"])
def test_soft_tokens_are_read_in_answering_as_in_training(architecture):
    decoder = checked(architecture)
    request = tiny.request("Hi", soft_tokens=(torch.randn(3, decoder.width),))
    whole = decoder.run(*decoder.embed([decoder.prompt(request)]), BatchCache([[]], decoder.device))
    torch.testing.assert_close(logits_by_row(decoder, [request])[0][0], decoder.logits(whole[0, -1]), **CLOSE)


def test_a_model_that_mishandles_our_cache_is_found_out_once(monkeypatch):
    model = tiny.model()
    forward, passes = model.model.forward, []

    def without_positions(*args, position_ids=None, attention_mask=None, **kwargs):
        passes.append(1)
        return forward(*args, **kwargs)

    monkeypatch.setattr(model.model, "forward", without_positions)
    decoder, requests = checked("odd", model), [*map(tiny.request, TEXTS)]
    assert not decoder.abilities.cache and not decoder.abilities.padding
    for ours, request in zip(logits_by_row(decoder, requests), requests, strict=True):
        torch.testing.assert_close(ours, generated(decoder, request), **CLOSE)
    passes.clear()
    assert checked("odd", model).abilities == decoder.abilities and not passes


def test_long_rope_is_right_past_its_switch_and_for_a_short_row_beside_it():
    decoder = checked("phi3")
    requests = [tiny.request("Hi"), tiny.request(TEXTS[1] * 4)]
    assert [decoder.can_cache(decoder.prompt(request), 5) for request in requests] == [True, False]
    for ours, request in zip(logits_by_row(decoder, requests), requests, strict=True):
        torch.testing.assert_close(ours, generated(decoder, request), **CLOSE)
    expected = [decoder.text(generated(decoder, request).argmax(-1).tolist()) for request in requests]
    assert [reply.text for reply in LocalGenerator(decoder).write(requests, Decoding(5))] == expected


def test_the_fallback_streams_and_obeys_a_schema():
    pieces, decoding = [], Decoding(20, schema='{"enum": ["north", "south"]}')
    (reply,) = LocalGenerator(checked("qwen3_5")).write([tiny.request("Where?")], decoding, pieces.append)
    assert reply.text in ('"north"', '"south"') and "".join(pieces) == reply.text and len(pieces) > 1


def test_a_fact_adapter_lands_on_the_experts_of_a_mixture():
    decoder = checked("qwen3_moe")
    adapter, tokens = Adapter.new(decoder, "tiny", 2, 0), torch.tensor([[5, 6, 7]])
    names = [name for name, _ in decoder.model.named_parameters() if "lora_" in name]
    assert names and all(".experts." in name for name in names)
    bare = decoder.model(tokens).logits
    for parameter in adapter.parameters:
        parameter.data.normal_()
    with adapter.applied():
        changed = decoder.model(tokens).logits
    assert torch.equal(decoder.model(tokens).logits, bare) and not torch.allclose(changed, bare)
    files = adapter.files()
    adapter.remove()
    with Adapter.load(decoder, files).applied():
        torch.testing.assert_close(decoder.model(tokens).logits, changed)
