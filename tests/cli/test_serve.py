"""The server with a local model, through the official client."""

import json
import re
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from agentmem_compilers.agent.jobs import ChatJob
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_stores.errors import ModelError
from tests import facts, tiny
from tests.serving import chat, reply, served, sources

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
ROUTE = "/v1/chat/completions"


@pytest.fixture(scope="module")
def client(built_once):
    with served("--skills", built_once / "lib", "--max-new-tokens", 8, "--max-body", 100_000) as client:
        yield client


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_reply_is_that_of_ask_whole_or_streamed(client, agentmem, built):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "zzz zebra quiz xq")]
    messages = [{"role": role, "content": text} for role, text in turns]
    flags = ["--input", "-", "--skills", "lib", "--max-new-tokens", 8, "--json"]
    asked = agentmem("ask", *flags, stdin=json.dumps({"messages": messages})).json
    whole = chat(client, messages, n=1, top_p=1.0, user="u")
    assert (whole.choices[0].message.content, sources(whole)) == (asked["answer"], ["skill:zebra"])
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (asked["prompt_tokens"], 8)
    *chunks, last = chat(client, messages, stream=True, stream_options={"include_usage": True})
    assert {"logprobs", "refusal"} <= {*whole.choices[0].to_dict(), *whole.choices[0].message.to_dict()}
    assert [type(part).model_validate(part.to_dict()) for part in (whole, *chunks, last)] == [whole, *chunks, last]
    assert len(chunks) > 3 and "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == asked["answer"]
    assert (chunks[-1].choices[0].finish_reason, last.usage, last.choices) == ("length", whole.usage, [])
    assert [model.id for model in client.models.list()] == [whole.model] == ["model"]


def test_stops_limits_seeds_and_schemas(client):
    text = reply(client, "Hello", max_tokens=20)
    stop = text[len(text) // 2 :][:5]
    stopped = chat(client, "Hello", max_tokens=20, stop=["never", stop])
    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == (text.split(stop)[0], "stop")
    assert stopped.usage.completion_tokens < 20
    assert chat(client, "Hello", max_completion_tokens=2).usage.completion_tokens == 2
    assert len({reply(client, "Hello", temperature=1, seed=seed) for seed in (1, 1, -2)}) == 2
    with ThreadPoolExecutor(4) as pool:
        drawn = [text for text in pool.map(lambda _: reply(client, "Hello", temperature=2), range(12)) if text]
    assert len(set(drawn)) == len(drawn) >= 8  # one draw in 200 ends at once, and two of those are equal
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["north", "south"]}}}
    assert json.loads(reply(client, "Where?", response_format=form, max_tokens=30)) in ("north", "south")


