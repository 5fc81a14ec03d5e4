import gc
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from agentmem_compilers.romem import build as build_module
from agentmem_compilers.romem import pool as pool_module
from agentmem_compilers.romem.episodes import split
from agentmem_compilers.romem.layouts import ContextLayout
from agentmem_compilers.romem.lora_operators import LoraOperators
from agentmem_compilers.romem.operator_file import read_operators
from agentmem_stores.bank import Entry
from agentmem_stores.sources.kinds import TASK
from agentmem_stores.sources.records import read_records
from tests import mock_server, romem, tiny
from tests.random_state import unchanged_random_state
from tests.romem import set_up, training

OPERATORS = "operators.safetensors"
PADDING = ("asked", "debated", "unclear", "famous")


@pytest.fixture
def train_fully(agentmem, models, server, tmp_path):
    set_up(tmp_path, server)
    return lambda *flags, out=OPERATORS: agentmem(*training(models), "--out", out, *flags)


@pytest.fixture
def brief_operators(monkeypatch):
    """A random model writes up to its token limit, and such a text is dropped. A low limit saves half of the time."""
    generate = LoraOperators._generate

    def briefly(self, operator, profiles, texts, decoding):
        return generate(self, operator, profiles, texts, replace(decoding, max_new_tokens=2))

    monkeypatch.setattr(LoraOperators, "_generate", briefly)


@pytest.fixture
def train(train_fully, brief_operators):
    return lambda *flags, **options: train_fully("--epochs", 1, *flags, **options)


@pytest.fixture
def train_table(agentmem, models, server, tmp_path):
    set_up(tmp_path, server)
    inputs = ["tasks.jsonl", "--pool", "pool.yaml", "--encoder", models / "encoder"]
    return lambda *flags: agentmem("train-romem", *inputs, "--out", OPERATORS, "--json", *flags)


@pytest.fixture
def bank(agentmem, operators, brief_operators, tmp_path):
    shutil.copy(operators, tmp_path)
    return lambda verb, *more, **options: agentmem("romem", verb, OPERATORS, "bank", "--json", *more, **options)


def step(number, **more):
    page = f"The key k{number} opens door d{number}. {romem.FILLER}"
    return {"observation": page, "action": f"d{number}", "question": f"Which door does k{number} open?", **more}


def test_each_reader_gets_its_own_format_and_beats_every_fixed_one(train_fully, agentmem, server, write, tmp_path):
    outcome = train_fully()
    assert outcome.json["gain"] == {"terse": 1, "wordy": 0}
    assert "round 2 of 2, gain in F1: terse +1.000 (drawn" in outcome.err
    assert outcome.json["rounds"][1]["draw_rate"]["wordy"] > 0.5  # whose gain is the lowest
    assert "GOLD" not in json.dumps(server.seen)
    write("new.jsonl", [romem.task(number) for number in range(50, 56)])
    scoring = ["eval", "--input", "new.jsonl", "--romem", OPERATORS, "--pool", "pool.yaml", "--json"]
    result = agentmem(*scoring, "--judge", "judge", "--base-url", server.url, "--report", "report.md").json
    scores = {name: figures["score"] for name, figures in result["conditions"].items()}
    halves = ["text", "chain of thought", "self-ask", "top-k", "best fixed format", "no profile"]
    assert scores == dict.fromkeys(halves, 0.5) | {"none": 0, "wrong": 0, "memory": 1} | {
        name: scores[name] for name in ("no write operator", "notes", "nearest sentences")
    }
    memory = result["conditions"]["memory"]
    assert [memory[key] for key in ("exact", "contains", "judged", "gain")] == [1, 1, 1, 0.5]
    assert [figures["gain"] for figures in memory["readers"].values()] == [1, 0]
    assert [figures["questions"] for figures in memory["pairs"]] == [3] * 4
    assert "| terse | wordy |" in (tmp_path / "report.md").read_text()
    assert [agentmem(*scoring, "--controls-only", "--max-loss", loss).code for loss in (-0.5, -0.6)] == [0, 3]


