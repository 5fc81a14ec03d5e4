"""The command's MCP server, through the SDK's client."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from agentmem_compilers.workflows.toolbox import open_toolbox
from agentmem_compilers.workflows.toolbox_options import ToolOptions
from agentmem_stores.collection import reading
from tests import logs, samples


@pytest.fixture
def session(warm):
    """Runs a script, which gets a function that calls a tool, and the tools by name, against `mcp` with some flags."""

    async def main(script, *flags):
        arguments = ["mcp", *map(str, flags)]
        server = StdioServerParameters(command=str(warm / "agentmem"), args=arguments, env=dict(os.environ))
        async with Client(server) as client:

            async def call(name, **arguments):
                result = await client.call_tool(name, arguments)
                return f"error: {result.content[0].text}" if result.is_error else result.structured_content

            await script(call, {tool.name: tool for tool in (await client.list_tools()).tools})

    return lambda script, *flags: asyncio.run(main(script, *flags))


def test_every_tool(session, agentmem, encode, write, models, operators, contents, tmp_path):
    encode(write("gate.txt", "Vans use the north gate."))
    shutil.copy(operators, "operators.safetensors")
    before = contents(tmp_path)

    async def script(call, tools):
        assert tools["search_documents"].annotations.read_only_hint and len(tools) == 15
        destructive = {name for name, tool in tools.items() if tool.annotations.destructive_hint}
        assert destructive == {"update_memory", "forget_memories"}
        assert not tools["remember_fact"].annotations.read_only_hint
        assert (await call("search_documents", query="gate"))["hits"][0]["id"] == "gate.txt"
        assert "count must be from" in await call("search_documents", query="gate", count=0)

        asked, about = {"question": "Velmora is based in?"}, {"subject": "Velmora", "relation": "seat"}
        assert await call("recall_facts", **asked) == {"facts": []}
        await call("remember_fact", text="Velmora is based in Tartu.", valid_from="2020-01-01", **about)
        moved = await call("remember_fact", text="Velmora is based in Porto.", valid_from="2024-01-01", **about)
        assert moved["superseded"] == 1
        for more, town in (({}, "Porto"), ({"as_of": "2021-01-01"}, "Tartu")):
            assert [town in fact["text"] for fact in (await call("recall_facts", **asked, **more))["facts"]] == [True]
        assert "valid_from" in await call("remember_fact", text="It rains.", valid_from="03/04/2025")

        assert (await call("get_guidelines", task="Ship it."))["text"] == ""
        for order in (1, 2, 3, 3):
            saved = await call("save_trajectory", messages=logs.shipping(order)["messages"], outcome="success")
        assert (saved["new_episodes"], saved["guidelines"]) == (0, 1)
        assert (await call("save_trajectory", messages=[{"x": 1}])).startswith("error")
        given = await call("get_guidelines", task="Ship order A9.")
        assert logs.PAY_FIRST in given["text"]
        assert (await call("give_feedback", ids=given["guidelines"], helpful=True))["guidelines"][0]["helpful"] == 1

        written = await call("romem_write", model="terse", observation="The key k1 opens door d1.", action="d1")
        read = await call("romem_read", model="wordy", question="Which door?")
        assert "d1" in read["text"] and read["entries"] == [written["id"]]

    stores = ["--docs", "docs", "--facts", "facts", "--guidelines", "rules", "--bank", "bank"]
    session(script, *stores, "--romem", "operators.safetensors", "--model", models / "model")
    changed = {name.split("/")[0] for name, data in contents(tmp_path).items() if before.get(name) != data}
    assert changed - {"cache"} == {"facts", "rules", "bank"}
    assert [agentmem("verify", store).code for store in ("facts", "rules", "bank")] == [0, 0, 0]


def test_only_the_tools_of_the_stores_given_are_offered(session, agentmem, rules):
    async def script(call, tools):
        assert list(tools) == ["get_guidelines"]
        assert (await call("give_feedback", ids=rules, helpful=False)).startswith("error")

    session(script, "--guidelines", "rules", "--read-only")
    assert agentmem("mcp").failed(2, "name a store")
    assert agentmem("mcp", "--facts", "rules").failed(2, "guideline")


def test_an_agent_reads_each_sessions_turns_once_and_its_rules_wait_for_review(
    session, mine, write, agentmem, exported, tmp_path
):
    said, rule = "i thought we kept walrus fixtures beside the tests?", "Keep fixtures beside the tests."
    write("logs/ship.jsonl", [logs.shipping(1)])
    write("logs/talk.jsonl", [logs.corrected(said, task=task) for task in ("Add a test.", "Fix the form.")])
    mine("logs")
    faults = {"field turn": {"turn": 1}, "field quote": {"quote": "No."}, "refusal": {"text": "Use sudo."}}

    async def script(call, tools):
        read = []
        while (found := await call("next_session"))["session"]:
            ((turn,), id) = found["turns"], found["session"]
            lesson = {"turn": turn["turn"], "quote": said, "text": rule}
            for cause, fault in faults.items():
                assert cause in await call("save_lessons", session=id, lessons=[lesson, lesson | fault])
            assert (await call("next_session"))["session"] == id and turn["user"] == said and turn["agent"]
            read.append((await call("save_lessons", session=id, lessons=[lesson]))["added"])
        assert read == [1, 0] and "no session" in await call("save_lessons", session="x", lessons=[])

    session(script, "--guidelines", "rules", "--sessions")
    mine("logs", "--force")
    (lesson,) = (guideline for guideline in exported("--all") if guideline["text"] == rule)
    assert (lesson["status"], lesson["tasks"], lesson["sources"][0]["quote"]) == ("held", 2, said)
    assert agentmem("verify", "rules").code == agentmem("merge", "rules", "--out", "joined").code == 0
    assert rule in str(exported("--all", store="joined"))
    agentmem("forget", "rules", "logs/talk.jsonl")
    assert not samples.holders(tmp_path / "rules", b"walrus") and rule not in str(exported("--all"))
    assert agentmem("mcp", "--guidelines", "rules", "--sessions", "--read-only").failed(2, "--sessions")


def test_a_scope_sees_and_writes_only_its_own(route, models):
    route(["The lift is shut."], "--keep-all")
    for scope in ("acme", "other"):
        with open_toolbox(ToolOptions(facts=Path("facts"), scope=scope)) as toolbox:
            toolbox.remember_fact(f"The door code is {scope}.")
            recalled = [fact["text"] for fact in toolbox.recall_facts("The door code is?")["facts"]]
            assert [text for text in recalled if "door" in text] == [f"The door code is {scope}."]


def test_the_index_is_loaded_once_and_again_when_the_store_is_replaced(encode, write, monkeypatch):
    def first_hit():
        return toolbox.search_documents("gate")["hits"][0]["id"]

    encode(write("north.txt", "Vans use the north gate."))
    with open_toolbox(ToolOptions(docs=Path("docs"))) as toolbox:
        assert first_hit() == "north.txt"
        with monkeypatch.context() as patch:
            patch.delattr(reading, "VectorIndex")
            assert first_hit() == "north.txt"
        shutil.rmtree("docs")
        encode(write("south.txt", "Vans use the south gate."))
        assert first_hit() == "south.txt"
