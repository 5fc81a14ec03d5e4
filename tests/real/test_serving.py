"""The installed server on a real small model, through the official client."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from tests.serving import chat, reply, sources

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HANDBOOK = Path(__file__).parents[2] / "examples/handbook"
TOWNS = {"acme": "Tartu", "globex": "Porto"}


def test_each_customer_is_answered_from_their_own_facts(installed):
    facts = [{"text": f"My warehouse is in {town}.", "scope": scope} for scope, town in TOWNS.items()]
    installed("route", "-", "--out", "facts", "--keep-all", stdin=json.dumps(facts))
    installed("encode-docs", HANDBOOK, "--out", "docs")
    flags = ["--facts", "facts", "--docs", "docs", "--passages", "1", "--model", MODEL, "--max-new-tokens", "24"]
    command = [Path(sys.executable).with_name("agentmem"), "serve", "--port", "0", *flags, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            with openai.OpenAI(base_url=url, api_key="none") as client, ThreadPoolExecutor(2) as pool:
                replies = pool.map(lambda scope: reply(client, "In which town is my warehouse?", scope=scope), TOWNS)
                assert [[town for town in TOWNS.values() if town in reply] for reply in replies] == [
                    ["Tartu"],
                    ["Porto"],
                ]
                chunks = list(chat(client, "When does the gate for vans open?", stream=True))
            assert "6 am" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks).lower()
            assert sources(chunks[0]) == ["deliveries.md"]
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
