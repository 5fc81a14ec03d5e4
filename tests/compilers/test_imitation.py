"""Training on demonstrations: what is computed once must equal what answering computes."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from agentmem_compilers.models.decoding.local import LocalGenerator, decode
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.abilities import checked_decoder
from agentmem_compilers.models.llm.decoder import Prompt
from agentmem_compilers.models.training import forcing
from agentmem_compilers.models.training.forcing import Forced, reply_states
from agentmem_compilers.models.training.loop import TrainingPlan
from agentmem_compilers.models.training.soap import Soap
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.job import CompileSkill
from agentmem_compilers.skill.model.lora import TiedLora, expanded
from agentmem_compilers.skill.model.reader import Reader, random_reader, reader_layers
from agentmem_compilers.skill.text.statements import exact_values, statements_to_keep, text_of_statements
from agentmem_compilers.skill.training import imitation
from agentmem_compilers.skill.training.agent_examples import ThreadMaker, split_dialogues
from agentmem_compilers.skill.training.agent_training import schedule_of
from agentmem_compilers.skill.training.distillation import Distillation, prepare_examples
from agentmem_compilers.skill.training.fit import fit
from agentmem_compilers.skill.training.imitation import Imitation
from agentmem_compilers.skill.training.sizes import Size, SkillWeights, sizes_for
from agentmem_compilers.skill.training.students import LoraStudent, SlotStudent, TiedStudent, learner_of, student_of
from agentmem_compilers.skill.training.targets import TargetMaker
from agentmem_compilers.skill.training.teacher import run_teacher
from agentmem_stores.errors import ArtifactError
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.tools.definitions import Toolset, tools_of
from agentmem_stores.sources.tools.dialogues import Dialogue
from tests import tiny


def reader_of(decoder):
    return Reader(random_reader(decoder.width, reader_layers(len(decoder.layers))), decoder)


def strong_student(kind, decoder):
    if kind == "memory":
        return SlotStudent(decoder, reader_of(decoder), 8 * SkillWeights.initial(decoder, Size(24), 0).memory)
    return student_of(decoder, reader_of(decoder), random_tied(decoder))


def random_tied(decoder, values=500):
    start = SkillWeights.initial(decoder, Size(values=values), 0)
    return replace(start, tied=start.tied.with_vector(np.random.RandomState(0).standard_normal(values) / 10))


def conversations(decoder):
    texts = (["Why?", "So it is.", "And then what came?", "The end"], ["Tell me more about it", "No"])
    dialogues = [Dialogue(tuple(map(Message, ["user", "assistant"] * 2, turns))) for turns in texts]
    return ThreadMaker(TargetMaker(decoder), seed=0).threads(dialogues)


def decoder_of(architecture, template):
    return checked_decoder(tiny.model(architecture), tiny.tokenizer(template), ModelIdentity(architecture, template))


@torch.no_grad()
@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "mamba"])
@pytest.mark.parametrize("template", [tiny.CHATML, tiny.REWRITING], ids=["plain", "rewriting"])
@pytest.mark.parametrize("kind", ["memory", "lora"])
def test_training_sees_the_logits_that_answering_does(architecture, template, kind):
    decoder = decoder_of(architecture, template)
    student, threads = strong_student(kind, decoder), [*map(TargetMaker(decoder).targets, conversations(decoder))]
    assert [len(thread) for thread in threads] == [2, 1]
    for target, states in zip([turn for thread in threads for turn in thread], student.states(threads), strict=True):
        request = student.with_skill(target.request, target.role)
        bare = next(decode(decoder, [target.prompt], Decoding(1))).logits[0]
        with request.weights.applied() if request.weights else torch.no_grad():
            answering = next(decode(decoder, [decoder.prompt(request)], Decoding(1))).logits[0]
        assert torch.allclose(decoder.logits(states[0]), answering, atol=1e-3)
        assert not torch.allclose(bare, answering, atol=1e-2)


@pytest.mark.parametrize("kind", ["memory", "lora"])
def test_a_conversation_runs_once_although_its_template_rewrites_earlier_turns(kind):
    decoder, ran = decoder_of("qwen3", tiny.REWRITING), []
    turns = [Message(role, f"Turn {n} of this talk") for n in range(12) for role in ("user", "assistant")]
    (thread,) = ThreadMaker(maker := TargetMaker(decoder), seed=0).threads([Dialogue(tuple(turns))])
    targets, student = maker.targets(thread), strong_student(kind, decoder)
    decoder.layers[0].register_forward_pre_hook(lambda _, inputs: ran.append(inputs[0].shape[:2].numel()))
    student.states([targets])
    assert sum(ran) < 2 * len(targets[-1].inputs) < sum(len(target.inputs) for target in targets) / 3


@given(
    st.lists(st.tuples(*[st.lists(st.integers(2, 4), min_size=1, max_size=7)] * 2), min_size=1, max_size=6),
    st.sampled_from([forcing._passes, lambda _, trees: [trees]]),  # a GPU may take all trees in one pass
)
@torch.no_grad()
def test_rows_in_trees_get_the_states_that_they_get_alone(pairs, passes):
    decoder, rows = tiny.decoder("gemma2"), [Forced([5] * 6 + prompt, reply) for prompt, reply in pairs]
    whole = [decoder.body(torch.tensor([row.prompt + row.reply[:-1]])).last_hidden_state[0] for row in rows]
    with patch.object(forcing, "_TREE_TOKENS", 20), patch.object(forcing, "_passes", passes):
        states = reply_states(decoder, rows)[0]
    alone = torch.cat([hidden[len(row.prompt) - 1 :] for hidden, row in zip(whole, rows, strict=True)])
    torch.testing.assert_close(states, alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3", "gemma4", "mamba"])
def test_soft_tokens_in_trees_get_the_states_and_gradients_that_they_get_alone(architecture):
    decoder = decoder_of(architecture, tiny.CHATML)
    first, second = (torch.randn(length, decoder.width, requires_grad=True) for length in (3, 2))
    prompts = [decoder.prompt(tiny.request("Hi", soft_tokens=(soft,))) for soft in (first, second)]
    rows = [Forced.after(prompts[number], reply) for number, reply in ((0, [5, 6]), (1, [5, 6]), (0, [7, 8, 9]))]
    whole = [Prompt(row.prompt + row.reply[:-1], 0, (), row.soft_tokens, row.soft_start) for row in rows]
    states = [decoder.run_uncached(decoder.embed([prompt])[0])[0] for prompt in whole]
    alone = torch.cat([hidden[-len(row.reply) :] for hidden, row in zip(states, rows, strict=True)])
    expected, found = (
        (hidden, torch.autograd.grad(hidden[:, 0].sum(), (first, second), retain_graph=True))
        for hidden in (alone, reply_states(decoder, rows)[0])
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_recomputing_keeps_fewer_activations_and_gives_the_same_gradient(monkeypatch):
    decoder = tiny.decoder()
    logs, weights = Imitation(conversations(decoder), TargetMaker(decoder), 4, 0), random_tied(decoder)

    def gradient_within(budget, choices_at_once):
        monkeypatch.setattr(forcing, "activation_budget", lambda _: budget)
        monkeypatch.setattr(imitation, "_CHOICES_AT_ONCE", choices_at_once)
        student, kept = TiedStudent(decoder, weights.tied), []
        student.module.requires_grad_(True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            loss = logs.loss(student, logs.threads)
        loss.backward()
        return student.module.vector.grad, sum(kept)

    (whole, all_kept), (recomputed, few_kept) = gradient_within(1e12, 256), gradient_within(0, 2)
    torch.testing.assert_close(recomputed, whole, atol=1e-4, rtol=1e-4)
    assert whole.abs().max() > 0.1 and few_kept < all_kept / 4


def test_a_memory_keeps_only_so_many_conversations_and_learns_the_same(monkeypatch):
    decoder = tiny.decoder()

    def trained(name, room):
        monkeypatch.setattr(imitation, "_FROZEN_BYTES", room)
        student, logs = strong_student("memory", decoder), Imitation(conversations(decoder), TargetMaker(decoder), 1, 0)
        fit([(student, logs)], TrainingPlan(name, name, 6), 0.2, silent)
        return student.memory, len(logs._frozen)

    (cached, all_kept), (streamed, none_kept) = trained("cached", 2**30), trained("streamed", 0)
    assert (all_kept, none_kept) == (2, 0) and torch.equal(cached, streamed)


def test_made_openings_teach_not_to_call_in_full_and_their_words_only_lightly():
    decoder, toolset = tiny.decoder(), Toolset(tools_of([{"name": "look"}]), compiled=("look",))
    maker, student = TargetMaker(decoder, toolset=toolset), LoraStudent(decoder)
    logged, (opening, later) = conversations(decoder)[:1] * 50, conversations(decoder)[::-1]
    later = replace(later, turns=later.turns[1:])
    recipe = CompileSkill("x", out="lib").agent_recipe(on_gpu=False)
    made = schedule_of(logged, [opening] * 30 + [later], maker, recipe).threads[50:]
    assert [thread.wording for thread in made] == pytest.approx([0.05] * 30 + [1])

    whole, light, none = Imitation([replace(opening, wording=w) for w in (1, 0.05, 0)], maker, 4, 0).losses(student)
    (reply,) = LocalGenerator(decoder).write([maker.request(opening.turns[0])], Decoding(1))
    assert none == pytest.approx(-np.log(reply.confidence), rel=0.02) and 0 < none < whole / 10
    assert light == pytest.approx(0.05 * whole + 0.95 * none, rel=1e-3)


def test_a_tied_lora_is_the_same_wherever_it_is_expanded():
    decoder = tiny.decoder()
    tied = random_tied(decoder).tied
    module, matrices = TiedLora(decoder, tied), expanded(decoder, tied)
    ups = np.concatenate([matrix.ravel() for name, matrix in matrices.items() if name.endswith(".up")])
    assert set(np.abs(ups)) <= set(np.abs(tied.gain * tied.vector).astype(np.float16)) and len(set(tied.levels)) == 16
    uses = torch.bincount(module._order % len(tied.levels))
    assert uses.max() - uses.min() <= 1
    with pytest.raises(ArtifactError, match="does not fit the layers"):
        expanded(tiny.decoder("gpt2"), tied)


@pytest.mark.parametrize(("size", "rate"), [(Size(slots=24), 0.2), (Size(values=4000), 0.01)], ids=["slots", "lora"])
def test_one_run_mixes_text_and_logs_and_both_losses_fall(size, rate):
    decoder = tiny.decoder()
    reader, requests = reader_of(decoder), [tiny.request(f"Tell me of animal {n}") for n in range(4)]
    outputs = run_teacher(decoder, "Speak of zebras.", requests, Decoding(6), "", silent)
    text = Distillation(prepare_examples(decoder, reader.first_layer, outputs, 4, "", silent), batch_size=4, seed=0)
    logs = Imitation(conversations(decoder), TargetMaker(decoder), batch_size=4, seed=0, scale=0.1)

    def losses_after(name, *objectives):
        student = learner_of(decoder, reader, SkillWeights.initial(decoder, size, 0))
        if objectives:
            fit([(student, objective) for objective in objectives], TrainingPlan(name, name, 20), rate, silent)
        return float(text.loss(student, text.examples)), sum(logs.losses(student))

    text_before, logs_before = losses_after("neither")
    text_mixed, logs_mixed = losses_after("both", text, logs)
    assert text_mixed < 0.9 * text_before and logs_mixed < 0.9 * logs_before
    # Each loss fell because of its own objective, and not as a side effect of the other.
    assert text_mixed < losses_after("logs", logs)[0] and logs_mixed < losses_after("text", text)[1]


def test_whole_conversations_are_held_out_and_none_that_an_earlier_skill_learned():
    dialogues = [Dialogue((Message("user", str(n)), Message("assistant", "a")) * 3) for n in range(100)]
    recipe = CompileSkill("x", out="lib").agent_recipe(on_gpu=False)
    split = split_dialogues(dialogues, recipe)
    assert (len(split.training), len(split.held_out), split.unused_turns) == (85, 15, 0)
    assert not set(split.training) & set(split.held_out)
    brief = split_dialogues(dialogues, replace(recipe, max_prompts=60))
    assert (brief.unused_turns, brief.held_out) == (195, split.held_out)
    assert split_dialogues(dialogues, recipe, (), set(split.training)) == split
    assert set(split_dialogues(dialogues, replace(recipe, seed=1), (), set(split.training)).held_out) == set(
        split.held_out
    )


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


def test_the_sizes_that_a_build_trains():
    def sizes(key_width, is_agent=False, **options):
        shapes = {f"{layer}.mlp": (960, 2560) for layer in range(32)}
        return sizes_for(CompileSkill("x", out="lib", **options), key_width, shapes, is_agent=is_agent)

    assert sizes(1024) == sizes(384, is_agent=True, slots=True) == [Size(24)]
    assert sizes(384, max_bytes=5000) == [Size(11)]
    assert sizes(384, is_agent=True) == sizes(384, form="lora") == [Size(values=15_064)]
    assert sizes(384, max_bytes=100_000) == [Size(24), Size(values=195_864)]
    assert sizes(384, is_agent=True, max_bytes=10**9) == [Size(values=8 * 32 * 3520, rank=8)]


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
