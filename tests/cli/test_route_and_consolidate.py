"""Routing and consolidating on a tiny model that was taught some facts."""

import json
import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch

from agentmem import consolidate
from agentmem import route as route_facts
from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.facts.answerer import Answerer
from agentmem_compilers.facts.routing import judge
from agentmem_compilers.models.hub import locate
from agentmem_compilers.progress import Step
from agentmem_stores.facts.forgetting import forget_facts
from agentmem_stores.facts.ledger import FactStore
from tests import samples
from tests.facts import KNOWN, UNKNOWN, capital

RECIPE = {"min_steps": 160, "learning_rate": 0.005, "max_harm": 100}
FLAGS = [part for name, value in RECIPE.items() for part in (f"--{name.replace('_', '-')}", value)]
BRIEF = RECIPE | {"min_steps": 4}  # for a round whose adapter need not learn anything
NEW = UNKNOWN[:6]
PRIVATE = capital("Xy", "Lima", scope="acme")


def ids(ledger, place):
    return {id for id, story in ledger.items() if story["place"] == place}


@pytest.fixture(scope="module")
def stores(once, models, schooled):
    """A folder with the stores `routed` and `trained`, and the counts of the round that trained the second."""

    def fill(folder):
        source = samples.write(folder / "facts.jsonl", [*(fact | {"scope": "*"} for fact in (*KNOWN, *NEW)), PRIVATE])
        route_facts(source, out=folder / "routed", model=schooled, encoder=models / "encoder")
        shutil.copytree(folder / "routed", folder / "trained")
        result = consolidate(folder / "trained", **RECIPE)
        (folder / "round.json").write_text(json.dumps({"trained": result.trained, "evicted": result.evicted}))

    return once("fact-stores", fill)


@pytest.fixture
def routed(stores):
    shutil.copytree(stores / "routed", "facts")


@pytest.fixture
def consolidated(stores):
    shutil.copytree(stores / "trained", "facts")
    return json.loads((stores / "round.json").read_text())


@pytest.fixture
def ask(agentmem):
    return lambda question, *flags: agentmem("ask", question, "--facts", "facts", "--json", *flags).json


def test_only_what_the_model_lacks_is_stored(routed, route, ledger, agentmem):
    assert ids(ledger(), "known") == {record["id"] for record in KNOWN}
    assert ids(ledger(), "stored") == {record["id"] for record in (*NEW, PRIVATE)}
    assert "answered 3 of 3" in agentmem("inspect", "facts", "--fact", KNOWN[0]["id"]).out
    longer = KNOWN[1] | {"id": "longer", "text": KNOWN[1]["text"] + " Its mayor is Quill."}
    route([KNOWN[0] | {"scope": "acme", "id": "mine"}])
    route([longer, {"id": "bare", "text": "Hello there."}])
    assert {"mine", "longer", "bare"} <= ids(ledger(), "stored")


def test_an_update_that_the_model_believes_still_ends_the_old_fact(route, schooled, searchable):
    route([capital(KNOWN[0]["id"], "Lima", id="old")], "--model", schooled)
    assert route([KNOWN[0]]).json["write_update"] == 1
    assert searchable() == [KNOWN[0]["text"]]


@pytest.mark.parametrize("small", ["model", None])
def test_a_router_takes_over_and_is_audited(route, schooled, models, ledger, small):
    mixed = [record for pair in zip(KNOWN, UNKNOWN, strict=False) for record in pair]
    flags = ["--model", schooled, "--min-labels", 16, *(["--small", models / small] if small else [])]
    result = route(mixed, *flags, "--audit", 0.25, "--escalation-penalty", 0, "--storage-penalty", 0.3).json
    routed = [story for story in ledger().values() if story["decided_by"] in ("small", "large")]
    assert (result["probed"], result["audited"] + len(routed)) == (20, 12)
    assert result["audited"] and bool(result["escalated"]) == bool(small)
    by_large = [story for story in routed if story["decided_by"] == "large"]
    assert by_large and all(
        (story["place"] == "known") == (story["id"] in {k["id"] for k in KNOWN}) for story in by_large
    )
    assert route(UNKNOWN[16:], "--min-labels", 16, "--audit", 0, "--retain", 1).json["probed"] == 0