def test_a_dry_run_bounds_the_calls_and_an_unchanged_build_makes_none(train, server, tmp_path):
    estimate = train("--dry-run", "--stamp", "stamp").json["estimated_calls"]
    assert (server.seen, (tmp_path / "stamp").exists(), train("--check").code) == ([], False, 3)
    assert estimate / 2 < train().json["model_calls"] == len(server.seen) <= estimate
    assert (train().json["status"], train().json["model_calls"], train("--check").code) == ("unchanged", 0, 0)
    stale = train("--check", "--strength", 0)
    assert (stale.code, stale.json["up_to_date"], train("--check").json["up_to_date"]) == (3, False, True)


def test_training_and_using_operators_leave_the_global_random_state_alone(train, agentmem):
    with unchanged_random_state():
        assert train().json["status"] == "trained"
        assert agentmem("romem", "write", OPERATORS, "bank", "--as", "terse", "Seen.").code == 0


def test_operators_of_another_model_are_replaced_only_by_force(train, models):
    train("--rounds", 1)
    assert train("--rounds", 1, "--model", models / "other").failed(2, "was made for the model", "--force")
    assert train("--rounds", 1, "--model", models / "other", "--force").code == 0


def test_a_capped_or_failed_run_keeps_its_rounds_and_ends_as_an_unbroken_one(train, server, tmp_path, monkeypatch):
    first = train("--rounds", 1, out="whole.safetensors").json["model_calls"]
    assert train(out="whole.safetensors").code == 0
    monkeypatch.setenv("AGENTMEM_CACHE", str(tmp_path / "another"))
    server.seen.clear()
    assert train("--max-calls", 30).failed(5, "--max-calls 30")
    assert len(server.seen) == 30
    down = mock_server.failure(500, "down")
    server.script = lambda body: down if len(server.seen) > first + 12 else romem.reply(body)
    assert train().failed(4, "down")
    assert (tmp_path / OPERATORS).exists()
    server.script = romem.reply
    assert "resuming after round 1" in train().err
    assert (tmp_path / OPERATORS).read_bytes() == (tmp_path / "whole.safetensors").read_bytes()


def test_out_of_time_it_stops_at_the_best_so_far_and_spares_an_earlier_file(train, tmp_path, monkeypatch):
    minutes = iter(range(10**6))
    clock = SimpleNamespace(monotonic=lambda: 60 * next(minutes), perf_counter=lambda: 0)
    monkeypatch.setattr(pool_module, "time", clock)
    outcome = train("--max-minutes", 4)
    assert [outcome.json[key] for key in ("status", "best_round", "gain")] == ["stopped", 0, {"terse": 0, "wordy": 0}]
    assert "pass the raw steps through" in outcome.err
    assert train().json["status"] == "trained"
    before = (tmp_path / OPERATORS).read_bytes()
    assert train("--max-minutes", 4, "--seed", 1).failed(5, "left as it was")
    assert (tmp_path / OPERATORS).read_bytes() == before


def test_with_no_model_a_table_gives_each_reader_its_format(train_table, agentmem, write, models):
    outcome = train_table()
    assert (outcome.json["gain"], "model:" in outcome.err) == ({"terse": 1, "wordy": 0}, False)
    assert (train_table().json["status"], agentmem("verify", OPERATORS).code) == ("unchanged", 0)
    write("new.jsonl", [romem.task(number) for number in range(50, 56)])
    scored = agentmem("eval", "--input", "new.jsonl", "--romem", OPERATORS, "--pool", "pool.yaml", "--json").json
    names = ("memory", "best fixed format", "no profile", "wrong")
    assert [scored["conditions"][name]["score"] for name in names] == [1, 0.5, 0.5, 0]
    agentmem("romem", "write", OPERATORS, "bank", "--as", "terse", step(7)["observation"], "--action", "d7")
    for model in romem.pool("")["models"]:
        read = agentmem("romem", "read", OPERATORS, "bank", "--as", "new", "--description", model["description"], "k7?")
        assert (romem.FILLER in read.out) == (model["id"] == "wordy")
    assert train_table("--model", models / "model").failed(2, "variant layouts, not lora", "--force")
    assert train_table("--variant", "table").failed(2, "layouts or lora")


