"""Captured steps against eager ones. Without a GPU, an FX trace stands in, since it too repeats fixed operations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from agentmem_compilers.facts.adapter import Adapter
from agentmem_compilers.models import loading
from agentmem_compilers.models.decoding import scheduler as scheduling
from agentmem_compilers.models.decoding.local import LocalGenerator, decode
from agentmem_compilers.models.decoding.scheduler import Scheduler
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.kernels.cuda import use_fused_norms
from agentmem_compilers.models.llm import graph
from agentmem_compilers.models.llm.kv import BatchCache
from agentmem_compilers.models.request import Hook
from agentmem_compilers.romem.lora_operators import READ, WRITE, OperatorNetwork
from tests import tiny
from tests.callers import submit
from tests.compilers.test_scheduler import mixed_requests
from tests.compilers.test_team import CLOSE, logits_by_row, team_of, with_skills


@pytest.fixture(params=["simulated", "real"])
def device(request):
    if request.param == "real" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return "cuda" if request.param == "real" else "cpu"


def steps_of(decoder, requests, decoding):
    return decode(decoder, [decoder.prompt(request) for request in requests], decoding)


def by_row(steps):
    rows = {}
    for step in steps:
        for row, token, logits in zip(step.rows, step.tokens, step.logits, strict=True):
            rows.setdefault(row, []).append((token, logits))
    return rows


def captured(decoder):
    """Make the decoder capture its steps. Returns a list that will hold the captured graphs."""
    graphs = []

    def counted(run, device):
        graphs.append(graph.cuda_graph(run, device) if device.type == "cuda" else make_fx(run)())
        return graphs[-1]

    decoder.captured = graph.CapturedStep(decoder, counted)
    return graphs


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "mistral", "granite"])
def test_one_graph_decodes_as_eager_steps_do_while_rows_leave(architecture, device):
    decoder, decoding = tiny.decoder(architecture, device, depth=2, spread=0.08), Decoding(20, temperature=1)
    requests = with_skills(decoder)
    unstopped = by_row(steps_of(decoder, requests, decoding))
    decoder.stop_tokens = {unstopped[1][2][0], unstopped[0][10][0]}
    eager, graphs = by_row(steps_of(decoder, requests, decoding)), captured(decoder)
    assert len({len(row) for row in eager.values()}) > 2
    torch.testing.assert_close(by_row(steps_of(decoder, requests, decoding)), eager, **CLOSE)
    assert len(graphs) == 1


def test_another_skill_needs_no_other_graph_and_no_skill_does(device):
    decoder = tiny.decoder(device=device, depth=2)
    first, second = with_skills(decoder)[1:3]
    requests, writer = [first, replace(first, hooks=second.hooks), replace(first, hooks=())], LocalGenerator(decoder)
    eager, graphs = [writer.write([request], Decoding(6)) for request in requests], captured(decoder)
    assert len({replies[0].text for replies in eager}) == 3
    assert [writer.write([request], Decoding(6)) for request in requests * 2] == eager * 2
    assert len(graphs) == 2


def test_each_set_of_weights_has_its_graph(device):
    decoder, random = tiny.decoder(device=device, depth=2), np.random.RandomState(0)
    decoder.stop_tokens = set()
    loras = [tiny.random_lora(decoder, random, 0.2) for _ in "ab"]
    requests = [tiny.request("Why do cats purr?", weights=weights) for weights in (None, *loras)]
    eager = LocalGenerator(decoder).write(requests, Decoding(6))
    graphs, scheduler = captured(decoder), Scheduler(decoder)
    callers = [submit(scheduler, decoder, request, Decoding(6)) for request in requests]
    scheduler.drain()
    assert len({reply.text for reply in eager}) == len(graphs) == 3
    assert [caller.outcome for caller in callers] == eager == LocalGenerator(decoder).write(requests, Decoding(6))
    assert len(graphs) == 3  # each served both batches


def test_an_adapter_that_is_loaded_again_gets_another_graph(device):
    decoder, request = tiny.decoder(device=device, depth=2), tiny.request("Why do cats purr?")
    decoder.stop_tokens, graphs, replies = set(), captured(decoder), []
    adapter = Adapter.new(decoder, "tiny", 2, 0)
    files = adapter.files()
    for _ in range(2):
        replies += LocalGenerator(decoder).write([replace(request, weights=adapter)], Decoding(6))
        for weight in adapter.parameters:
            weight.data.fill_(9)
        adapter.remove()
        adapter = Adapter.load(decoder, files)
    assert replies[0] == replies[1] and len(graphs) == 2


def test_each_of_two_operators_has_its_graph(device):
    decoder = tiny.decoder(device=device, depth=2)
    decoder.stop_tokens, network = set(), OperatorNetwork(decoder, torch.eye(2))
    for weight in network.adapters:
        weight.data.normal_(std=0.2)

    def replies():
        writer, request = LocalGenerator(decoder), tiny.request("Why do cats purr?")
        return [network.switch(operator) or writer.write([request], Decoding(6)) for operator in (WRITE, READ)]

    eager, graphs = replies(), captured(decoder)
    assert eager[0] != eager[1] and replies() == eager and len(graphs) == 2


def test_requests_that_join_and_leave_get_their_eager_replies(device):
    decoder = tiny.decoder(device=device, depth=2, spread=0.08)
    requests, callers = list(mixed_requests(decoder, 12)), []
    eager = [LocalGenerator(decoder).write([request], decoding)[0] for request, decoding in requests]
    graphs, scheduler = captured(decoder), Scheduler(decoder)
    for request, decoding in requests:
        callers.append(submit(scheduler, decoder, request, decoding))
        scheduler.step()
    scheduler.drain()
    assert graphs and [caller.outcome for caller in callers] == eager


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_a_team_thinks_in_the_graph_and_outgrows_its_buffers(architecture, device, monkeypatch):
    monkeypatch.setattr(graph, "_FEWEST_COLUMNS", 1)
    decoder = tiny.decoder(architecture, device, depth=2, spread=0.08)
    team, requests = team_of(decoder, hierarchical=True), with_skills(decoder)
    eager, graphs = logits_by_row(team, requests), captured(decoder)
    torch.testing.assert_close(logits_by_row(team, requests), eager, **CLOSE)
    assert len(graphs) > 1


def test_two_batches_that_take_turns_keep_their_own_pasts(device):
    decoder = tiny.decoder(device=device, depth=2, spread=0.08)
    decoder.stop_tokens, requests = set(), with_skills(decoder)[1:3]
    eager = [by_row(steps_of(decoder, [request], Decoding(20))) for request in requests]
    captured(decoder)
    turns = zip(*(steps_of(decoder, [request], Decoding(20)) for request in requests), strict=True)
    torch.testing.assert_close([by_row(steps) for steps in zip(*turns, strict=True)], eager, **CLOSE)


def test_a_job_reads_tokens_back_every_few_steps_and_a_server_after_each(device):
    decoder, passes = tiny.decoder(device=device, depth=2), []
    decoder.stop_tokens, request = set(), tiny.request("Hi")
    captured(decoder)
    replay = decoder.step
    decoder.step = lambda *arguments: passes.append(1) or replay(*arguments)
    assert sorted({len(passes) for _ in steps_of(decoder, [request], Decoding(20))}) == [8, 16, 19]
    caller = submit(scheduler := Scheduler(decoder), decoder, request, Decoding(20))
    assert [scheduler.step() or caller.tokens for _ in range(3)] == [2, 3, 4]


def test_a_batch_goes_on_eagerly_once_its_buffers_would_not_fit(device, monkeypatch):
    monkeypatch.setattr(graph, "_FEWEST_COLUMNS", 1)
    decoder = tiny.decoder(device=device, depth=2, spread=0.08)
    decoder.stop_tokens, requests = set(), with_skills(decoder)[1:2]
    cache = decoder.prefill([decoder.prompt(requests[0])])[1]
    decoding = Decoding(graph.shape_for(cache)[1])
    monkeypatch.setattr(graph, "available_bytes", lambda _: 4 * graph.bytes_for(cache))
    eager, graphs = by_row(steps_of(decoder, requests, decoding)), captured(decoder)
    torch.testing.assert_close(by_row(steps_of(decoder, requests, decoding)), eager, **CLOSE)
    assert len(graphs) == 1


def test_agents_that_take_turns_are_not_moved_and_not_captured_again_when_memory_is_short(device, monkeypatch):
    decoder, random, moves = tiny.decoder(device=device, depth=2), np.random.RandomState(0), []
    decoder.stop_tokens = set()
    requests = [tiny.request("Why do cats purr?", weights=tiny.random_lora(decoder, random, 0.2)) for _ in "abc"]
    eager = LocalGenerator(decoder).write(requests, Decoding(12))
    size, move = graph.bytes_for(decoder.prefill([decoder.prompt(requests[0])])[1]), BatchCache.move_to
    monkeypatch.setattr(graph, "available_bytes", lambda _: 8 * size)  # a quarter of that holds two graphs
    monkeypatch.setattr(BatchCache, "move_to", lambda *arguments: moves.append(1) or move(*arguments))
    graphs, scheduler = captured(decoder), Scheduler(decoder)
    callers = [submit(scheduler, decoder, request, Decoding(12)) for request in requests]
    scheduler.drain()
    assert [caller.outcome for caller in callers] == eager
    assert len(graphs) == len(moves) == 3  # the third waits until the first has ended


def test_a_job_that_has_ended_keeps_no_large_buffers(device, monkeypatch):
    decoder, request = tiny.decoder(device=device, depth=2), tiny.request("Why do cats purr?")
    size = graph.bytes_for(decoder.prefill([decoder.prompt(request)])[1])
    decoder.stop_tokens, graphs = set(), captured(decoder)
    monkeypatch.setattr(scheduling, "available_bytes", lambda _: 64 * size)
    for rows, captures in ((1, 1), (1, 1), (4, 2), (4, 3)):
        LocalGenerator(decoder).write([request] * rows, Decoding(3))
        assert len(graphs) == captures


def test_a_programs_edit_runs_at_every_step(device):
    decoder, widths = tiny.decoder(device=device, depth=2), []

    class Counting:
        def edits(self, states):
            return {1: lambda hidden: widths.append(hidden.shape[1]) or hidden}

    decoder.stop_tokens, graphs = set(), captured(decoder)
    LocalGenerator(decoder).write([tiny.request("Hi", hooks=(Hook(Counting(), 1),))], Decoding(6))
    assert (widths, graphs) == ([1] * 6, [])


@pytest.mark.parametrize(("architecture", "is_fused"), [("qwen3", True), ("granite", True), ("gemma3", False)])
def test_fused_norms_change_neither_logits_nor_gradients(architecture, is_fused, device):
    decoder = tiny.decoder(architecture, device, spread=0.08)
    for name, weight in decoder.model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
    embedded = torch.randn(2, 5, decoder.width).to(device).requires_grad_()

    def logits_and_gradient():
        logits = decoder.model(inputs_embeds=embedded).logits
        return logits, torch.autograd.grad(logits.square().sum(), embedded)

    plain = logits_and_gradient()
    use_fused_norms(decoder.model)
    torch.testing.assert_close(logits_and_gradient(), plain, **CLOSE)
    assert ("forward" in vars(decoder.body.norm)) == is_fused


@pytest.mark.parametrize(("flags", "is_asked"), [([], True), (["--cuda-graphs"], True), (["--no-cuda-graphs"], False)])
def test_graphs_are_the_default_and_a_cpu_passes_over_them_quietly(agentmem, models, monkeypatch, flags, is_asked):
    asked, check = [], loading.checked_decoder
    monkeypatch.setattr(loading, "checked_decoder", lambda *parts, capture: asked.append(capture) or check(*parts))
    done = agentmem("ask", "Hi", "--model", models / "model", "--max-new-tokens", 2, "--device", "cpu", *flags)
    assert (done.code, asked) == (0, [is_asked]) and "graph" not in done.err
