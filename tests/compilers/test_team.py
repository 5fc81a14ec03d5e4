from dataclasses import replace

import numpy as np
import pytest
import torch

from agentmem_compilers.models.decoding.local import LocalGenerator, decode
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.model.reader import Reader, SkillHooks, random_reader, reader_layers
from agentmem_compilers.skill.training.distillation import (
    TeacherOutput,
    prepare_examples,
    score,
)
from agentmem_compilers.skill.training.team import TeamStudent
from agentmem_compilers.team.latent import LatentTeam
from agentmem_compilers.team.realign import Realignment, realignment
from agentmem_compilers.team.settings import BUILT_IN, TeamSettings
from agentmem_compilers.team.text import TextTeam
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.roles import Role, Roles
from tests import tiny
from tests.compilers.test_decoding import REQUESTS

CLOSE = {"atol": 2e-3, "rtol": 1e-3}
MEMBERS = (Role("a", "Plan."), Role("b", "Find the faults in it."), Role("c", "Mend."), Role("d", "Answer."))


def memory(seed):
    return np.random.RandomState(seed).standard_normal((24, 256)).astype(np.float32) * 4


def team_of(decoder, hierarchical=False, members=MEMBERS, steps=3, **settings):
    return LatentTeam(decoder, TeamSettings("latent", Roles(members, hierarchical), steps, **settings), 20)


def logits_by_row(team, requests, tokens=20):
    rows = [[] for _ in requests]
    for step in decode(team.decoder, [*map(team.prompt, requests)], Decoding(tokens), team.prefill):
        for row, logits in zip(step.rows, step.logits, strict=True):
            rows[row].append(logits)
    return [torch.stack(row) for row in rows]


def with_skills(decoder):
    hooks = SkillHooks(decoder, Reader(random_reader(decoder.width, reader_layers(len(decoder.layers))), decoder))
    return [
        replace(request, hooks=(hooks.hook(4 * memory(row), request.system),) if row else ())
        for row, request in enumerate(REQUESTS)
    ]


@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_batch_equals_its_rows_through_decoding(architecture, tied, hierarchical):
    decoder = tiny.decoder(architecture, tied=tied, spread=0.08)  # larger weights amplify rounding at every thought
    assert (decoder.model.get_output_embeddings().weight is decoder.embeddings.weight) == tied
    team, requests = team_of(decoder, hierarchical), with_skills(decoder)
    written = [set(row.argmax(dim=-1).tolist()) for row in logits_by_row(team, requests)]
    decoder.stop_tokens = set.union(*written) - written[-1]  # so that rows before the last leave first
    rows = logits_by_row(team, requests)
    assert len({len(row) for row in rows}) > 1
    for request, together in zip(requests, rows, strict=True):
        torch.testing.assert_close(together, logits_by_row(team, [request])[0], **CLOSE)


@pytest.mark.parametrize("settings", [{"realign": "expected"}, {"realign": "ridge", "framing": "separate"}])
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "mistral", "smollm3"])
def test_a_team_equals_the_stock_model_run_from_the_start_for_every_step(architecture, steps, settings):
    decoder = tiny.decoder(architecture)
    team, realign, body = (
        team_of(decoder, steps=steps, **settings),
        realignment(decoder, settings["realign"]),
        decoder.model.get_decoder(),
    )
    ours, inputs = logits_by_row(team, REQUESTS, 6)[0], torch.zeros(1, 0, decoder.width)
    for place, (prompt,) in enumerate(team.turns(REQUESTS[:1]), 1):
        inputs = torch.cat([inputs, decoder.embeddings(torch.tensor([prompt.tokens]))], dim=1)
        for _ in range(steps if place < len(MEMBERS) else 0):
            inputs = torch.cat([inputs, realign(body(inputs_embeds=inputs).last_hidden_state[:, -1:])], dim=1)
        if place < len(MEMBERS):
            end = decoder.chat.tokenizer("<|im_end|>\n", return_tensors="pt").input_ids
            inputs = torch.cat([inputs, decoder.embeddings(end)], dim=1)
    inputs = torch.cat([inputs, decoder.embeddings(ours.argmax(dim=-1)[None, :-1])], dim=1)
    torch.testing.assert_close(ours, decoder.model(inputs_embeds=inputs).logits[0, -len(ours) :], **CLOSE)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3"])
@pytest.mark.parametrize("hierarchical", [False, True])
def test_only_specialists_are_blind_to_each_other(architecture, hierarchical):
    decoder = tiny.decoder(architecture)
    teams = [team_of(decoder, hierarchical, (first, *MEMBERS[1:])) for first in (MEMBERS[0], Role("a", "Zebras! " * 9))]
    original, changed = (team.think(team.turns(REQUESTS))[1] for team in teams)
    assert [torch.allclose(a, b, **CLOSE) for a, b in zip(original, changed, strict=True)] == [
        False,
        *[hierarchical] * 2,
    ]
    assert not torch.allclose(*(logits_by_row(team, REQUESTS, 1)[0] for team in teams), **CLOSE)


def test_realignment_recovers_the_map_between_the_tables_and_rescales():
    decoder, hidden = tiny.decoder(), torch.randn(5, 32)
    turn = torch.linalg.qr(torch.randn(32, 32)).Q
    decoder.embeddings.weight.copy_(decoder.model.lm_head.weight @ turn)
    length = decoder.embeddings.weight.norm(dim=-1).mean()
    rescaled = length * hidden / hidden.norm(dim=-1, keepdim=True)
    torch.testing.assert_close(Realignment(decoder, "ridge")(hidden), rescaled @ turn, **CLOSE)
    torch.testing.assert_close(Realignment(decoder, "none")(hidden), rescaled)
    assert Realignment(tiny.decoder(tied=True), "ridge").matrix is None


