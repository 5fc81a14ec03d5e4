"""Redaction, fitting a context, fitting a budget, and constrained JSON."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentmem_compilers.guidelines.asking.caller import list_of, object_of, text_of
from agentmem_compilers.guidelines.delivery.deliverer import as_text, fit_budget
from agentmem_compilers.guidelines.merging import group
from agentmem_compilers.guidelines.transcripts import transcript
from agentmem_compilers.models.decoding.local import LocalGenerator
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.tokens import estimate_tokens
from agentmem_stores.guidelines.records import Finding, Guideline, Run
from agentmem_stores.privacy.redaction import redacted
from agentmem_stores.sources.trajectories.episode import CALL, SAY, Episode, EpisodeStep
from tests import tiny

SCHEMA = json.dumps(object_of(kind={"enum": ["a", "b"]}, notes=list_of(text_of(6), 2)))


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("export OPENAI_API_KEY={}", "sk-" + "a1B2" * 8),
        ("token {} expired", "ghp_" + "A1b2" * 9),
        ("postgres://{}@db/main", "admin:hunter2"),
        ("Authorization: Bearer {}", "abc123def456ghi"),
        ('{{"password": "{}"}}', "correct horse"),
        ("GET /a?page=1&api_key={}&x=1", "k3y99x"),
        ("write to {}.", "someone@example.org"),
        ("/home/{}/src", "someone"),
        ("card {}", "4111 1111 1111 1111"),
        ("call {}", "+1 202 555 0143"),
        ('{{"last_name": "{0}"}} Dear {0},', "Surname"),
    ],
)
def test_secrets_and_identifiers_go_and_the_rest_stays(template, value):
    assert re.sub(r"<[a-z]+-1>", "X", redacted(template.format(value))) == template.format("X")


@pytest.mark.parametrize(
    "text", ["the token is expired", "password=args.password", "v1.2.3 on 2024-05-15", "顧客の注文"]
)
def test_prose_and_code_are_not_redacted(text):
    assert redacted(text) == text


@given(st.integers(200, 1500), st.integers(0, 30))
def test_a_failure_is_never_shown_without_its_fix(token_budget, place):
    talk = [EpisodeStep(SAY, f"Thinking about part {number} of it. " * 20) for number in range(30)]
    calls = [("ship", "Error: unpaid " * 40, True), ("pay", "paid " * 60, False), ("ship", "gone " * 60, False)]
    fix = [EpisodeStep(CALL, name=name, result=result, failed=failed) for name, result, failed in calls]
    run = Run("", "", Episode(task="Ship it.", steps=[*talk[:place], *fix, *talk[place:]]))
    shown = transcript(run, 1, token_budget, estimate_tokens)
    assert estimate_tokens(shown.text) <= token_budget
    assert shown.left_out == 33 - len(re.findall(r"^\[\d+\]", shown.text, re.MULTILINE)) > 0
    if token_budget >= 700 or "FAILED" in shown.text:
        assert re.findall(r"Call: (\w+)", shown.text) == ["ship", "pay", "ship"]


@given(st.lists(st.tuples(st.text(min_size=1), st.booleans()), max_size=12), st.integers(0, 12), st.integers(0, 200))
def test_the_budget_is_hard_and_all_that_is_dropped_is_listed(entries, core, budget):
    rules = [Guideline(str(i), text, "", "strategy", "model", pinned=pin) for i, (text, pin) in enumerate(entries)]
    kept, dropped = fit_budget(rules[:core], rules[core // 2 :], budget, estimate_tokens)
    assert estimate_tokens(as_text([guideline.line for guideline in kept])) <= budget
    assert sorted(kept + dropped, key=lambda guideline: int(guideline.id)) == rules


def test_likeness_does_not_chain():
    findings = [
        Finding(key, text, "", "strategy", "model") for key, text in zip("abc", ["x y", "y z", "z w"], strict=True)
    ]
    assert [[finding.key for finding in members] for members in group(findings, ["ab", "bc"])] == [["a", "b"], ["c"]]


def written_json(decoder):
    requests = [tiny.request(text) for text in ("Hello", "What is the time in Lima?", "x")]
    replies = LocalGenerator(decoder).write(requests, Decoding(200, temperature=1, schema=SCHEMA))
    return [json.loads(reply.text) for reply in replies]


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2"])
def test_a_random_model_is_held_to_the_schema(architecture):
    for value in written_json(tiny.decoder(architecture)):
        assert value["kind"] in ("a", "b")
        assert len(value["notes"]) <= 2 and all(len(note) <= 6 for note in value["notes"])