def test_the_default_router_screens_facts_and_audits_only_those_that_it_drops(route, schooled, ledger):
    mixed = [record for pair in zip(KNOWN, UNKNOWN, strict=False) for record in pair]
    result = route(mixed, "--model", schooled, "--min-labels", 16, "--retain", 0.9, "--audit", 1).json
    later = {id: story for id, story in ledger().items() if story["decided_by"] != "probe"}
    assert len(later) == 12 and result["audited"] == len(ids(later, "known")) > 0
    assert ids(later, "known") <= {record["id"] for record in KNOWN}
    assert {story["decided_by"] for story in later.values()} <= {"screen", "large", "audit"}
    assert route(UNKNOWN[16:], "--router", "likelihood", "--escalation-penalty", 0).failed(2, "--router learned")


def test_a_store_keeps_its_router_and_one_that_records_none_keeps_the_learned_one(route, schooled):
    def router_after(records, *flags):
        assert route(records, "--model", schooled, *flags).code == 0
        with FactStore(Path("facts")) as store:
            return store.router

    assert [router_after(UNKNOWN[:1], "--router", "learned"), router_after(UNKNOWN[1:2])] == ["learned"] * 2
    assert [router_after(UNKNOWN[2:3], "--router", "likelihood"), router_after(UNKNOWN[3:4])] == ["likelihood"] * 2
    with closing(sqlite3.connect("facts/store.sqlite")) as database, database:
        database.execute("DELETE FROM settings WHERE name = 'router'")
    assert router_after(UNKNOWN[4:5]) == "learned"


def test_another_model_is_refused_until_the_store_migrates(consolidated, route, agentmem, models, ledger, tmp_path):
    other = ["--model", models / "other"]
    assert route(UNKNOWN[-1:], *other).failed(2, "schooled", "other", "migrate")
    assert agentmem("ask", "x", "--facts", "facts", *other).failed(2, "migrate")
    assert agentmem("consolidate", "facts", *other).failed(2, "migrate")
    assert agentmem("migrate", "facts", "--model", models / "encoder").code == 4
    assert agentmem("inspect", "facts", "--json").json["version"] == 1
    result = agentmem("migrate", "facts", *other, "--json").json
    assert result["stored"] == result["ledger"] == len(KNOWN) + len(NEW) + 1
    assert not list(tmp_path.glob("facts/adapters/[0-9]*"))
    assert agentmem("verify", "facts", *other).code == 0


def test_a_fact_leaves_only_if_it_is_answered_in_an_untrained_wording(consolidated, ledger, ask, agentmem, write):
    facts = ledger()
    assert consolidated["trained"] == len(NEW) and consolidated["evicted"] == len(ids(facts, "trained")) > 0
    for record in (*KNOWN, *NEW):
        if facts[record["id"]]["place"] != "stored":
            asked = facts[record["id"]]["probe"]["held_out"] or record["question"]
            assert record["answers"][0] in ask(asked, "--fact-floor", 1)["answer"]
    assert all(facts[record["id"]]["probe"]["held_out"] == record["paraphrases"][-1] for record in NEW)
    assert facts["Xy"]["place"] == "stored" and not facts["Xy"]["probe"]
    assert agentmem("consolidate", "facts", "--json").json["status"] == "unchanged"
    write("q.jsonl", [record for record in NEW if record["id"] in ids(facts, "trained")])
    scores = agentmem("eval", "--input", "q.jsonl", "--facts", "facts", "--fact-floor", 1, "--json").json["conditions"]
    assert {name: condition["score"] for name, condition in scores.items()} == {
        "none": 0,
        "text": 0,
        "memory": 1,
        "wrong": 0,
    }


