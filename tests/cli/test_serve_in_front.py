"""The server in front of another server, and with no model at all."""

import json

import openai
import pytest

from agentmem_compilers.models import loading
from tests import logs, mock_server
from tests.serving import chat, reply, served

TOOLS = [{"type": "function", "function": {"name": "ship", "parameters": {"type": "object"}}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "ship", "arguments": "{}"}}


@pytest.fixture
def memories(built, rules, route, encode, write, monkeypatch):
    encode(write("gate.txt", "Ship each order from the north gate."))
    route([{"text": "Ship order A9 by air.", "scope": "acme"}], "--keep-all")
    monkeypatch.setattr(loading, "open_decoder", lambda *_, **__: pytest.fail("a decoder was loaded"))
    stores = ["--docs", "docs", "--facts", "facts", "--guidelines", "rules", "--fact-floor", 0]
    return [*stores, "--skills", "lib", "--skill", "zebra", "--as-text"]


def test_memories_are_added_and_all_else_passes_untouched(memories, server, monkeypatch):
    image = {"type": "image_url", "image_url": {"url": "data:,x"}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [image, {"type": "text", "text": "Ship order A9."}], "name": "buyer"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "unpaid"},
    ]
    rest = {"model": "big", "tools": TOOLS, "response_format": {"type": "json_object"}, "top_k": 3, "n": 2}
    answer = json.dumps({"choices": [{"message": {"tool_calls": [CALL]}}], "odd": 1.50}, indent=3)
    keys = []
    server.script = lambda body: keys.append(body["authorization"]) or (200, answer, "application/json")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with served(*memories, "--base-url", server.url) as client:
        body, headers = {"messages": messages, "scope": "acme", **rest}, {"authorization": "Bearer theirs"}
        assert client.plain.post("/v1/chat/completions", json=body, headers=headers).text == answer
        shown = client.plain.post("/v1/context", json=body).json()
        unscoped = client.plain.post("/v1/context", json={"messages": messages}).json()
    ((sent,), (system, user, *later)) = server.seen, server.seen[0]["messages"]
    assert sent == rest | {"messages": shown["messages"]} and keys == ["Bearer theirs"]
    assert later == messages[2:] and user["content"][1:] == messages[1]["content"] and user["name"] == "buyer"
    assert system["content"].startswith("Be brief.") and "zebras" in system["content"]
    assert logs.PAY_FIRST in system["content"]
    assert all(text in user["content"][0]["text"] for text in ("north gate", "by air"))
    assert "north gate" in unscoped["context"] and "by air" not in unscoped["context"]


def test_streams_errors_and_keys(memories, server, monkeypatch):
    monkeypatch.setenv("AGENTMEM_API_KEY", "ours")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    server.script = lambda body: f"key {body['authorization']}"
    with served(*memories, *server.flags, key="ours") as client:
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(client, "Hi", stream=True)) == "key None"
        server.script = lambda _: mock_server.failure(400, "their own words")
        with pytest.raises(openai.BadRequestError, match="their own words"):
            reply(client, "Hi")
        server.shutdown()
        server.server_close()
        with pytest.raises(openai.InternalServerError, match="did not answer"):
            reply(client, "Hi")


def test_context_only(memories, agentmem):
    assert agentmem("serve", "--port", 0, "--context-only", "--skills", "lib").failed(2, "--as-text")
    body = {"messages": [{"role": "user", "content": "Ship order A9."}]}
    with served(*memories, "--context-only", "--scope", "acme") as client:
        shown = client.plain.post("/v1/context", json=body).json()
        assert [entry["memory"] for entry in shown["trace"] if entry["tokens"]] == [
            "skills",
            "documents",
            "facts",
            "guidelines",
        ]
        assert [message["role"] for message in shown["messages"]] == ["system", "user"]
        assert client.plain.post("/v1/context", json=body, headers={"x-agentmem-scope": "other"}).status_code == 400
        assert client.plain.post("/v1/chat/completions", json=body).status_code == 404