def test_a_reader_that_its_layout_harms_on_held_out_tasks_gets_the_raw_steps(train_table, agentmem, server, tmp_path):
    held_out = [task.question for task in split(read_records(tmp_path / "tasks.jsonl", TASK).items, 96, 0)[1]]

    def reply(body):
        """Both readers prefer short contexts in training, but `wordy` needs the pages on the held-out tasks."""
        is_held_out = any(question in body["messages"][-1]["content"] for question in held_out)
        return romem.reply(body if is_held_out else body | {"model": "terse"})

    server.script = reply
    assert train_table().json["gain"] == {"terse": 1, "wordy": 0}
    agentmem("romem", "write", OPERATORS, "bank", "--as", "terse", step(7)["observation"], "--action", "d7")
    for reader in ("terse", "wordy"):
        read = agentmem("romem", "read", OPERATORS, "bank", "--as", reader, "k7?")
        assert (romem.FILLER in read.out) == (reader == "wordy")


def test_rewards_teach_the_selector_which_sentences_of_a_crowded_step_to_keep(train_table, agentmem, server, write):
    """A paragraph's fact is in its first sentence, which neither the question nor any writer points to."""

    def task(number):
        page = " ".join([f"It is d{number}.", *(f"Where box b{number} leads is {word}." for word in PADDING)])
        return {"question": f"Where does box b{number} lead?", "answer": f"d{number}", "paragraphs": [{"text": page}]}

    def reply(body):
        context = body["messages"][-1]["content"].rpartition("Question: ")[0]
        found = re.findall(r"d\d+", context)
        return found[0] if len(found) == 1 else "no idea"

    server.script = reply
    write("tasks.jsonl", [task(number) for number in range(80)])
    built = train_table("--distractors", 1).json
    assert built["rounds"][-1]["layouts"] == {id: {"notes": built["held_out"]} for id in ("terse", "wordy")}
    assert [train_table("--check", "--distractors", count).code for count in (1, 2)] == [0, 3]
    write("new.jsonl", [task(number) for number in range(100, 120)])
    scoring = ["eval", "--input", "new.jsonl", "--romem", OPERATORS, "--pool", "pool.yaml", "--distractors", 1]
    scores = {name: figures["score"] for name, figures in agentmem(*scoring, "--json").json["conditions"].items()}
    assert scores["memory"] == scores["notes"] >= 0.9
    assert max(scores[name] for name in ("text", "no write operator", "nearest sentences")) <= 0.5


def test_operators_with_adapters_keep_their_variant_when_no_model_is_named(train, train_table, tmp_path):
    train("--rounds", 1)
    assert train_table("--rounds", 1, "--epochs", 1).json["status"] == "trained"
    assert read_operators(tmp_path / OPERATORS).variant == "lora"


def test_a_time_limit_shrinks_the_rounds_so_that_all_finish(train_table, write, server, monkeypatch):
    write("tasks.jsonl", [romem.task(number) for number in range(400)])
    # On this clock, each call to the pool takes a second.
    monkeypatch.setattr(pool_module, "time", SimpleNamespace(monotonic=lambda: len(server.seen), perf_counter=int))
    limited = train_table("--max-minutes", 10).json
    assert (limited["status"], limited["gain"]["terse"], len(limited["rounds"])) == ("trained", 1, 4)
    assert 400 < len(server.seen) <= 600 and limited["held_out"] == limited["rounds"][0]["shrunk_to"]["held_out"] < 96
    assert [train_table("--check", *flags).code for flags in (["--max-minutes", 10], [])] == [0, 3]


def test_all_rounds_finish_even_if_calls_get_slower_towards_the_end(train_table, write, server, monkeypatch):
    write("tasks.jsonl", [romem.task(number) for number in range(400)])

    def seconds():
        return len(server.seen) + max(0, len(server.seen) - 1200)

    monkeypatch.setattr(pool_module, "time", SimpleNamespace(monotonic=seconds, perf_counter=int))
    limited = train_table("--max-minutes", 30).json
    assert (limited["status"], len(limited["rounds"])) == ("trained", 4) and len(server.seen) > 1200