def test_a_trained_fact_comes_back_only_for_a_question_that_it_matches_best(consolidated, ledger, ask, agentmem):
    trained = [record for record in NEW if ledger()[record["id"]]["place"] == "trained"]
    for record in trained:
        assert ask(record["text"], "--max-new-tokens", 1)["facts"][0] == record["id"]
        assert agentmem("search", "facts", record["text"], "--json").json["hits"][0]["id"] == record["id"]
    shown = ask(KNOWN[0]["text"], "--fact-floor", 0, "--max-facts", 50, "--max-new-tokens", 1)["facts"]
    assert {record["id"] for record in trained} - set(shown)


def test_peft_loads_the_adapter_and_agrees(consolidated, schooled, ask, ledger):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    record = next(record for record in NEW if ledger()[record["id"]]["place"] == "trained")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(schooled), "facts/adapters/1")
    turns = [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "content": record["question"]},
    ]
    prompt = (tokenizer := AutoTokenizer.from_pretrained(schooled)).apply_chat_template(
        turns, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        reply = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    ours = ask(record["question"], "--fact-floor", 1, "--max-new-tokens", 24)["answer"]
    assert tokenizer.decode(reply, skip_special_tokens=True) == ours
    assert record["answers"][0] in ours


def test_what_training_breaks_comes_back(routed, agentmem, ledger):
    violent = ["--learning-rate", 1, "--min-steps", 4, "--max-harm", 1000]
    result = agentmem("consolidate", "facts", *violent, "--json").json
    assert (result["evicted"], result["restored"]) == (0, len(KNOWN))
    assert "broke" in ledger()[KNOWN[0]["id"]]["reason"]


def test_facts_that_cannot_be_probed_are_tried_once(route, agentmem, schooled):
    route(["Hello there."], "--model", schooled)
    assert agentmem("consolidate", "facts", "--check").code == 3
    result = agentmem("consolidate", "facts", "--json").json
    assert (result["unprobed"], result["stored"], result["version"]) == (1, 1, 0)
    assert agentmem("consolidate", "facts", "--check").code == 0


def test_the_named_model_is_the_stores_even_if_no_fact_was_probed(route, schooled):
    route(["Hello there."], "--model", schooled)
    with FactStore(Path("facts")) as store:
        assert store.model()[0] == locate(str(schooled)).identity


def test_a_harmful_round_is_refused(routed, agentmem, contents, tmp_path):
    before = agentmem("inspect", "facts", "--ids", "--json").json
    assert agentmem("consolidate", "facts", "--min-steps", 4, "--learning-rate", 0.1).failed(3, "--max-harm")
    assert agentmem("inspect", "facts", "--ids", "--json").json == before
    assert not list(tmp_path.glob("facts/adapters/[0-9]*"))


def spill_for(monkeypatch, records):
    """The adapter gives these facts' answers to every other question about their subjects."""
    write = Answerer.write

    def spilling(answerer, requests, stage=None):
        if stage != "asking other questions":
            return write(answerer, requests, stage)
        return [" ".join(one["answers"][0] for one in records if one["id"] in asked.question) for asked in requests]

    monkeypatch.setattr(Answerer, "write", spilling)


def test_a_round_that_spills_is_refused(routed, agentmem, ledger, monkeypatch):
    before, brief = ledger(), ["--min-steps", 4, "--max-harm", 100]
    spill_for(monkeypatch, NEW)
    assert agentmem("consolidate", "facts", *brief).failed(3, "--max-spill", "unchanged")
    assert ledger() == before
    assert agentmem("consolidate", "facts", *brief, "--max-spill", 1, "--json").json["spill"] == 1


def test_an_earlier_fact_that_spills_becomes_searchable_at_the_next_round(consolidated, route, ledger, monkeypatch):
    spilling, *clean = (record for record in NEW if ledger()[record["id"]]["place"] == "trained")
    route(UNKNOWN[6:7])
    spill_for(monkeypatch, [spilling])
    consolidate("facts", **BRIEF | {"learning_rate": 1e-7})
    facts = ledger()
    assert facts[spilling["id"]]["place"] == "stored" and "also gives its answer" in facts[spilling["id"]]["reason"]
    assert clean and {facts[record["id"]]["place"] for record in clean} == {"trained"}


def test_rounds_accumulate_and_roll_back(consolidated, route, agentmem, ledger, ask):
    first = ledger()
    learned = next(record for record in NEW if first[record["id"]]["place"] == "trained")
    route([learned | {"id": "echo"}, *UNKNOWN[6:8]])
    second = ledger()
    assert second["echo"]["label"] == "non-write" and ids(second, "stored") > ids(first, "stored")
    assert agentmem("consolidate", "facts", *FLAGS, "--json").json["version"] == 2
    assert learned["answers"][0] in ask(learned["question"], "--fact-floor", 1)["answer"]
    assert agentmem("rollback", "facts", "--json").json["version"] == 1
    assert ids(ledger(), "stored") == ids(second, "stored")
    assert agentmem("rollback", "facts", "--json").json["version"] == 0
    assert ids(ledger(), "known") == {record["id"] for record in KNOWN}
    assert "echo" in ids(ledger(), "stored")
    assert agentmem("rollback", "facts").failed(2, "no consolidation")


def test_a_sentence_that_code_cannot_read_is_asked_the_trained_facts_question(consolidated, route, ledger, monkeypatch):
    monkeypatch.setattr(judge, "_ECHO_LIKENESS", -1)  # a random encoder cannot tell which facts are close
    texts = {record["id"]: f"{record['id']} capital {record['answers'][0]}." for record in NEW}
    route(
        [{"id": f"again {id}", "text": text} for id, text in texts.items()] + [{"id": "bare", "text": "Hello there."}]
    )
    facts = ledger()
    asked = {id: facts[f"again {id}"]["probe"] for id in texts if facts[f"again {id}"]["probe"]}
    assert asked and all(probe["questions"] == facts[id]["probe"]["questions"][:1] for id, probe in asked.items())
    assert (facts["bare"]["place"], facts["bare"]["decided_by"]) == ("stored", "rule")


def test_an_update_to_a_fact_in_the_weights_is_retrieved(raw_cosines, consolidated, route, ledger, ask):
    land = min(ids(ledger(), "trained"))
    assert route([capital(land, "Oslo", id="newer")]).json["superseded"] == 1
    assert ask(f"What is the capital of {land}?")["facts"] == ["newer"]
    assert ask(f"What is the capital of {land}?", "--as-of", "2001")["facts"] == [land]


def test_a_fact_that_has_left_its_file_is_ended_and_the_adapter_stays(consolidated, agentmem, write, ledger, ask):
    def route(records):
        return agentmem("route", write("all.jsonl", records), "--out", "facts", "--json").json

    route(NEW)
    with closing(sqlite3.connect("facts/store.sqlite")) as database, database:
        database.execute("DELETE FROM routed WHERE origin != '../all.jsonl'")  # the sample's own source is elsewhere
    gone, kept, *_ = (record for record in NEW if ledger()[record["id"]]["place"] == "trained")
    assert route([record for record in NEW if record != gone])["ended"] == 1
    assert ledger()[gone["id"]]["place"] == "ended" and agentmem("inspect", "facts", "--json").json["version"] == 1
    assert kept["answers"][0] in ask(kept["question"], "--fact-floor", 1)["answer"]


def test_weights_that_hold_a_forgotten_fact_are_never_used_again(consolidated, agentmem, ledger, tmp_path):
    gone, kept, *_ = (record for record in NEW if ledger()[record["id"]]["place"] == "trained")
    old_weights = (tmp_path / "facts/adapters/1/adapter_model.safetensors").read_bytes()
    with open_agent(AgentOptions(facts=Path("facts"))) as agent:
        assert gone["answers"][0] in agent.ask(gone["question"]).text
        assert "deleted the adapter" in agentmem("forget", "facts", gone["id"]).err
        assert gone["answers"][0] not in agent.ask(gone["question"]).text
        assert agent.ask(kept["question"]).sources == (kept["id"],)
    assert not samples.holders(tmp_path, old_weights[-64:]) and agentmem("consolidate", "facts", "--check").code == 3
    assert consolidate("facts", **BRIEF).trained >= len(NEW) - 1
    assert agentmem("rollback", "facts", "--json").json["version"] == 0
    assert not samples.holders(tmp_path, f"of {gone['id']}".encode())
    assert ids(ledger(), "stored") == {record["id"] for record in (*NEW, PRIVATE)} - {gone["id"]}


def test_a_damaged_adapter_is_named_and_can_be_left_behind(consolidated, agentmem, tmp_path):
    (tmp_path / "facts/adapters/1/adapter_model.safetensors").write_bytes(b"x")
    assert agentmem("verify", "facts").failed(2, "adapters/1", "rollback")
    assert agentmem("ask", "x", "--facts", "facts").failed(2, "adapters/1")
    assert agentmem("rollback", "facts").code == agentmem("verify", "facts").code == 0


def test_routing_asking_and_forgetting_go_on_during_training(routed, ledger, agentmem, write):
    late, answers = write("late.jsonl", [KNOWN[0] | {"id": "late"}, UNKNOWN[-1]]), []

    starts = []

    def meanwhile():
        route_facts(late, out=Path("facts"))
        forget_facts(Path("facts"), [NEW[0]["id"]])
        with open_agent(AgentOptions(facts=Path("facts"))) as agent:
            answers.append(agent.ask(UNKNOWN[-1]["question"]).sources)

    def progress(event):
        if event == Step("training", 1, getattr(event, "total", 0)):
            starts.append(event)
        if len(starts) == 1 and not answers:
            (other := threading.Thread(target=meanwhile, daemon=True)).start()
            other.join(120)

    result = consolidate(Path("facts"), **BRIEF, progress=progress)
    assert answers == [(UNKNOWN[-1]["id"],)]
    assert result.examined == len(KNOWN) + 1 and NEW[0]["id"] not in ledger()
    assert len(starts) == 2 and result.trained == len(NEW)  # the round began again, with the late fact for the lost one
    assert not samples.holders(Path("cache"), NEW[0]["text"].encode())


def test_an_open_agent_follows_a_rollback(consolidated, ledger, agentmem):
    record = next(record for record in NEW if ledger()[record["id"]]["place"] == "trained")
    with open_agent(AgentOptions(facts=Path("facts"))) as agent:
        assert record["answers"][0] in agent.ask(record["question"]).text
        agentmem("rollback", "facts")
        assert agent.ask(record["question"]).sources == (record["id"],)
        assert KNOWN[0]["answers"][0] in agent.ask(KNOWN[0]["question"]).text


@pytest.mark.parametrize("job", ["route", "consolidate"])
def test_a_stop_at_any_write_loses_no_fact(stores, agentmem, ledger, write, monkeypatch, job):
    """Each file that reaches the disk, and each commit, is a place to die."""
    from agentmem_stores.collection.database import Database

    source, left = write("more.jsonl", [KNOWN[0] | {"id": "twin"}, *UNKNOWN[-2:]]), [0]
    run = {
        "route": lambda: route_facts(source, out=Path("facts")),
        "consolidate": lambda: consolidate(Path("facts"), **RECIPE),
    }[job]

    def dying(original, counts=lambda *_: True):
        def call(*arguments):
            left[0] -= bool(counts(*arguments))
            if left[0] == 0:
                left[0] = -1
                raise KeyboardInterrupt
            return original(*arguments)

        return call

    monkeypatch.setattr(Path, "replace", dying(Path.replace, lambda _, target: "facts" in Path(target).parts))
    monkeypatch.setattr(Database, "set", dying(Database.set))
    for stop in range(1, 50):
        shutil.rmtree("facts", ignore_errors=True)
        shutil.copytree(stores / "routed", "facts")
        left[0] = stop
        try:
            run()
            break
        except KeyboardInterrupt:
            assert agentmem("verify", "facts").code == 0
            trained = ids(ledger(), "trained")
            assert {record["id"] for record in NEW} <= ids(ledger(), "stored") | trained
            assert not trained or Path("facts/adapters/1").exists()
    assert 3 < stop < 49
    left[0] = -1
    assert ledger()["twin"]["place"] == "known" if job == "route" else ids(ledger(), "trained")
