"""Training on demonstrations: what is computed once must equal what answering computes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from agentmem_compilers.models.decoding.local import decode
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.training.loop import TrainingPlan
from agentmem_compilers.models.training.soap import Soap
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.job import CompileSkill
from agentmem_compilers.skill.model.lora import new_lora
from agentmem_compilers.skill.model.reader import Reader, random_reader, reader_layers
from agentmem_compilers.skill.text.statements import exact_values, statements_to_keep, text_of_statements
from agentmem_compilers.skill.training.agent_examples import split_dialogues
from agentmem_compilers.skill.training.distillation import Distillation, prepare_examples
from agentmem_compilers.skill.training.fit import fit
from agentmem_compilers.skill.training.imitation import Imitation, TargetMaker, threads_of
from agentmem_compilers.skill.training.sizes import Size, SkillWeights, sizes_within, smallest_as_good
from agentmem_compilers.skill.training.students import student_of, turns_of
from agentmem_compilers.skill.training.teacher import run_teacher
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.tools.dialogues import Dialogue
from tests import tiny


def reader_of(decoder):
    return Reader(random_reader(decoder.width, reader_layers(len(decoder.layers))), decoder)


def strong_weights(kind, decoder):
    if kind == "memory":
        return SkillWeights(8 * SkillWeights.initial(decoder, Size(24), 0).memory)
    tensors = {
        name: np.random.RandomState(0).standard_normal(matrix.shape) / 8
        for name, matrix in new_lora(decoder, 2, 0).items()
    }
    return replace(SkillWeights.empty(0), lora=tensors)


def conversations(decoder):
    maker, threads = TargetMaker(decoder), []
    for texts in (["Why?", "So it is.", "And then what came?", "The end"], ["Tell me more about it", "No"]):
        turns = [Message(role, text) for role, text in zip(["user", "assistant"] * 2, texts, strict=False)]
        requests = {place: Request(tuple(turns[:place])) for place in range(1, len(turns), 2)}
        threads += threads_of(
            [maker.target(request, turns[place], request.system) for place, request in requests.items()]
        )
    return threads


@torch.no_grad()
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("kind", ["memory", "lora"])
def test_training_sees_the_logits_that_answering_does(architecture, kind):
    decoder = tiny.decoder(architecture)
    student, threads = student_of(decoder, reader_of(decoder), strong_weights(kind, decoder)), conversations(decoder)
    assert [len(thread) for thread in threads] == [2, 1]
    student.prepare(threads, "", silent)
    for target, states in zip(turns_of(threads), student.states(student.rows(threads)), strict=True):
        request = student.request_with_skill(target)
        bare = next(decode(decoder, [target.prompt], Decoding(1))).logits[0]
        with request.weights.applied() if request.weights else torch.no_grad():
            answering = next(decode(decoder, [decoder.prompt(request)], Decoding(1))).logits[0]
        assert torch.allclose(decoder.logits(states[0]), answering, atol=1e-3)
        assert not torch.allclose(bare, answering, atol=1e-2)


@pytest.mark.parametrize(("size", "rate"), [(Size(slots=24), 0.2), (Size(rank=4), 0.01)], ids=["slots", "lora"])
def test_one_run_mixes_text_and_logs_and_both_losses_fall(size, rate):
    decoder = tiny.decoder()
    reader, requests = reader_of(decoder), [tiny.request(f"Tell me of animal {n}") for n in range(4)]
    outputs = run_teacher(decoder, "Speak of zebras.", requests, Decoding(6), "", silent)
    text = Distillation(prepare_examples(decoder, reader.first_layer, outputs, 4, "", silent), batch_size=4, seed=0)
    logs = Imitation(conversations(decoder), batch_size=4, seed=0, scale=0.1)

    def losses_after(name, *objectives):
        student = student_of(decoder, reader, SkillWeights.initial(decoder, size, 0))
        if objectives:
            fit([(student, objective) for objective in objectives], TrainingPlan(name, name, 20), rate, silent)
        return float(text.loss(student, text.examples)), logs.mean_loss(student, "", silent)

    text_before, logs_before = losses_after("neither")
    text_mixed, logs_mixed = losses_after("both", text, logs)
    assert text_mixed < 0.9 * text_before and logs_mixed < 0.9 * logs_before
    # Each loss fell because of its own objective, and not as a side effect of the other.
    assert text_mixed < losses_after("logs", logs)[0] and logs_mixed < losses_after("text", text)[1]


def test_whole_conversations_are_held_out():
    dialogues = [Dialogue((Message("user", str(n)), Message("assistant", "a")) * 3) for n in range(40)]
    recipe = CompileSkill("x", out="lib").agent_recipe(on_gpu=False)
    split = split_dialogues(dialogues, recipe)
    assert (len(split.training), len(split.held_out), split.unused_turns) == (34, 6, 0)
    assert not set(split.training) & set(split.held_out)
    assert split_dialogues(dialogues, replace(recipe, max_prompts=60)).unused_turns == 60


def test_soap_beats_adam_on_a_badly_conditioned_matrix():
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(16, 16, generator=generator)).Q
    inputs, wanted = rotation * torch.logspace(0, -2, 16) @ rotation.T, torch.randn(4, 16, generator=generator)

    def final_loss(make):
        optimizer = make([matrix := torch.zeros(4, 16, requires_grad=True)])
        for step in range(200):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 200)
            optimizer.zero_grad()
            ((matrix - wanted) @ inputs @ torch.randn(16, 8, generator=generator)).square().sum().backward()
            optimizer.step()
        return float(((matrix.detach() - wanted) @ inputs).square().sum())

    assert final_loss(Soap) < final_loss(lambda parameters: torch.optim.Adam(parameters, betas=(0.9, 0.95))) / 2


def test_sizes_and_the_choice_among_them():
    shapes = {f"{layer}.mlp": (960, 2560) for layer in range(32)}
    assert sizes_within(9600, 1024, shapes) == [Size(24)]
    assert sizes_within(5000, 384, shapes) == [Size(11)]
    assert sizes_within(500_000, 384, shapes) == [Size(24), Size(96), Size(rank=2)]
    assert smallest_as_good([{"score": s, "fidelity": 0.9} for s in (0.5, 0.79, 0.8)]) == 1
    assert smallest_as_good([{"fidelity": f} for f in (0.78, 0.8)]) == 0


def test_a_kept_statement_brings_its_heading_and_its_lead_in():
    body = "Be brief.\n\n## Prices\n\nWe charge:\n\n- Post: $8\n- Wrap: free\n\n## Tone\n\nBe kind about prices."
    assert (
        text_of_statements(body, statements_to_keep(body, (), exact_values(body)))
        == "## Prices\n\nWe charge:\n\n- Post: $8"
    )
    assert (
        text_of_statements(body, statements_to_keep(body, ["TONE", "be brief"], ()))
        == "Be brief.\n\n## Tone\n\nBe kind about prices."
    )
    assert "kind" not in text_of_statements(body, statements_to_keep(body, ["prices"], ()))


def test_rules_on_lines_of_their_own_are_kept_apart():
    body = "Be brief.\nReturns are accepted\nwithin 45 days.\nBe kind."
    kept = statements_to_keep(body, (), exact_values(body))
    assert text_of_statements(body, kept) == "Returns are accepted\nwithin 45 days."
