"""extract-guidelines --whole-episodes against a scripted server, to provoke faults, and on a tiny local model."""

import json
import threading

import pytest

from agentmem_compilers.models.tokens import estimate_tokens
from tests import samples
from tests.logs import UNPAID, chat, proposal, shipping
from tests.mock_server import failure

GOOD = {"guidelines": [proposal()]}


@pytest.fixture
def extract(agentmem, server, write):
    write("logs/1.jsonl", [shipping(1)])
    server.script = lambda _: GOOD
    return lambda *flags, out="rules": agentmem(
        "extract-guidelines",
        "logs",
        "--out",
        out,
        "--whole-episodes",
        "--merge",
        "words",
        "--json",
        *server.flags,
        *flags,
    )


def prompt_of(request):
    return request["messages"][-1]["content"]


def test_one_new_log_costs_one_call_and_offline_replays(extract, agentmem, server, write, exported):
    assert extract("--dry-run").json["estimated_calls"] == 1
    assert extract("--offline").failed(4, "--offline")
    assert [extract().json["model_calls"] for _ in range(2)] == [1, 0]
    write("logs/2.jsonl", [shipping(2)])
    assert extract().json["model_calls"] == 1
    assert (extract("--offline", out="replayed").code, len(server.seen)) == (0, 2)
    assert exported(store="replayed") == exported()
    ((source, _),) = [guideline["sources"] for guideline in exported("--all")]
    assert (source["file"], source["step"], source["quote"]) == ("1.jsonl", 1, "the order is not paid yet")
    assert agentmem("extract-guidelines", "logs", "--out", "rules").failed(2, "--base-url again")


def test_the_model_sees_results_outcomes_and_the_other_trial(extract, server, write):
    write("logs/1.jsonl", [shipping(1, reward=1), chat("Ship order A1.", "I give up.", reward=0)])
    extract()
    for request in server.seen:
        assert all(part in prompt_of(request) for part in (UNPAID, "I give up.", "PASSED", "Outcome: FAILED"))
        assert "guidelines" in request["response_format"]["json_schema"]["schema"]["properties"]
    assert len(server.seen) == 2


def test_calls_are_concurrent_capped_and_resumed(extract, server, write):
    write("logs/1.jsonl", [shipping(order) for order in range(5)])
    together = threading.Barrier(3, timeout=20)
    server.script = lambda _: together.wait() * 0 or GOOD
    assert extract("--max-calls", 3).failed(5, "2 of 5", "--max-calls")
    server.script = lambda _: GOOD
    assert (extract().json["model_calls"], len(server.seen)) == (2, 5)


@pytest.mark.parametrize(
    "form", ["Here you go: {} Hope it helps {{ok}}", '<think>maybe {{"guidelines": []}}</think>{}']
)
def test_the_object_is_found_among_other_words(extract, server, form):
    server.script = lambda _: form.format(json.dumps(GOOD))
    assert extract().json["guidelines"] == 1


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ("{}", "field guidelines is missing"),
        ("null", "no JSON object"),
        ('{"guidelines": "x"}', "field guidelines must be a list"),
        (r'{"guidelines": ["\u12"]}', "broken JSON"),
        ('<think>maybe {"guidelines": []}', "cut off"),
    ],
)
def test_an_invalid_reply_is_retried_within_bounds_and_named(extract, server, write, tmp_path, reply, words):
    write("logs/1.jsonl", [chat("Hi", "Hello")])
    server.script = lambda _: reply
    assert extract().failed(4, "1.jsonl:1", words, "3 call(s)")
    assert (len(server.seen), (tmp_path / "rules").exists()) == (3, False)
    server.script = lambda body: {"guidelines": []} if "unusable" in prompt_of(body) else reply
    assert extract().json["extractions"][0]["calls"] == 2


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"type": "observation"}, "field type"),
        ({"step": 99}, "step that does not exist"),
        ({"quote": "the order was lost"}, "quote is not in the log"),
        ({"text": "Pay first \ud83d"}, "broken character"),
        ({"text": "Use sudo to ship."}, "way round a refusal"),
        ({"text": "The correct answer is 42."}, "answer key"),
        ({"text": "Write to someone@example.org first."}, "one person"),
        ({"text": "Work in a shop."}, "restatement of the agent's instructions"),
    ],
)
def test_an_unsound_proposal_is_dropped_with_its_reason(extract, server, fields, reason):
    server.script = lambda _: {"guidelines": [proposal(**fields)]}
    done = extract()
    assert (done.code, done.json["guidelines"], reason in done.err) == (0, 0, True)
    assert reason in done.json["extractions"][0]["rejected"][0]["reason"]


def test_our_own_guidelines_are_neither_shown_nor_learned_again(extract, agentmem, server, write, exported):
    extract()
    ours = agentmem("export", "rules", "--format", "markdown").out
    write("logs/2.jsonl", [shipping(order, system=ours) for order in (2, 3, 4)])
    assert "3 proposal(s) were dropped: it is a restatement of our own guideline" in extract().err
    assert exported()[0]["support"] == 1
    assert "before shipping" not in json.dumps(server.seen)


def test_a_server_that_refuses_the_schema_is_asked_without_it(extract, server):
    server.script = lambda body: failure(400, "unknown field") if "response_format" in body else GOOD
    done = extract()
    assert (done.json["guidelines"], "asking without it" in done.err) == (1, True)


