"""--base-url against a server of our own on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agentmem_compilers.models.endpoint import Endpoint
from agentmem_compilers.models.writer import Decoding
from tests import tiny


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(body)
        text, finish = f"<think>hm</think> {body['messages'][-1]['content']}!", {"finish_reason": "stop", "index": 0}
        if body["model"] == "locked":
            self.reply(401, json.dumps({"error": {"message": f"bad {self.headers['Authorization']}"}}))
        elif body["model"] == "page":
            self.reply(200, "<html>", "text/html")
        elif body["model"] == "new" and "max_tokens" in body:
            self.reply(400, json.dumps({"error": {"message": "Use 'max_completion_tokens' instead."}}))
        elif body.get("stream"):
            choices = [{"delta": {"content": c}, "index": 0} for c in text] + [{"delta": {}, **finish}]
            self.reply(200, "".join(f"data: {json.dumps({'choices': [c]})}\n\n" for c in choices), "text/event-stream")
        else:
            usage = {"prompt_tokens": 9, "completion_tokens": 2}
            self.reply(200, json.dumps({"choices": [{"message": {"content": text}, **finish}], "usage": usage}))

    def reply(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_skill_as_text_goes_to_the_server(agentmem, built, server):
    remote = ["--base-url", server.url, "--model", "new", "--skills", "lib", "--json"]
    answer = agentmem("ask", "zzz zebra quiz xq", *remote, "--as-text").json
    assert (answer["answer"], answer["skill"], answer["prompt_tokens"]) == ("zzz zebra quiz xq!", "zebra", 9)
    assert "Speak only of zebras" in server.seen[-1]["messages"][0]["content"]
    assert server.seen[-1]["max_completion_tokens"] == 256
    assert agentmem("ask", "Hi", *remote).failed(2, "--as-text")
    assert agentmem("compile-skill", "skills", "--out", "lib", *remote[:4]).failed(2, "--base-url")


def test_a_stream_leaves_out_the_reasoning(server):
    pieces = []
    (reply,) = Endpoint(server.url, "any").write([tiny.request("Hi")], Decoding(), pieces.append)
    assert (pieces, reply.text, reply.truncated) == (["H", "i", "!"], "Hi!", False)


def test_a_failing_server_is_exit_4_and_the_key_is_never_shown(agentmem, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    refused = agentmem("ask", "Hi", "--base-url", server.url, "--model", "locked")
    assert refused.failed(4, "401", "Bearer ***")
    assert agentmem("ask", "Hi", "--base-url", server.url, "--model", "page").failed(4, "/v1")