def test_a_stop_that_spans_pieces_is_never_sent():
    job = ChatJob(None, (sent := []).append, stops=["END"])
    assert [job.hear(piece, 1) for piece in ("aE", "Nb", "EN", "D!")] == [True, True, True, False]
    assert sent == ["a", "ENb"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"n": 2}, "n is not supported except as 1"),
        ({"tools": [{"type": "function"}]}, "--base-url"),
        ({"logprobs": True}, "logprobs"),
        ({"min_p": 0.1}, "min_p is not supported"),
        ({"top_p": 3}, "top_p must be from"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"max_tokens": 0}, "max_tokens must be from"),
        ({"max_tokens": True}, "whole number"),
        ({"stop": [""]}, "stop takes"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "this schema"),
        ({"skill": "nope"}, "no skill 'nope'"),
        ({"scope": 3.5}, "scope must be"),
        ({"messages": []}, "messages must be"),
        ({"messages": [{"role": "function", "content": "x"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "must be text"),
        ({"messages": [{"role": "assistant", "content": "x"}]}, "end with a user turn"),
        ({"messages": [{"role": "user", "content": "xq " * 2000}], "stream": True}, "holds 1,024"),
    ],
)
def test_what_is_not_supported_gets_a_400_that_says_why(client, change, words):
    response = client.plain.post(ROUTE, json=HELLO | change)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_bodies_and_hosts_are_checked(client):
    def post(content, **headers):
        return client.plain.post(ROUTE, content=content, headers={"content-type": "application/json"} | headers)

    bad = (b"{", b"[]", b"\xff", b"[" * 50_000, rb'{"messages": "\ud800"}', b'{"temperature": NaN}')
    assert [post(content).status_code for content in bad] == [400] * len(bad)
    assert post(iter([b" " * 60_000] * 2)).status_code == 413
    assert post(json.dumps(HELLO), **{"content-type": "text/plain"}).status_code == 415
    assert post(json.dumps(HELLO), host="site.example").status_code == 403
    assert client.plain.get("/v1/nothing").json()["error"]["message"] == "Not Found"
    assert post(json.dumps(HELLO)).status_code == 200


def test_16_clients_lose_and_cross_none_of_1000_requests(built, encode, write, agentmem):
    write("notes.jsonl", [{"id": f"note-{n}", "text": f"Code {n * 7919}.", "scope": f"c{n}"} for n in range(16)])
    encode("notes.jsonl")
    cases = [
        {"question": f"Code {n % 5}?", "skill": ("zebra", "refunds")[n // 16 % 2], "scope": f"c{n % 16}"}
        for n in range(160)
    ]
    flags = ["--skills", "lib", "--docs", "docs", "--max-new-tokens", 4]
    expected = agentmem("ask", "--input", write("q.jsonl", cases), *flags, "--json").rows
    assert len({row["answer"] for row in expected}) > 16

    def call(number):
        case, options = cases[number % 160], {"stream": number % 3 == 0}
        if number % 50 == 49:
            with pytest.raises(openai.BadRequestError):
                chat(client, "x", skill="nope")
        got = chat(client, case["question"], skill=case["skill"], scope=case["scope"], **options)
        if not options["stream"]:
            return got.choices[0].message.content, sources(got)
        chunks = list(got)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), sources(chunks[0])

    with served(*flags) as client, ThreadPoolExecutor(16) as pool:
        got = list(pool.map(call, range(1000)))
        health = client.plain.get("/health").json()
    assert got == [(expected[n % 160]["answer"], expected[n % 160]["sources"]) for n in range(1000)]
    assert [result[1][1:] for result in got] == [[f"note-{n % 16}"] for n in range(1000)]
    assert health["requests"] == 1020 and health["batches"] < 510


def test_a_full_queue_a_caller_that_leaves_and_a_failed_batch(models, monkeypatch):
    held, seen, prefill = threading.Event(), [], Decoder.prefill

    def slow(self, prompts, *rest):
        if asked := re.search("first|second|fail", self.chat.decode(prompts[0].tokens)):
            seen.append(asked[0])
            assert held.wait(120)
            if asked[0] == "fail":
                raise ModelError("out of memory")
        return prefill(self, prompts, *rest)

    monkeypatch.setattr(Decoder, "prefill", slow)
    with served("--model", models / "model", "--max-queue", 1, "--max-new-tokens", 2) as client:
        with ThreadPoolExecutor(2) as pool:
            first = pool.submit(reply, client, "first")
            wait_until(lambda: seen)
            with pytest.raises(httpx2.ReadTimeout):
                client.plain.post(ROUTE, json=HELLO, timeout=0.5)
            wait_until(lambda: not client.plain.get("/health").json()["waiting"])
            second = pool.submit(reply, client, "second")
            wait_until(lambda: client.plain.get("/health").json()["waiting"])
            with pytest.raises(openai.RateLimitError):
                reply(client, "third")
            held.set()
            assert first.result() and second.result() and seen == ["first", "second"]
        with pytest.raises(openai.InternalServerError, match="out of memory"):
            reply(client, "fail")
        with pytest.raises(openai.APIError, match="out of memory"):
            list(chat(client, "fail", stream=True))
        assert reply(client, "first") == first.result()


def test_a_stream_that_is_dropped_stops_costing_tokens(client, monkeypatch):
    jobs, hear = [], ChatJob.hear

    def until_dropped(self, piece, tokens):
        if tokens == 2:
            jobs.append(self)
            wait_until(lambda: self.is_cancelled)
        assert tokens <= 2
        return hear(self, piece, tokens)

    monkeypatch.setattr(ChatJob, "hear", until_dropped)
    monkeypatch.setattr(ChatJob, "end", lambda self, reply: jobs.append(reply))
    with chat(client, "Hello", stream=True):
        wait_until(lambda: jobs)
    wait_until(lambda: len(jobs) == 3)
    assert jobs[-1].new_tokens == 2


def test_a_rebuilt_artifact_is_picked_up_and_a_damaged_one_is_not(built, agentmem, quick, encode, write):
    encode(write("a.txt", "The gate opens at six."))
    with served("--skills", "lib", "--docs", "docs", "--max-new-tokens", 6) as client:
        before = reply(client, "Gate?", skill="zebra")
        agentmem("compile-skill", "skills/zebra", "--out", "lib", *quick, "--seed", 5)
        assert (after := reply(client, "Gate?", skill="zebra")) != before
        (built / "lib/skills/zebra.safetensors").write_bytes(b"half")
        assert reply(client, "Gate?", skill="zebra") == after
        assert client.plain.get("/health").json()["stale"] == ["skills"]
        (built / "lib/skills/zebra.safetensors").unlink()
        shutil.rmtree("docs")
        encode(write("b.txt", "The gate has moved."))
        assert sources(chat(client, "Gate?", skill="refunds")) == ["skill:refunds", "b.txt"]
        assert client.plain.get("/health").json()["status"] == "ok"


@pytest.mark.parametrize("team", ["latent", "text"])
def test_a_team_is_served(built, agentmem, team):
    flags = ["--skills", "lib", "--skill", "zebra", "--team", team, "--role-tokens", 4, "--max-new-tokens", 5]
    with served(*flags) as client:
        assert reply(client, "Hello") == agentmem("ask", "Hello", *flags, "--json").json["answer"]


def test_a_key_is_needed_off_loopback_and_checked(agentmem, models, monkeypatch):
    assert agentmem("serve", "--host", "0.0.0.0").failed(2, "AGENTMEM_API_KEY")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert agentmem("serve", "--port", taken.getsockname()[1]).failed(2, "--port")
    assert agentmem("serve", "--port", 0, "--docs", "nothing").failed(2, "not a store")
    monkeypatch.setenv("AGENTMEM_API_KEY", "sesame")
    with served("--model", models / "model", "--max-new-tokens", 2, key="sesame") as client:
        assert reply(client, "Hello")
        assert [client.plain.get(path).status_code for path in ("/v1/models", "/health")] == [401, 200]
        with pytest.raises(openai.AuthenticationError):
            reply(client.with_options(api_key="sesam"), "Hello")


def metrics_of(client):
    families = text_string_to_metric_families(client.plain.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_a_request_joins_a_running_batch_and_the_metrics_count_it(models, monkeypatch):
    hear, short = ChatJob.hear, threading.Event()

    def waiting_for_the_other(self, piece, tokens):
        if self.decoding.max_new_tokens > 2 and not short.is_set():
            time.sleep(0.05)
        return hear(self, piece, tokens)

    monkeypatch.setattr(ChatJob, "hear", waiting_for_the_other)
    with served("--model", models / "model") as client, chat(client, "Hello", max_tokens=900, stream=True) as stream:
        joined = chat(client, "Hello", max_tokens=2, temperature=1)
        during = metrics_of(client)
        short.set()
        assert list(stream)[-1].choices[0].finish_reason
        client.plain.post(ROUTE, json={})
        after = metrics_of(client)
    assert during["agentmem_completion_tokens_total",] == 2 and during["agentmem_requests_running",] >= 1
    assert during["agentmem_cached_prompt_tokens_total",] == joined.usage.prompt_tokens - 1
    assert [after["agentmem_requests_total", status] for status in ("200", "400")] == [2, 1]
    assert after["agentmem_time_to_first_token_seconds_count",] == 2


@pytest.mark.parametrize("role", ["user", "system"])
def test_an_oversized_prompt_is_refused_before_it_reaches_the_models_thread(built, role):
    with served("--skills", "lib") as client:
        messages = [{"role": role, "content": "zebra " * 200_000}, *HELLO["messages"]]
        response = client.plain.post(ROUTE, json={"messages": messages})
        assert response.status_code == 400 and "holds 1,024" in response.text
        assert client.plain.get("/health").json()["requests"] == 0


def test_a_model_that_decodes_with_generate_is_served(agentmem, tmp_path):
    flags = ["--model", tiny.save_model(tmp_path / "model", "qwen3_5"), "--max-new-tokens", 4]
    with served(*flags) as client:
        assert reply(client, "Hello") == agentmem("ask", "Hello", *flags, "--json").json["answer"]


def test_a_reply_under_way_keeps_its_adapter_when_the_store_gives_it_up(route, agentmem, schooled, monkeypatch):
    route(facts.UNKNOWN[:4], "--model", schooled)
    agentmem("consolidate", "facts", "--force", "--max-harm", 100, "--learning-rate", 0.01, "--epochs", 12)
    question, hear, heard, asked = facts.UNKNOWN[0]["question"], ChatJob.hear, threading.Event(), threading.Event()

    def pausing(self, piece, tokens):
        heard.set()
        assert asked.wait(120)
        return hear(self, piece, tokens)

    with served("--facts", "facts", "--max-new-tokens", 24) as client, ThreadPoolExecutor(2) as pool:
        expected = reply(client, question)
        monkeypatch.setattr(ChatJob, "hear", pausing)
        first = pool.submit(reply, client, question)
        assert heard.wait(120) and agentmem("rollback", "facts").code == 0
        second = pool.submit(reply, client, question)
        wait_until(lambda: client.plain.get("/health").json()["waiting"])
        asked.set()
        assert first.result() == expected != second.result()