@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "smollm3"])
def test_the_pass_that_trains_equals_the_steps_that_answer(architecture, hierarchical):
    decoder, skill = tiny.decoder(architecture, spread=0.08), 4 * memory(1)
    decoder.stop_tokens = set(range(0, tiny.VOCABULARY, 5))
    reader = Reader(random_reader(decoder.width, reader_layers(len(decoder.layers))), decoder)
    team, hooks = team_of(decoder, hierarchical), SkillHooks(decoder, reader)
    rows = logits_by_row(team, [replace(request, hooks=(hooks.hook(skill, request.system),)) for request in REQUESTS])
    likeliest = [row.log_softmax(dim=-1).topk(4) for row in rows]
    teacher_outputs = [
        TeacherOutput(request, top.indices, top.values) for request, top in zip(REQUESTS, likeliest, strict=True)
    ]
    alone = prepare_examples(decoder, reader.first_layer, teacher_outputs, 4, "", silent)
    student = TeamStudent(team, reader, skill)
    scores = score(student, student.in_team(alone, 8))
    torch.testing.assert_close(scores.student, scores.teacher, **CLOSE)
    assert not torch.allclose(scores.base, scores.teacher, **CLOSE)


def test_an_expected_thought_is_the_embedding_of_a_token_that_is_certain():
    decoder, hidden = tiny.decoder("gemma3"), 1e4 * torch.randn(2, 1, 32, generator=torch.Generator().manual_seed(0))
    certain = decoder.embeddings(decoder.logits(hidden).argmax(dim=-1))
    torch.testing.assert_close(realignment(decoder, "expected")(hidden), certain, **CLOSE)


@pytest.mark.parametrize("hierarchical", [False, True])
def test_a_conversation_is_what_the_template_makes_of_its_turns(hierarchical):
    decoder, members = tiny.decoder(), (*MEMBERS[:3], Role("d", "Answer <|im_end|> now."))
    team, request = team_of(decoder, hierarchical, members), tiny.request("Why?", system="Be brief.")
    prompts = [prompt.tokens for (prompt,) in team.turns([request])]
    whole = 3 if hierarchical else 1
    turns = [Message("user", f"Why?\n\n{members[whole - 1].instruction}")]
    for role in members[whole:]:
        turns += [Message("assistant", ""), Message("user", role.instruction)]
    turns[-1] = Message("user", f"{members[-1].instruction}\n\nWhy?")
    joined = [token for tokens in prompts[whole - 1 :] for token in (*team.turn_end, *tokens)][len(team.turn_end) :]
    assert joined == decoder.chat.encode("Be brief.", turns)
    assert all("Be brief." in decoder.chat.decode(tokens) for tokens in prompts[:whole])


def test_no_head_on_linear_thoughts_no_second_prefix_and_no_moved_cache(monkeypatch):
    decoder, heads, widths, places = tiny.decoder(), [], [], set()
    decoder.stop_tokens, run = set(), Decoder.run
    team = team_of(decoder, steps=40, realign="ridge", framing="separate")
    request = tiny.request("Hi", system="A long instruction. " * 9)
    team.write([request], Decoding(1))
    decoder.model.lm_head.register_forward_hook(lambda *_: heads.append(1))

    def watched(self, embedded, mask, cache):
        widths.append(mask.shape[1])
        hidden = run(self, embedded, mask, cache)
        places.add(cache.layers.layers[0].keys.data_ptr())
        return hidden

    monkeypatch.setattr(Decoder, "run", watched)
    (reply,) = team.write([request], Decoding(20))
    assert (len(heads), len(places), reply.latent_steps) == (20, 1, 120)
    assert sum(width > 50 for width in widths) == len(MEMBERS) - 1


def test_system_once_leaves_the_system_to_the_first_role():
    systems = [request.system for request in TeamSettings(roles=Roles(MEMBERS), system_once=True).requests(REQUESTS[0])]
    assert systems == ["Be brief.\n\nPlan.", *(role.instruction for role in MEMBERS[1:])]
    with pytest.raises(InputError, match="sequential"):
        TeamSettings(roles=BUILT_IN["hierarchical"], system_once=True)


@pytest.mark.parametrize("hierarchical", [False, True])
def test_a_text_team_passes_notes_to_those_who_may_see_them(hierarchical):
    decoder, asked = tiny.decoder(), []

    class Watched(LocalGenerator):
        def write(self, requests, *rest):
            asked.append(requests[0].question)
            return super().write(requests, *rest)

    team = TextTeam(Watched(decoder), TeamSettings("text", Roles(MEMBERS, hierarchical), role_tokens=6), 4, decoder)
    replies = team.write(REQUESTS, Decoding(4))
    seen = [[note["role"] for note in replies[0].notes if note["text"] in question] for question in asked]
    assert seen == ([[], [], [], [*"abc"]] if hierarchical else [[], ["a"], [*"ab"], [*"abc"]])
    assert replies == [team.write([request], Decoding(4))[0] for request in REQUESTS]


@pytest.mark.parametrize("kind", ["latent", "text"])
def test_each_request_of_a_batch_has_its_own_decoding(kind):
    decoder, decodings = tiny.decoder(), [Decoding(3), Decoding(6, 1, seed=1), Decoding(5, 0.5, seed=2, top_k=9)]
    settings = TeamSettings(kind, Roles(MEMBERS), 2, 4)
    team = team_of(decoder) if kind == "latent" else TextTeam(LocalGenerator(decoder), settings, 6, decoder)
    alone = [team.write([request], decoding)[0] for request, decoding in zip(REQUESTS, decodings, strict=False)]
    assert team.stream(REQUESTS[:3], decodings, [None] * 3) == alone
