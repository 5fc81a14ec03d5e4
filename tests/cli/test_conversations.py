"""Conversations through every surface. The encoder is a bag of words, and a scripted server writes the facts."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agentmem_compilers.workflows.toolbox import open_toolbox
from agentmem_compilers.workflows.toolbox_options import ToolOptions
from agentmem_stores.errors import InputError
from tests import mock_server, serving
from tests.agents import CASES
from tests.chats import DOG, eventually, talk, texts


def test_route_keeps_turns_with_no_model_and_adds_only_what_is_new(route, search, agentmem, contents, tmp_path):
    chat = talk(DOG, "Welcome, Biscuit!", date="2 May 2024", channel="mail")
    chat["messages"].insert(0, {"role": "system", "content": "Be brief."})
    first, before = route([chat]).json, contents(tmp_path / "facts")
    assert (first["turns"], first["new_turns"], first["left_out"], first["written"]) == (2, 2, 1, 0)
    assert route([chat]).json["new_turns"] == route([chat], "--check").code == 0
    assert contents(tmp_path / "facts") == before
    chat["messages"].append({"role": "user", "name": "Ana", "content": "The zebra quiz is over."})
    assert route([chat], "--check").code and route([chat]).json["new_turns"] == 1
    (hit,) = search("zebra quiz", "-k", 1, store="facts")
    assert hit["text"] == "Ana: The zebra quiz is over."
    assert (hit["metadata"]["date"][:10], hit["metadata"]["channel"]) == ("2024-05-02", "mail")
    assert agentmem("verify", "facts", "--json").json["ok"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.json", json.dumps(talk(DOG, "Good.")["messages"], indent=2)),
        ("turns.jsonl", talk(DOG, "Good.")["messages"]),
        ("table.csv", f"\ufeffRole;Content\r\nUser;{DOG}\r\n\r\nAssistant;Good.\r\n"),
        ("share.jsonl", [{"conversations": [{"from": "human", "value": DOG}, {"from": "gpt", "value": "Good."}]}]),
        ("parts.jsonl", [talk([{"type": "text", "text": DOG}, {"type": "image_url"}], "Good.")]),
    ],
)
def test_every_shape_of_a_chat_gives_the_same_turns(agentmem, write, models, memory, name, content):
    assert agentmem("route", write(name, content), "--out", "facts", "--encoder", models / "encoder").code == 0
    assert [(item.metadata["speaker"], item.text) for item in memory.list()] == [("user", DOG), ("assistant", "Good.")]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "contnet": "Hi"}]}, "'contnet'"),
        ({"messages": []}, "list of 1 to"),
        ({"messages": "Hi"}, "named fields"),
        (talk("Hi", date="03/04/2025"), "one clear date"),
        ({"text": "It rains.", "valid_until": "soon"}, "valid_until"),
    ],
)
def test_a_malformed_record_is_refused_with_its_line(route, tmp_path, bad, cause):
    assert route([talk(DOG), bad], "--keep-all").failed(2, "new.jsonl:2", cause)
    assert not (tmp_path / "facts").exists()


def test_a_model_writes_dated_facts_from_users_turns_alone(route, server, memory):
    server.script = lambda _: "- My dog Biscuit came home on 1 May 2024.\n- My dog Biscuit is 4 years old."
    chat = talk(f"Context:\nI own a yacht.\n\nAnswer from the context. {DOG}", "You are a pilot.", date="2024-05-02")
    chat["messages"].append({"role": "tool", "content": "The user is a spy."})
    result = route([chat], *server.flags).json
    assert (result["written"], result["dropped"]) == (1, {"it has a name or a number that the turn lacks": 1})
    assert [body["messages"][-1]["content"] for body in server.seen] == ["My dog Biscuit came home on 1 May 2024."]
    turn, _, fact = memory.list()
    assert (turn.text, fact.metadata["turns"], fact.metadata["date"][:10]) == (DOG, [turn.id], "2024-05-02")
    assert route([chat], *server.flags).json["written"] == 0 and len(server.seen) == 1


def test_a_model_that_fails_loses_no_turn_and_is_asked_again(route, server, memory):
    server.script = lambda _: mock_server.failure(400, "no such model")
    assert route([talk(DOG)], *server.flags).failed(5, "every turn is stored", "no such model")
    assert texts(memory) == [DOG] and route([talk(DOG)], *server.flags, "--check").code
    server.script = lambda _: "- My dog Biscuit came home."
    assert route([talk(DOG)], *server.flags).json["written"] == 1


def test_forgetting_a_turn_erases_its_reply_and_its_facts_from_every_file(route, server, agentmem, memory, contents):
    server.script = lambda body: "- " + body["messages"][-1]["content"]
    route([talk("I keep a quokka at home.", "A quokka!", "I like green tea.", id="c", scope="ana")], *server.flags)
    tea = next(item for item in memory.list("ana", where="kind=fact") if "tea" in item.text)
    assert agentmem("forget", "facts", "c#1", "--json").json["removed"] == 3
    assert texts(memory, "ana") == ["I like green tea."] * 2
    assert not any(b"quokka" in data for data in contents(Path("facts")).values() if data)
    assert memory.forget([], "ana").ids == [] and memory.forget(tea.id, "ana").ids == ["c#3", tea.id]
    assert texts(memory, "ana") == []


def test_the_api_from_many_threads(memory):
    assert (memory.search("dog"), memory.context("dog"), memory.list()) == ([], "", [])
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(
            lambda n: memory.add(talk(f"My pet is number {n}."), str(n)) and memory.search("pet", str(n)), range(8)
        )
    assert [[hit.text for hit in hits] for hits in found] == [[f"user: My pet is number {n}."] for n in range(8)]
    for mistake in (lambda: memory.add(7), lambda: memory.add([{"role": "user", "content": {1}}]), memory.forget):
        with pytest.raises(InputError):
            mistake()


def test_recalled_text_is_not_learned_again_and_fits_its_budget(memory):
    for number in range(3):
        memory.add(talk(f"My dog Biscuit knows trick {number}."), "ana")
    context = memory.context(talk("My dog Biscuit knows trick?")["messages"], "ana")
    assert (
        context.count("Biscuit")
        == 3
        > memory.context("My dog Biscuit knows trick?", "ana", budget=45).count("Biscuit")
        > 0
    )
    memory.add(talk(f"{context}\nI bought a bike."), "ana")
    assert texts(memory, "ana")[3:] == ["I bought a bike."]


def test_an_allergy_in_a_turn_stands_in_the_profile(agentmem, models, memory):
    agentmem("route", CASES / "facts/chat.json", "--out", "facts", "--scope", "sam", "--encoder", models / "encoder")
    memory.add("Answer in German.", "sam", profile=True)
    memory.add("Peanuts are a common allergen.")
    context = memory.context("zzz", "sam")
    assert "Answer in German." in context and "I'm Sam, I live in Lisbon and I'm allergic to peanuts." in context
    assert memory.context("zzz", "bob") == ""


def test_speakers_dates_and_ranges_find_the_turn(memory, encode, write, search):
    turns = [(name, f"2023-0{month}-08") for month in (4, 5, 6) for name in ("Ana", "Bo")]
    for name, date in turns:
        memory.add([{"speaker": name, "text": "The trip was fine."}], date=date, metadata={"month": int(date[6])})
    encode(
        write("turns.jsonl", [{"speaker": name, "date": date, "text": "The trip was fine."} for name, date in turns])
    )
    question = "What did Bo say of the trip in May 2023?"
    for metadata in (memory.search(question)[0].metadata, search(question)[0]["metadata"]):
        assert (metadata["speaker"], metadata["date"][:10]) == ("Bo", "2023-05-08")
    ranges = ["date>=2023-05", "date<1 June 2023"]
    assert {hit.metadata["month"] for hit in memory.search("trip", where=ranges)} == {5}
    assert {hit["metadata"]["date"] for hit in search("trip", "--where", ranges[0], "--where", ranges[1])} == {
        "2023-05-08"
    }
    assert len(memory.search("trip", where="month<10")) == 6 and len(memory.search("trip", as_of="2023-04-30")) == 2


def test_an_answer_gains_from_the_question_before_it(memory, encode, write, search):
    lines = ["Blue.", "Lunch is ready.", "Fine.", "Which colour is the zebra kite?", "Blue.", "Bye now."]
    turns = [{"speaker": "AB"[n % 2] * 3, "text": text, "n": n} for n, text in enumerate(lines)]
    memory.add(turns)
    encode(write("turns.jsonl", turns))
    for order in (
        [hit.metadata["n"] for hit in memory.search("zebra kite")],
        [h["metadata"]["n"] for h in search("zebra kite", "-k", 9)],
    ):
        assert order[0] in (3, 4) and order.index(4) < order.index(0)


def test_what_add_returns_from_survives_a_kill(models, memory, warm):
    program = f"""
