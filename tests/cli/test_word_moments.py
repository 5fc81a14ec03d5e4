"""extract-guidelines with a model that words moments. The server's replies are scripted, to provoke faults."""

import json

import pytest

from tests import samples
from tests.logs import bash, chat, printing, proposal, shipping
from tests.mock_server import failure

RULE = "Call `pay` before you call `ship`."


def reply(text):
    return {"guidelines": [{"text": text}]}


def prompt_of(request):
    return request["messages"][-1]["content"]


@pytest.fixture
def extract(agentmem, server, write):
    write("logs/1.jsonl", [shipping(1)])
    server.script = lambda _: reply(RULE)
    return lambda *flags, out="rules": agentmem(
        "extract-guidelines", "logs", "--out", out, "--merge", "words", "--json", *server.flags, *flags
    )


def test_the_model_sees_the_failure_and_its_cure_and_then_the_instruction(extract, server, write, exported):
    write("logs/2.jsonl", [chat("Look around.", bash("ls", "walrus.txt"), "Nothing to do.")])
    result = extract("--min-yield", 1).json
    (request,) = server.seen
    excerpt, _, instruction = prompt_of(request).rpartition("\n\n")
    assert "not paid yet" in excerpt and 'pay(order="A1")' in excerpt and instruction.startswith("Write the rule")
    assert "Example:" in request["messages"][0]["content"] and "shipped" not in excerpt
    assert sorted(report["moments"] for report in result["extractions"]) == [0, 1]
    assert [(g["text"], g["type"], g["tool"], g["sources"][0]["step"]) for g in exported("--all")] == [
        (RULE, "recovery", "ship", 1)
    ]


def test_replies_are_cached_capped_and_kept_when_the_server_fails(extract, server, write, exported):
    write("logs/1.jsonl", [shipping(order) for order in range(4)])
    assert extract("--dry-run").json["estimated_calls"] == 4
    assert extract("--max-calls", 1).failed(5, "3 of 4", "--max-calls")
    server.script = lambda _: failure(503, "overloaded") if len(server.seen) > 2 else reply(RULE)
    assert extract("--concurrency", 1).failed(4, "503")
    server.script = lambda _: reply(RULE)
    assert [extract().json["model_calls"] for _ in range(2)] == [2, 0]
    assert extract("--offline", out="replayed").code == 0
    assert exported(store="replayed") == exported() and exported()[0]["support"] == 4


def test_no_valid_reply_is_an_error_even_beside_episodes_with_no_moment(extract, server, write, tmp_path):
    write("logs/2.jsonl", [chat("Hi", "Hello")])
    server.script = lambda _: "null"
    assert extract().failed(4, "1.jsonl:1", "no JSON object") and not (tmp_path / "rules").exists()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("Call `pay` and `send_receipt` before you ship.", "a command that its evidence lacks"),
        ("Pay with --force before you ship.", "a command that its evidence lacks"),
        ("Run docker, and pay before you ship.", "a command that its evidence lacks"),
        ("Pay before you ship, because the bank closes on holidays.", "a cause that its evidence lacks"),
        ("Pay order A1 before you ship.", "an id or an amount"),
        ("Be careful when you ship.", "does not name the cure"),
        ("Use sudo to pay.", "way round a refusal"),
    ],
)
def test_a_rule_that_goes_beyond_its_evidence_is_dropped(extract, server, text, reason):
    server.script = lambda _: reply(text)
    result = extract().json
    assert result["guidelines"] == result["held"] == 0 and reason in result["extractions"][0]["rejected"][0]["reason"]


def test_a_rule_is_not_tied_to_the_file_of_one_task(extract, server, write, exported):
    edit, read = ("Edit", {"file_path": "config.go"}), ("Read", {"file_path": "config.go"}, "package config")
    write("logs/1.jsonl", [chat("Fix it.", (*edit, "Error: File has not been read yet"), read, (*edit, "ok"))])
    server.script = lambda _: reply('Call `Read(file_path="config.go")` before you call `Edit` on config.go.')
    extract()
    assert [guideline["text"] for guideline in exported("--all")] == ["Call `Read` before you call `Edit` on FILE."]


