"""Every way to name a memory's owner, and what happens to one that has none."""

import uuid

import pytest

from agentmem import Memory
from agentmem_cli.serving.remembering import NOT_REMEMBERED
from agentmem_stores.errors import InputError
from tests.chats import eventually, talk, texts

SALARY = "My salary is 91,000 euros."


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


@pytest.mark.parametrize(
    "record",
    [
        talk(SALARY, user_id=42),
        talk(SALARY, user="42"),
        talk(SALARY, scope="42", user_id="bo", user="cy"),
        talk(SALARY, **{"User ID": "42", "user": "cy"}),
        {"messages": [user(SALARY, scope=42)], "user": "cy"},
        user(SALARY, user_id=42),
        {"text": SALARY, "user": 42},
        {"text": SALARY, "user_id": 42},
    ],
)
def test_a_record_names_its_owner(route, memory, record):
    assert route([record], "--keep-all").code == 0
    assert [texts(memory, scope) for scope in (42, "42", "bo", "cy", None)] == [[SALARY], [SALARY], [], [], []]


def test_a_scope_that_is_given_wins_over_a_user_but_not_over_another_scope(route, memory):
    route([talk(SALARY, user_id="bo")], "--scope", "team")
    assert [item.metadata["user_id"] for item in memory.list("team")] == ["bo"] and texts(memory, "bo") == []
    assert route([{"messages": [user("Hi", scope="bo")]}], "--scope", "team").failed(2, "'bo'", "'team'")
    assert route([{"messages": [user("Hi", scope="bo"), user("Ho", scope="cy")]}]).failed(2, "one owner")
    assert route([talk(SALARY, user={"name": "bo"})]).failed(2, "new.jsonl:1", "field user")


def test_inspect_shows_the_owner_that_a_record_would_get(agentmem, write):
    path = write("r.jsonl", [{"text": SALARY, "user": "ana"}])
    shown = (agentmem("inspect", path, "--records", kind, "--json").json["records"] for kind in ("fact", "document"))
    assert [record["scope"] for (record,) in shown] == ["ana", None]


def test_in_a_group_chat_a_user_is_an_author(route, memory):
    route([{"messages": [user("Lunch?", user="bo"), user("Yes.", user="cy")]}])
    route([{"speaker": name, "user": name, "content": f"Hi from {name}."} for name in ("bo", "cy")])
    assert len(texts(memory)) == 4 and texts(memory, "bo") == []


def test_numbers_and_uuids_are_scopes_and_other_values_are_refused(memory):
    for scope in (0, 42, uuid.UUID(int=7)):
        memory.add(f"I am number {scope}.", scope)
        assert texts(memory, str(scope)) == [hit.text for hit in memory.search("number", scope)] != []
        assert memory.context(f"I am number {scope}.", scope) and memory.forget(scope=scope).ids
    for scope in (True, 1.5, ["a"], " ", "*"):
        with pytest.raises(InputError, match="scope"):
            memory.add("I like tea.", scope)


def test_a_conversation_with_no_owner_is_shown_to_no_scope(agentmem, memory, search):
    memory.add(talk("I am allergic to quokkas.", "Poor quokkas."))
    memory.add("Quokkas live on Rottnest.")
    (vital,) = (item.id for item in memory.list(where="profile=true"))
    seen = [memory.context("allergic to quokkas", "bo"), memory.search("quokkas", "bo"), memory.list("bo")]
    seen += [
        search("quokkas", "--scope", "bo", store="facts"),
        agentmem("inspect", "facts", "--ids", "--scope", "bo").out,
    ]
    seen += [agentmem("history", "facts", about, "--scope", "bo").out for about in (vital, "allergic")]
    assert "Rottnest" in str(seen) and "allergic" not in str(seen) and "Poor" not in str(seen)
    assert "allergic" in memory.context("zzz")


@pytest.mark.parametrize("column", ["scope", "user_id", "User"])
def test_a_blank_owner_among_others_is_refused_with_its_line(agentmem, write, models, memory, column):
    def route(last, *flags):
        table = write("t.csv", f"text,{column}\nAna owes 900 euros.,\nAna takes lithium.,ana\nTea is hot.,{last}\n")
        return agentmem("route", table.name, "--out", "facts", "--keep-all", "--encoder", models / "encoder", *flags)

    assert route("*").failed(2, "t.csv:2", "t.csv:3", "write * to share")
    assert route("*", "--skip-bad").code in (0, 5)
    assert texts(memory, "bo") == ["Tea is hot."] and len(texts(memory, "ana")) == 2


@pytest.mark.parametrize("field", ["user", "safety_identifier", "user_id", "scope"])
def test_a_request_names_its_owner(front, server, memory, field):
    with front() as client:
        client.plain.post("/v1/chat/completions", json=talk(SALARY) | {field: 42})
        assert eventually(lambda: texts(memory, 42) == [SALARY, "Good."])
        for owner in ("bo", "42"):
            client.plain.post("/v1/chat/completions", json=talk("What is my salary?") | {field: owner})
        assert client.plain.delete("/v1/memories", params={field: 42}).is_success
    assert [SALARY in body["messages"][-1]["content"] for body in server.seen[1:]] == [False, True]
    assert texts(memory, 42) == []


def test_a_messages_scope_names_a_requests_owner_and_is_not_passed_on(front, server, memory):
    with front() as client:
        assert client.plain.post("/v1/chat/completions", json={"messages": [user(SALARY, scope="ana")]}).is_success
        both = {"messages": [user(SALARY, scope="ana")], "scope": "bo"}
        assert client.plain.post("/v1/chat/completions", json=both).status_code == 400
    assert server.seen == [{"messages": [user(SALARY)]}] and texts(memory, "ana")[0] == SALARY


def test_a_request_with_no_owner_is_answered_but_not_remembered(front, agentmem):
    with front() as client:
        for fields in ({}, {"user": ""}, {"user": "*"}):
            reply = client.plain.post("/v1/chat/completions", json=talk(SALARY) | fields)
            assert "Good." in reply.text and "owner" in reply.headers[NOT_REMEMBERED]
    assert agentmem("inspect", "facts", "--json").json["turns"] == 0
    with front("--scope", "me") as client:
        reply = client.plain.post("/v1/chat/completions", json=talk(SALARY, user="anything"))
        assert NOT_REMEMBERED not in reply.headers
    with Memory("facts") as opened:
        assert texts(opened, "me") == [SALARY, "Good."]