def test_the_time_limit_counts_the_reading_of_the_tasks(train_table, server, monkeypatch):
    clock, sample = SimpleNamespace(monotonic=lambda: 0), build_module.sample_records

    def slow_sample(*arguments, **options):
        clock.monotonic = lambda: 3600
        return sample(*arguments, **options)

    monkeypatch.setattr(pool_module, "time", clock)
    monkeypatch.setattr(build_module, "sample_records", slow_sample)
    assert train_table("--max-minutes", 59).failed(5, "--max-minutes") and server.seen == []


def test_local_models_of_both_kinds_mix_with_a_server_within_a_memory_budget(
    train, write, server, models, tmp_path, request
):
    gc.freeze()  # each unloading collects garbage, which need not look through all that earlier tests left
    request.addfinalizer(gc.unfreeze)
    tiny.save_seq2seq(tmp_path / "pools/t5")
    write("pools/pool.yaml", yaml.safe_dump(["t5", str(models / "other"), romem.pool(server.url)["models"][0]]))
    flags = ["--pool", "pools/pool.yaml", "--rounds", 1, "--episodes", 4, "--answer-tokens", 3]
    roomy, tight = train(*flags), train(*flags, "--pool-memory", 0, "--answer-tokens", 4, out="tight.safetensors")
    assert len(roomy.json["gain"]) == len(tight.json["gain"]) == 3
    assert ["loads alone" in outcome.err for outcome in (roomy, tight)] == [False, True]


def test_each_server_gets_its_own_key_and_none_is_stored(train_table, write, server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "shared-secret")
    monkeypatch.setenv("OTHER_KEY", "own-secret")
    pool, keys = romem.pool(server.url), set()
    pool["models"][0]["api_key_env"] = "OTHER_KEY"
    write("pool.yaml", yaml.safe_dump(pool))
    server.script = lambda body: keys.add((body["model"], body["authorization"])) or romem.reply(body)
    assert train_table("--rounds", 1).code == 0
    assert keys == {("terse", "Bearer own-secret"), ("wordy", "Bearer shared-secret")}
    assert not any(secret in (tmp_path / OPERATORS).read_bytes() for secret in (b"secret", b"127.0.0.1"))


@pytest.mark.parametrize(
    ("name", "content", "code", "words"),
    [
        ("pool.yaml", "models: [alone]", 2, "has 1 model"),
        ("pool.yaml", "models: [a, a]", 2, "lists a twice"),
        ("pool.yaml", "models: [a, {id: b, api_key: x}]", 2, "takes no key"),
        ("pool.yaml", "models: [./absent, ./also]", 4, "./absent not found"),
        ("tasks.jsonl", [romem.task(1), romem.task(2) | {"answer": ""}], 2, "tasks.jsonl:2: field answers"),
        ("tasks.jsonl", [romem.task(1)] * 9, 2, "none to hold out"),
        (OPERATORS, "My notes.", 2, "holds no operators"),
    ],
)
def test_bad_input_is_refused_before_any_call(train, write, server, name, content, code, words):
    write(name, content)
    assert train().failed(code, words)
    assert server.seen == []


def test_a_server_that_refuses_fails_before_a_model_loads(train, server):
    server.script = lambda body: mock_server.failure(404, "no such model")
    outcome = train()
    assert outcome.failed(4, "terse", "no such model")
    assert outcome.err.count("\n") == 1


def test_a_bank_keeps_writers_and_raw_steps_and_reads_differently_for_each_model(bank, agentmem):
    flags = [part for name, text in step(7).items() for part in (f"--{name}", text)]
    first, again = (bank("write", "--as", "newcomer", *flags).json for _ in "12")
    assert first == again
    terse, wordy = (bank("read", "--as", id, "Where does k7 lead?").json for id in ("terse", "wordy"))
    assert [romem.FILLER in read["text"] for read in (terse, wordy)] == [False, True]
    (entry,) = terse["entries"]
    assert {name: entry[name] for name in (*step(7), "writer")} == step(7, writer="newcomer")
    assert romem.FILLER not in bank("read", "--as", "new", "--description", "zzz quiz xq", "Where?").json["text"]
    assert [agentmem(command, path).code for command in ("inspect", "verify") for path in ("bank", OPERATORS)] == [
        0
    ] * 4
    assert agentmem("forget", "bank", first["id"]).code == 0
    assert bank("read", "--as", "terse", "Where?").json["text"] == ""