def test_a_rule_that_an_editors_own_error_gives_waits_however_often_it_recurs(extract, server, write, exported):
    def episode(file):
        edit, read = ("Edit", {"file_path": file}), ("Read", {"file_path": file}, "package main")
        return chat(f"Fix {file}.", (*edit, "Error: File has not been read yet"), read, (*edit, "ok"))

    write("logs/1.jsonl", [*map(episode, ["a.go", "b.go", "c.go"])])
    server.script = lambda _: reply("Call `Read` before you call `Edit`.")
    extract()
    assert [(guideline["tasks"], guideline["concern"]) for guideline in exported("--all")] == [(3, "unconfirmed")]


def test_a_cause_that_the_error_gives_may_be_named(extract, server):
    server.script = lambda _: reply("Call `pay` first, because an order that is not paid cannot ship.")
    assert extract().json["extractions"][0]["kept"] == 1


def test_wordings_of_one_moment_are_one_guideline_led_by_the_most_typical(extract, server, write, exported):
    texts = ["Settle up: pay promptly.", "Pay for an order before you ship.", "Pay for the order first, and then ship."]
    write("logs/1.jsonl", [shipping(order) for order in range(3)])
    server.script = lambda body: reply(next(text for n, text in enumerate(texts) if f"A{n}" in prompt_of(body)))
    extract()
    ((text, support, variants),) = [(g["text"], g["support"], len(g["variants"])) for g in exported("--all")]
    assert (text, support, variants) == (texts[1], 3, 2)


def test_a_parting_needs_a_second_task_and_its_calls_go_with_either_log(extract, agentmem, server, write, tmp_path):
    def trial(task, wrap):
        call = ("pack", {"wrap": wrap, "note": "walrus" * (wrap == "foam")}, "ok")
        return chat(f"Pack parcel {task}.", call, reward=int(wrap == "foam"))

    server.script = lambda _: reply('Call `pack` with wrap="foam" for a walrus.')
    write("logs/1.jsonl", [trial(1, "paper")]), write("logs/2.jsonl", [trial(1, "foam")])
    assert extract().json["guidelines"] == 0 and "The run that failed called" in prompt_of(server.seen[0])
    (
        write("logs/1.jsonl", [trial(1, "paper"), trial(2, "paper")]),
        write("logs/2.jsonl", [trial(1, "foam"), trial(2, "foam")]),
    )
    assert extract().json["guidelines"] == 1
    agentmem("forget", "rules", "logs/2.jsonl")
    assert samples.holders(tmp_path, b"walrus") == ["2.jsonl"]


def test_moments_over_the_limit_are_listed(extract, write):
    both = shipping(1)
    both["messages"] += printing(7)["messages"][2:]
    write("logs/1.jsonl", [both])
    (report,) = extract("--per-episode", 1).json["extractions"]
    assert (report["calls"], report["kept"], report["rejected"][0]["reason"]) == (1, 1, "it is over --per-episode")


def test_secrets_reach_no_model_cache_or_store(extract, server, write, tmp_path):
    key = "sk-" + "a1B2" * 8
    write("logs/1.jsonl", json.dumps(shipping(1)).replace('"A1\\"', f'"{key}\\"'))
    assert extract().json["extractions"][0]["kept"] == 1
    assert (key in json.dumps(server.seen), samples.holders(tmp_path, key.encode())) == (False, ["1.jsonl"])


def test_episodes_that_were_read_whole_keep_their_guidelines_and_pins(extract, agentmem, server, exported):
    server.script = lambda _: {"guidelines": [proposal()]}
    extract("--whole-episodes")
    (before,) = exported()
    agentmem("review", "rules", before["id"], "--pin")
    server.script = lambda _: reply(RULE)
    assert [extract(*flags).json["model_calls"] for flags in ([], ["--force"])] == [0, 1]
    assert [guideline["text"] for guideline in exported() if guideline["pinned"]] == [before["text"]]
