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
from tests.chats import DOG, talk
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
    assert DOG in memory.context(messages(), "ana")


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