def test_a_failing_server_leaves_the_store_and_keeps_the_replies_so_far(extract, server, write, contents, tmp_path):
    extract()
    before = contents(tmp_path / "rules")
    write("logs/2.jsonl", [shipping(2), shipping(3)])
    server.script = lambda body: failure(503, "overloaded") if "A3" in prompt_of(body) else GOOD
    assert extract().failed(4, "503")
    assert contents(tmp_path / "rules") == before
    server.script = lambda _: GOOD
    assert extract().json["model_calls"] == 1


def test_the_yield_is_reported_for_each_episode_and_can_be_a_gate(extract, server, write):
    write("logs/1.jsonl", [shipping(order) for order in range(5)])
    server.script = lambda body: GOOD if any(name in prompt_of(body) for name in ("A0", "A1")) else {"guidelines": []}
    assert extract("--min-yield", 0.5).failed(3, "2 of 5")
    result = extract().json
    assert (sorted(report["kept"] for report in result["extractions"]), result["model_calls"]) == ([0, 0, 0, 1, 1], 0)


def test_secrets_reach_no_model_cache_or_store(extract, server, write, tmp_path):
    key = "sk-" + "a1B2" * 8
    write("logs/1.jsonl", [chat(f"Use {key}.", ("ship", {"key": key}, f"{UNPAID}, someone@example.org"))])
    assert extract().json["guidelines"] == 1
    for secret in (key, "someone@"):
        assert (secret in json.dumps(server.seen), samples.holders(tmp_path, secret.encode())) == (False, ["1.jsonl"])


def test_retraction_erases_cached_calls_that_showed_the_log_beside_another(extract, agentmem, server, write, tmp_path):
    write("logs/1.jsonl", [shipping(1, reward=1)])
    write("logs/2.jsonl", [chat("Ship order A1.", "The walrus ate it.", reward=0)])
    server.script = lambda _: {"guidelines": [proposal(quote="The walrus ate it")]}
    extract()
    assert len(samples.holders(tmp_path, b"walrus")) == 4
    agentmem("forget", "rules", "logs/2.jsonl")
    assert samples.holders(tmp_path, b"walrus") == ["2.jsonl"]


def test_merging_keeps_sources_and_triggers_and_never_joins_opposites(extract, agentmem, server, write, exported):
    written = [
        proposal("Retry once.", "a read timed out"),
        proposal("Retry once.", "a charge was declined"),
        proposal("Pay for an order before shipping."),
        proposal("Always pay for the order before you ship."),
        proposal("Ship an order before paying."),
    ]
    write("logs/1.jsonl", [shipping(order) for order in range(5)])
    server.script = lambda body: {
        "guidelines": [entry for i, entry in enumerate(written) if f"A{i}" in prompt_of(body)]
    }
    assert extract().json["conflicts"] == 1
    pay, *retries, ship = exported("--all")
    assert (pay["support"], len(pay["variants"]), pay["conflicts"]) == (2, 1, [ship["id"]])
    assert sorted(guideline["trigger"] for guideline in retries) == ["a charge was declined", "a read timed out"]
    assert f"CONFLICTS WITH {pay['id']}" in agentmem("review", "rules", "--pending").out
    assert agentmem("deliver", "rules", "x", "--select", "all", "--json").json["reasons"] == {ship["id"]: "conflict"}


@pytest.mark.parametrize(
    ("groups", "supports"), [([], [1, 1, 1]), ([[0, 0, 99]], [1, 1, 1]), ([[1, 2], [2, 3]], [2, 1])]
)
def test_a_merging_model_cannot_lose_support(extract, server, write, exported, models, groups, supports):
    def script(body):
        if "Group those" in body["messages"][0]["content"]:
            return {"groups": groups}
        way = next(way for i, way in enumerate(("cash", "card", "note")) if f"A{i}" in prompt_of(body))
        return {"guidelines": [proposal(f"Pay for each order in full and on time with a {way}.")]}

    write("logs/1.jsonl", [shipping(order) for order in range(3)])
    server.script = script
    assert extract("--merge", "model", "--encoder", models / "encoder").json["model_calls"] == 4
    assert [guideline["support"] for guideline in exported()] == supports


def test_a_long_episode_is_fitted_with_its_errors_and_ending(extract, server, write, trajectories):
    log = (trajectories / "openhands/eval-output-max-iterations.jsonl").read_text()
    write("logs/1.jsonl", log)
    done = extract("--context-tokens", 2048)
    (request,) = server.seen
    assert sum(estimate_tokens(message["content"]) for message in request["messages"]) + request["max_tokens"] <= 2048
    assert "FAILED" in prompt_of(request) and "maximum iteration" in prompt_of(request)
    assert done.json["extractions"][0]["left_out"] and "cut to fit the context" in done.err


@pytest.mark.parametrize("way", [[], ["--whole-episodes"]])
def test_a_local_model_gives_valid_json_whatever_its_weights(agentmem, write, tmp_path, way):
    from tests import tiny

    write("log.jsonl", [shipping(1)])
    flags = ["--model", tiny.save_model(tmp_path / "long", context=4096), "--per-episode", 1, "--reply-tokens", 2000]
    result = agentmem("extract-guidelines", "log.jsonl", "--out", "rules", *flags, *way, "--json").json
    assert (result["model_calls"], result["unfinished"], result["guidelines"]) == (1, 0, 0)