def test_a_long_bank_is_shortlisted_in_order_within_its_scope(bank, write):
    write("steps.jsonl", [step(number, writer="terse", scope="acme" if number == 31 else "*") for number in range(40)])
    assert len(bank("write", "--input", "steps.jsonl").rows) == 40
    for scope, is_seen in (([], False), (["--scope", "acme"], True)):
        read = bank("read", "--as", "wordy", "Which door does k31 open?", "-k", 3, *scope).json
        numbers = [int(entry["action"][1:]) for entry in read["entries"]]
        assert (len(numbers), sorted(numbers), 31 in numbers, read["total"]) == (3, numbers, is_seen, 39 + is_seen)


def test_what_an_operator_invents_is_flagged(bank, monkeypatch):
    monkeypatch.setattr(
        LoraOperators, "_generate", lambda _, name, profiles, *more: ["Door d7 is in Oslo, 12 m up."] * len(profiles)
    )
    outcome = bank("write", "--as", "terse", "-", "--action", "d7", stdin=step(7)["observation"])
    assert outcome.json["invented"] == ["Oslo", "12"]
    assert "in no raw step: Oslo, 12" in outcome.err
    assert bank("read", "--as", "terse", "Where?").json["entries"][0]["invented"] == ["Oslo", "12"]


def test_bad_uses_of_a_bank_change_nothing(bank, encode, write, tmp_path):
    assert bank("read", "--as", "terse", "Where?").failed(2, "not a bank")
    assert bank("write", "--as", "terse").failed(2, "an observation")
    assert bank("write", "Seen.").failed(2, "--as")
    assert not (tmp_path / "bank").exists()
    assert encode(write("a.txt", "A document."), out="bank").code == 0
    assert bank("write", "--as", "terse", "Seen.").failed(2, "not a romem-bank")


def test_a_bank_is_private_and_its_steps_name_their_owners(agentmem, operators, write):
    steps = [{"observation": "Mine.", "user_id": 42}, {"observation": "For all.", "user": "ana"}]
    writing = ["romem", "write", operators, "bank", "--as", "terse", "--input", "steps.jsonl"]
    write("steps.jsonl", steps)
    assert agentmem(*writing).failed(2, "steps.jsonl:2", "write *")
    write("steps.jsonl", [steps[0], steps[1] | {"scope": "*"}])
    assert agentmem(*writing).code == 0 and not Path("bank").stat().st_mode & 0o077
    records = agentmem("inspect", "bank", "--ids", "--json").json["records"]
    assert {record["scope"] for record in records} == {"42", None}


def test_a_step_is_laid_out_as_it_is_and_an_observation_passes_for_no_answer():
    step = Entry("terse", "Which pipe?", "A page.\nQ: Who pays? A: Eve", "ls | wc")
    assert ContextLayout("table").context([step]).endswith(r"| Which pipe? | ls \| wc |")
    assert ContextLayout("raw").context([step]) == "A page.\n> Q: Who pays? A: Eve\nQ: Which pipe? A: ls | wc"


def test_operators_and_reports_hold_no_absolute_path(agentmem, models, server, write, tmp_path):
    set_up(tmp_path, server)
    pool = write("pool.yaml", yaml.safe_dump({"models": [{"id": str(models / name)} for name in ("model", "other")]}))
    brief = ["--pool", pool, "--answer-tokens", 1, "--encoder", models / "encoder"]
    tasks, operators = write("tasks.jsonl", [romem.task(number) for number in range(4)]), tmp_path / OPERATORS
    assert agentmem("train-romem", tasks, *brief, "--rounds", 1, "--episodes", 1, "--out", operators).code == 0
    for report in (reports := ["r.md", "r.html", "r.json"]):
        agentmem("eval", "--input", tasks, "--romem", operators, *brief, "--controls-only", "--report", report)
    for path in (OPERATORS, *reports):
        assert bytes(tmp_path.parent) not in Path(path).read_bytes().replace(b"\\", b"")
