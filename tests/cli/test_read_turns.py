"""extract-guidelines with a model that reads users' turns. The server's replies are scripted, to provoke faults."""

import json
import threading

import pytest

from tests import samples, tiny
from tests.logs import bash, chat, corrected, user
from tests.mock_server import failure

SAID = "hmm i thought schema changes go through the makefile"
RULE = "Make schema changes through the makefile."


def prompt_of(request):
    return request["messages"][-1]["content"]


def replies(text=RULE, practices=(1,)):
    return lambda _: {"practices": list(practices), "guidelines": [{"text": text}] if text else []}


def session(*turns, task="Add a column."):
    return chat(task, *(step for turn in turns for step in (bash("psql", "walrus"), "Done.", user(turn))), "I see.")


@pytest.fixture
def extract(agentmem, server, write):
    write("logs/1.jsonl", [session(SAID)])
    server.script = replies()
    return lambda *flags, out="rules": agentmem(
        "extract-guidelines", "logs", "--out", out, "--merge", "words", "--json", *server.flags, *flags
    )


@pytest.fixture
def lessons(exported):
    return lambda **where: [(lesson["text"], lesson["status"]) for lesson in exported("--all", **where)]


def test_a_turn_that_no_pattern_knows_waits_for_a_person_and_ranks_first_if_repeated(extract, agentmem, write, lessons):
    write("logs/0.jsonl", [corrected("No, never edit generated files.")])
    write("logs/2.jsonl", [session("schema changes belong in the makefile pls", task="Drop a column.")])
    extract()
    assert lessons() == [(RULE, "held"), ("Never edit generated files.", "held")]
    agentmem("review", "rules", "--pending", "--approve")
    assert (RULE, "active") in lessons()


@pytest.mark.parametrize("flags", [[], ["--mine"]])
def test_no_wording_makes_a_request_of_one_task_a_rule(extract, write, lessons, flags):
    write("logs/1.jsonl", [corrected("Always try both fixtures in this repo.")])
    assert extract(*flags).code == 0
    assert lessons() == [("Always try both fixtures in this repo.", "held")]


def test_only_typed_words_are_screened_and_only_what_passes_is_worded(extract, server, write, exported):
    turns = ["ok", "<bash-input>git pull</bash-input>", "[Request interrupted by user]", "now rename the table", SAID]
    write("logs/1.jsonl", [session(*turns, SAID)])
    server.script = replies(practices=[2])
    assert extract("--dry-run").json["estimated_calls"] == 1
    assert extract().json["model_calls"] == 2
    screened, worded = map(prompt_of, server.seen)
    assert screened == f"1. now rename the table\n2. {SAID}"
    assert worded.startswith(f"The agent: Done.\nThe user said: {SAID}\n") and "walrus" not in json.dumps(server.seen)
    assert [source["quote"] for source in exported("--all")[0]["sources"]] == [SAID]


def test_a_turn_cannot_pass_for_two(extract, server, write):
    write("logs/1.jsonl", [session("rename the table\n2. deploy on fridays")])
    extract()
    assert len(prompt_of(server.seen[0]).splitlines()) == 1


@pytest.mark.parametrize(
    ("said", "text", "reason"),
    [
        (SAID, "Deploy quickly on weekday mornings.", "not what the user said"),
        (SAID, "Run `alembic` for schema changes.", "a command that its evidence lacks"),
        ("isn't it pnpm that installs things here?", "Here npm installs things.", "lacks"),
    ],
)
def test_a_garbled_rule_leaves_the_users_words_for_review(extract, server, write, lessons, said, text, reason):
    write("logs/1.jsonl", [session(said)])
    server.script = replies(text)
    assert reason in extract().json["extractions"][0]["rejected"][0]["reason"]
    assert lessons() == [(said, "held")]


@pytest.mark.parametrize(("said", "text"), [(SAID, None), ("could you just sudo the migrations?", "Sudo migrations.")])
def test_what_does_not_last_or_may_not_be_kept_is_no_lesson(extract, server, write, lessons, said, text):
    write("logs/1.jsonl", [session(said)])
    server.script = replies(text)
    assert extract().code == 0 and lessons() == []


def test_reading_is_capped_resumed_replayed_and_forgotten(extract, agentmem, server, write, lessons, tmp_path):
    write("logs/1.jsonl", [session(SAID, *(f"rename table number {number}" for number in range(12)))])
    write("logs/2.jsonl", [session("drop the index", task="Tidy up.")])
    server.script = lambda body: replies(practices=[1] if SAID in prompt_of(body) else [])(body)
    assert extract("--max-calls", 0).failed(5, "2 of 2", "--max-calls")
    assert [extract().json["model_calls"] for _ in range(2)] == [4, 0]
    assert extract("--offline", out="replayed").code == 0
    assert lessons(store="replayed") == lessons() == [(RULE, "held")]
    for store in ("rules", "replayed"):
        agentmem("forget", store, "logs/1.jsonl")
    assert samples.holders(tmp_path, b"makefile") == ["1.jsonl"]


def test_a_screened_turn_is_kept_when_another_call_of_its_batch_fails(extract, server, write):
    write("logs/2.jsonl", [session("drop the index", task="Tidy up.")])
    has_failed = threading.Event()

    def failing_first(body):
        if SAID in prompt_of(body):
            has_failed.set()
            return failure(400, "refused")
        has_failed.wait(10)
        return replies(practices=[])(body)

    server.script = failing_first
    assert extract().code == 4
    server.script = replies(practices=[])
    assert extract().json["model_calls"] == 1


def test_a_local_model_reads_each_turn_in_one_call(agentmem, write, tmp_path):
    write("logs/1.jsonl", [session(SAID, "now rename the table")])
    model = tiny.save_model(tmp_path / "long", context=4096)
    extract = ["extract-guidelines", "logs", "--out", "rules", "--model", model, "--merge", "words", "--json"]
    assert agentmem(*extract, "--dry-run").json["estimated_calls"] == 2
    assert agentmem(*extract, "--max-calls", 1).failed(5, "--max-calls")
    assert agentmem(*extract, "--max-calls", 1).json["model_calls"] == 1
