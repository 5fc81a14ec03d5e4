"""`serve --remember`, before a scripted server: what a reply pays, what a kill loses, and whom an erasure stalls."""

import json
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from statistics import median, quantiles

import httpx2
import numpy as np

import agentmem
from agentmem_compilers.facts.routing.intake import new_store
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.facts.incoming import queued_entries
from benchmarks.conversation_recall import ENCODER
from benchmarks.conversation_speed import fill
from benchmarks.harness import Bench
from benchmarks.speed import column
from tests import mock_server

KILLS, CLIENTS, REPLIES, TURNS = 20, 8, 300, 20_000
PAUSE_SECONDS = 0.25


@contextmanager
def served(store, *flags):
    command = [sys.executable, "-m", "agentmem_cli", "serve", "--facts", store, "--encoder", ENCODER, *flags]
    with subprocess.Popen([*map(str, command), "--port", "0", "--json", "--quiet"], stdout=subprocess.PIPE) as process:
        try:
            with httpx2.Client(base_url=json.loads(process.stdout.readline())["url"], timeout=600) as client:
                yield process, client
        finally:
            process.terminate()


def emptied(path):
    shutil.rmtree(path, ignore_errors=True)
    return path


@contextmanager
def upstream():
    with mock_server.serving() as server:
        server.script = lambda body: f"I have noted {body['metadata']['number']}."
        yield server.url


def chat(client, number, scope, text):
    """Every other request is streamed. Returns whether the reply came whole."""
    messages, is_streamed = [{"role": "user", "content": text}], bool(number % 2)
    body = {"messages": messages, "user": scope, "stream": is_streamed, "metadata": {"number": number}}
    return '"finish_reason": "stop"' in client.post("/chat/completions", json=body).text


def kills(bench):
    """Kill the server while eight clients keep it busy. Each restart takes over the queue."""
    sentences, store, rng = column(bench, "clinc150/clinc150", "text"), emptied(bench.out / "killed"), random.Random(0)
    numbers, answered, queued = count(), [], []

    def load(client):
        with suppress(httpx2.TransportError):
            for number in numbers:
                text = f"Note {number}: {sentences[number % len(sentences)]}"
                if chat(client, number, f"user-{number % 50}", text):
                    answered.append((f"user-{number % 50}", text, f"I have noted {number}."))

    with upstream() as url:
        for _ in range(KILLS):
            with (
                served(store, "--remember", "--base-url", url) as (process, client),
                ThreadPoolExecutor(CLIENTS) as pool,
            ):
                before = len(answered)
                for _ in range(CLIENTS):
                    pool.submit(load, client)
                while len(answered) == before and process.poll() is None:
                    time.sleep(0.01)
                time.sleep(rng.uniform(0.2, 2))
                process.kill()
            queued.append(len(queued_entries(store)))
    with agentmem.Memory(store) as memory:
        stored = [(scope, item.text) for scope in {row[0] for row in answered} for item in memory.list(scope)]
    distinct = set(stored)
    whole = sum({(scope, text), (scope, reply)} <= distinct for scope, text, reply in answered)
    return {"answered": len(answered), "stored": whole, "twice": len(stored) - len(distinct), "queued": sum(queued)}


def latency(bench):
    """Two servers take the same requests in turn. Each request is a new user's, so neither recalls anything."""
    sentences, seconds = column(bench, "clinc150/clinc150", "text")[::10], {"without": [], "with": []}
    with (
        upstream() as url,
        served(emptied(bench.out / "without"), "--writable", "--base-url", url) as (_, plain),
        served(emptied(bench.out / "with"), "--remember", "--base-url", url) as (_, remembering),
    ):
        for number in range(REPLIES + 10):
            for name, client in (("without", plain), ("with", remembering)):
                started = time.perf_counter()
                assert chat(client, number, f"user-{number}", sentences[number])
                seconds[name].append(time.perf_counter() - started)
                time.sleep(PAUSE_SECONDS * (name == "with"))
    return {name: [1000 * median(all[10:]), 1000 * quantiles(all[10:], n=20)[-1]] for name, all in seconds.items()}


def erasure(bench):
    """One user searches without a pause, while five others are erased through the same server."""
    sentences, store = column(bench, "clinc150/clinc150", "text")[::20], emptied(bench.out / "erased")
    with Runtime(ModelSettings(encoder=ENCODER, text_only=True)) as runtime:
        new_store(store, runtime).close()
        fill(store, sentences, runtime.encoder.documents(sentences), np.random.default_rng(0), TURNS)
    with served(store, "--writable", "--context-only") as (_, client):

        def timed(method, path, **request):
            started = time.perf_counter()
            client.request(method, path, **request).raise_for_status()
            return 1000 * (time.perf_counter() - started)

        def search(number):
            return timed("POST", "/memories/search", json={"query": sentences[number % 100], "scope": "user-99"})

        idle, erasures, during = [*map(search, range(110))][10:], [], []
        scopes = ({"scope": f"user-{number}"} for number in range(5))
        eraser = threading.Thread(
            target=lambda: erasures.extend(timed("DELETE", "/memories", params=p) for p in scopes)
        )
        eraser.start()
        while eraser.is_alive():
            during.append(search(len(during)))
    searches = {"with no erasure": idle, "during erasures": during}
    return {name: [len(ms), median(ms), max(ms)] for name, ms in (searches | {"an erasure itself": erasures}).items()}


def tables(killed, replies, erased):
    times = [(f"{name} --remember", *(f"{ms:.1f}" for ms in row)) for name, row in replies.items()]
    searches = [(name, *(f"{value:,.0f}" for value in row)) for name, row in erased.items()]
    return [
        (
            ("kills", "exchanges answered", "stored whole", "turns stored twice", "queued at a kill"),
            [(KILLS, *killed.values())],
        ),
        ((f"{REPLIES} replies", "median, ms", "95th percentile, ms"), times),
        ((f"searches in {TURNS:,} turns", "count", "median, ms", "slowest, ms"), searches),
    ]


if __name__ == "__main__":
    bench = Bench("remembering", ENCODER)
    bench.show(tables(*(bench.measure(part.__name__, part, bench) for part in (kills, latency, erasure))))
