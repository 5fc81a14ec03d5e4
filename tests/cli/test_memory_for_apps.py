"""What an app needs beside recall: one memory by its id, a user's export, an async API, and its library's messages."""

import asyncio
import json
from urllib.parse import quote

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage, messages_to_dict

from agentmem import AsyncMemory
from agentmem_compilers.workflows.toolbox import open_toolbox
from agentmem_compilers.workflows.toolbox_options import ToolOptions
from agentmem_stores.errors import InputError
from tests.chats import DOG, talk, texts
from tests.serving import served


def langchain():
    calling = AIMessage("", tool_calls=[{"name": "note", "args": {}, "id": "c"}])
    return [
        SystemMessage("Be brief."),
        HumanMessage(DOG),
        calling,
        ToolMessage("ok", tool_call_id="c"),
        AIMessage("Good."),
    ]


def agents_sdk():
    return [
        {"role": "user", "content": DOG},
        {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "c", "name": "note", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "ok"},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Good.", "annotations": []}],
        },
    ]


@pytest.mark.parametrize("messages", [langchain, lambda: messages_to_dict(langchain()), agents_sdk])
def test_a_librarys_messages_are_read_as_they_are_and_once(memory, messages):
    added = memory.add(messages(), "ana")
    assert (added.new_turns, added.left_out) == (2, 3) and memory.add(messages(), "ana").new_turns == 0
    assert [(item.metadata["role"], item.text) for item in memory.list("ana")] == [
        ("user", DOG),
        ("assistant", "Good."),
    ]
    assert DOG in memory.context(DOG, "ana") and memory.context(messages(), "ana") == ""  # the request holds it


def test_one_memory_and_all_of_a_user_are_the_same_on_every_surface(memory, agentmem, models, tmp_path):
    assert memory.get("home") is None and memory.export("ana")["facts"] == []
    memory.add("The home port is Kiel.", id="home")
    for town in ("Rome", "Oslo"):
        memory.add({"text": f"I live in {town}.", "subject": "I", "relation": "home"}, "ana", id="home")
    (turn,), (hidden,) = (memory.add(talk(text), scope).ids for text, scope in ((DOG, "ana"), ("A quokka.", "bo")))
    assert [memory.get("home", scope).text for scope in ("ana", "bo")] == ["I live in Oslo.", "The home port is Kiel."]
    assert memory.get(turn, "ana") == memory.list("ana")[-1] and memory.get(hidden, "ana") is memory.get(turn) is None

    exported = json.loads(json.dumps(memory.export("ana")))
    assert [(fact["text"][-5:], fact["place"]) for fact in exported["facts"]] == [
        ("Rome.", "superseded"),
        ("Oslo.", "stored"),
    ]
    assert [item["text"] for item in exported["turns"]] == [DOG]
    with pytest.raises(InputError, match="name the scope"):
        memory.export(None)
    assert agentmem("history", "facts", "--scope", "ana").json == exported and agentmem("history", "facts").failed(
        2, "--scope"
    )
    with open_toolbox(ToolOptions(facts=tmp_path / "facts", scope="ana")) as tools:
        assert json.loads(json.dumps(tools.export_memories())) == exported
        assert tools.get_memory(turn)["memory"]["text"] == DOG and tools.get_memory(hidden) == {"memory": None}
    with served("--facts", "facts", "--model", models / "model") as client:
        assert client.plain.get("/v1/export?scope=ana").json() == exported
        assert client.plain.get(f"/v1/memories/{quote(turn)}?scope=ana").json() == exported["turns"][0]
        assert [client.plain.get(f"/v1/{path}").status_code for path in ("export", f"memories/{quote(turn)}")] == [
            400,
            404,
        ]


def test_async_calls_run_together_and_leave_the_loop_free(memory):
    async def main():
        async with AsyncMemory(memory) as waiting:
            adding = asyncio.gather(*(waiting.add(talk(f"{DOG} {n}"), n) for n in range(1, 5)))
            await asyncio.sleep(0)
            assert not adding.done()
            ids = [added.ids[0] for added in await adding]
            return [(await waiting.get(id, n)).text for n, id in enumerate(ids, 1)]

    assert asyncio.run(main()) == [f"{DOG} {n}" for n in range(1, 5)]


def said(text, id="m1"):
    return {"role": "user", "content": text, "id": id}