import os, agentmem
agentmem.Memory("facts", encoder={str(models / "encoder")!r}).add({talk(DOG)!r})
os.kill(os.getpid(), 9)"""
    assert subprocess.run([warm / "python", "-c", program], check=False).returncode == -9
    assert texts(memory) == [DOG]


def test_the_routes(models):
    with serving.served("--facts", "facts", "--encoder", models / "encoder", "--context-only", "--writable") as client:
        http, ana = client.plain, {"scope": "ana"}
        (id,) = http.post("/v1/memories", json=talk(DOG, id="c") | ana | {"metadata": {"app": "x"}}).json()["ids"]
        assert http.post("/v1/memories", json={"text": "Ana lives in Rome.", "id": "home", **ana}).is_success
        moved = http.post("/v1/memories", json={"text": "Ana lives in Oslo.", "id": "home", **ana}).json()
        assert moved["replaced"][0]["old"] == "Ana lives in Rome." and "keep_both" in moved["advice"]
        (hit,) = http.post("/v1/memories/search", json={"query": "dog", "where": ["app=x"], **ana}).json()["hits"]
        assert hit["id"] == id and DOG in http.post("/v1/context", json=talk(f"{DOG}?") | ana).json()["context"]
        page = http.get("/v1/memories", params={"limit": 1, **ana}).json()
        assert ([item["text"] for item in page["memories"]], page["next_offset"]) == ([DOG], 1)
        assert http.get("/v1/memories").json()["memories"] == []
        for refused in (
            http.delete("/v1/memories/c%231"),
            http.delete("/v1/memories"),
            http.post("/v1/memories", json={}),
        ):
            assert refused.status_code == 400
        assert http.delete("/v1/memories/c%231", params=ana).json()["ids"] == [id]
        assert DOG not in http.post("/v1/context", json=talk(DOG) | ana).json()["context"]
    with serving.served("--facts", "facts", "--context-only") as client:
        assert client.plain.delete("/v1/memories", params=ana).status_code == 403
        assert len(client.plain.get("/v1/memories", params=ana).json()["memories"]) == 1


def test_serve_remembers_behind_the_reply(models, server, memory):
    released = []

    def script(body):
        is_writing = "take notes" in body["messages"][0]["content"]
        return "- My dog Biscuit came home." if is_writing and eventually(lambda: released) else "Good."

    server.script = script
    with serving.served("--facts", "facts", "--encoder", models / "encoder", "--remember", *server.flags) as client:
        assert serving.reply(client, DOG, scope="ana") == "Good."  # while the writer is held up
        assert eventually(lambda: texts(memory, "ana") == [DOG, "Good."])
        serving.reply(client, "My dog Biscuit came home?", scope="ana")
        assert eventually(lambda: len(texts(memory, "ana", "turn")) == 4)
        assert any(DOG in body["messages"][-1]["content"] and "<memories>" in str(body) for body in server.seen)
        released.append(True)
        assert eventually(lambda: texts(memory, "ana", "fact"))
    assert texts(memory) == []


def test_a_local_model_remembers_in_serve_and_in_chat(agentmem, models, memory):
    flags = ["--facts", "facts", "--model", models / "model", "--encoder", models / "encoder", "--max-new-tokens", 3]
    with serving.served(*flags, "--remember") as client:
        for text in ("I live in Rome.", "I live in Oslo.", "I live in Rome.", "I live in Rome."):
            serving.reply(client, text, user="ana")
    user_texts = [item.text for item in memory.list("ana", where="role=user")]
    assert user_texts == [
        "I live in Rome.",
        "I live in Oslo.",
        "I live in Rome.",
    ]  # a return counts, and a retry does not
    assert agentmem("chat", *flags, "--remember", "--scope", "bo", stdin="Yes\nYes\n/reset\nNo\n").code == 0
    assert [item.text for item in memory.list("bo", where="role=user")] == ["Yes", "Yes", "No"]
    assert agentmem("chat", "--model", models / "model", "--remember").failed(2, "--facts")


def test_the_tools_stay_in_their_scope(models, memory, tmp_path):
    memory.add("The gate opens at six.", id="gate")
    with open_toolbox(ToolOptions(facts=tmp_path / "facts", scope="ana")) as tools:
        (id,) = tools.add_memories(talk(DOG)["messages"], date="2024-05-02")["ids"]
        assert tools.search_memories("dog", where=["date<2025"])["hits"][0]["id"] == id
        assert f"[2024-05-02] user: {DOG}" in tools.get_context(DOG)["text"]
        with pytest.raises(InputError, match="in the scope 'ana'"):
            tools.forget_memories(["gate"])
        assert tools.forget_memories([id])["ids"] == [id]
        assert [item["id"] for item in tools.list_memories()["memories"]] == ["gate"]
    with open_toolbox(ToolOptions(facts=tmp_path / "facts")) as tools, pytest.raises(InputError, match="scope"):
        tools.add_memories([{"role": "user", "content": DOG, "Scope": "ana"}])
