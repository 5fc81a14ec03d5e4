"""Compiled steps against eager ones. Only one test waits for machine code; the others run the traced graph."""

import shutil
from dataclasses import replace

import pytest
import torch

from agentmem_compilers.models.decoding import buffers, graphs
from agentmem_compilers.models.decoding.generate import LocalGenerator, decode
from agentmem_compilers.models.generator import Decoding
from tests import tiny
from tests.compilers.test_team import CLOSE, logits_by_row, team_of, with_skills


class Counting(list):
    """A backend that keeps the graphs it was given."""

    def __call__(self, graph, inputs):
        self.append(graph)
        return graph.forward


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def compiled(decoder):
    decoder.compiled = graphs.CompiledStep(decoder, (counting := Counting()).__call__)
    return counting


def steps_of(decoder, requests, decoding):
    return decode(decoder, [decoder.prompt(request) for request in requests], decoding)


def by_row(steps):
    rows = {}
    for step in steps:
        for row, token, logits in zip(step.rows, step.tokens, step.logits, strict=True):
            rows.setdefault(row, []).append((token, logits))
    return rows


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "mistral"])
def test_one_graph_decodes_as_eager_steps_do_while_rows_leave(architecture):
    decoder, decoding = tiny.decoder(architecture, depth=2, spread=0.08), Decoding(20, temperature=1)
    requests = with_skills(decoder)
    unstopped = by_row(steps_of(decoder, requests, decoding))
    decoder.stop_tokens = {unstopped[0][2][0], unstopped[1][10][0]}
    eager, traced = by_row(steps_of(decoder, requests, decoding)), compiled(decoder)
    assert len({len(row) for row in eager.values()}) > 2
    torch.testing.assert_close(by_row(steps_of(decoder, requests, decoding)), eager, **CLOSE)
    assert len(traced) == 1


def test_another_skill_or_prompt_needs_no_other_graph():
    decoder = tiny.decoder(depth=2)
    first, second = with_skills(decoder)[1:3]
    requests, writer = [first, replace(first, hooks=second.hooks), second], LocalGenerator(decoder)
    eager, traced = [writer.write([request], Decoding(6)) for request in requests], compiled(decoder)
    assert eager[0] != eager[1]
    assert [writer.write([request], Decoding(6)) for request in requests] == eager
    assert len(traced) == 1


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_a_team_thinks_in_the_graph_and_outgrows_its_buffers(architecture, monkeypatch):
    monkeypatch.setattr(buffers, "_FEWEST_COLUMNS", 1)
    decoder = tiny.decoder(architecture, depth=2, spread=0.08)
    team, requests = team_of(decoder, hierarchical=True), with_skills(decoder)
    eager, traced = logits_by_row(team, requests), compiled(decoder)
    torch.testing.assert_close(logits_by_row(team, requests), eager, **CLOSE)
    assert len(traced) > 1


def test_two_batches_that_take_turns_keep_their_own_pasts():
    decoder = tiny.decoder(depth=2, spread=0.08)
    decoder.stop_tokens, requests = set(), with_skills(decoder)[1:3]
    eager = [by_row(steps_of(decoder, [request], Decoding(20))) for request in requests]
    compiled(decoder)
    turns = zip(*(steps_of(decoder, [request], Decoding(20)) for request in requests), strict=True)
    torch.testing.assert_close([by_row(steps) for steps in zip(*turns, strict=True)], eager, **CLOSE)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_the_flag_changes_no_reply(agentmem, built):
    asking = (
        "ask",
        "refund my parcel",
        "--skills",
        "lib",
        "--skill",
        "zebra",
        "--max-new-tokens",
        12,
        "--device",
        "cpu",
    )
    done = agentmem(*asking, "--compile")
    assert (done.code, done.out) == (0, agentmem(*asking).out)
    assert torch._dynamo.utils.counters["inductor"]