def test_a_turn_with_the_same_id_replaces_the_old_one_with_all_that_came_from_it(memory, agentmem):
    old, new = "I am allergic to kiwis.", "I am allergic to limes."
    history = [said(old), {"role": "assistant", "content": "No kiwis, then."}, said(DOG, "m2")]
    memory.add(history, "ana", id="chat")
    assert memory.add([said(new)], "ana", id="chat").ids == ["chat#m1"]
    assert memory.add(history, "ana", id="chat").new_turns == 0  # an old history is no edit
    assert texts(memory, "ana") == [DOG, new, new]
    assert "kiwis" not in memory.context(old, "ana") + str([hit.text for hit in memory.search(old, "ana")])
    assert old in [turn["text"] for turn in memory.export("ana")["turns"]] and agentmem("verify", "facts").code == 0

    assert [memory.add([said(old)], "ana", id="chat").new_turns for _ in range(2)] == [1, 0]
    assert memory.get("chat#m1", "ana").text == old and "limes" not in memory.context(new, "ana")
    assert old in memory.context("Hello", "ana")
    memory.forget("chat#m1", "ana")
    exported = memory.export("ana")
    assert [item["text"] for item in (*exported["facts"], *exported["turns"])] == [DOG]


def test_an_id_that_one_call_repeats_replaces_nothing(memory):
    memory.add([said("One."), said("Two.")], "ana", id="chat")
    memory.add([said("One."), said("Two."), said("Three.")], "ana", id="chat")
    assert texts(memory, "ana", "turn") == ["One.", "Two.", "Three."]


def test_any_memory_is_updated_by_its_owner_alone_on_every_surface(memory, agentmem, models, tmp_path):
    assert memory.update("port", "Nothing yet.") is None
    memory.add("The home port is Kiel.", id="port")
    ids = memory.add("Ana sails.", "ana", metadata={"topic": "x"}).ids + memory.add("Ana rows.", "ana", id="row").ids
    ids += memory.add(talk("It is late.", "Indeed."), "ana").ids[::-1]
    for id in ids:
        for text in ("Bo swims.", "Cy dives.", "Bo swims."):
            updated = memory.update(id, f"{text} {len(id)} {id[-1]}", "ana")
            assert updated.id == id and updated.text.startswith(text) and updated == memory.get(id, "ana")
        assert memory.update(id, "Mine now.", "bo") is memory.update(id, "Mine now.") is None
    assert [text[:9] for text in texts(memory, "ana")] == ["The home ", *["Bo swims."] * 3]
    assert memory.get(ids[0], "ana").metadata["topic"] == "x" and memory.update("port", "Mine now.", "ana") is None
    with pytest.raises(InputError):
        memory.update(ids[-1], " ", "ana")

    with open_toolbox(ToolOptions(facts=tmp_path / "facts", scope="ana")) as tools:
        assert tools.update_memory("row", "By a tool.")["memory"]["text"] == "By a tool."
    with served("--facts", "facts", "--model", models / "model", "--writable") as client:
        paths = [f"/v1/memories/{quote(ids[-1])}?scope={scope}" for scope in ("ana", "bo")]
        assert [client.plain.put(path, json={"text": "By a PUT."}).status_code for path in paths] == [200, 404]
    assert memory.get(ids[-1], "ana").text == "By a PUT." and agentmem("verify", "facts").code == 0
    memory.forget(ids[0], "ana")
    assert "Ana sails." not in str(memory.export("ana"))


def test_exchanges_fill_the_budget_and_the_request_keeps_its_words(memory):
    for number in range(60):
        memory.add(talk(f"{DOG} It is day {number}."), "ana")
    shown = [memory.context(DOG, "ana", budget=budget).count(DOG) for budget in (100, 400, None, 4000)]
    assert 0 < shown[0] < shown[1] < shown[2] < shown[3] == 60
    held = f"{DOG} It is day 7."
    with served("--facts", "facts", "--context-only", "--context-budget", 4000) as client:
        body = talk(held, "Good.", f"A haiku: {DOG}", scope="ana")
        content = client.plain.post("/v1/context", json=body).json()["messages"][-1]["content"]
    assert content.startswith("<memories>\n") and content.endswith(f"\n</memories>\n\nA haiku: {DOG}")
    assert content.count(DOG) == 60 and held not in content
