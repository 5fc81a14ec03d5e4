"""Guidelines through the installed command, with real small models and a real server on loopback."""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from agentmem_compilers.models.hub import locate
from agentmem_compilers.models.tokens import estimate_tokens
from tests import logs, samples

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture
def rules(installed):
    samples.write(Path("log.jsonl"), [logs.shipping(1), logs.shipping(2), *logs.twice(logs.printing(7))])
    installed("extract-guidelines", "log.jsonl", "--out", "rules", "--no-model")


@pytest.fixture
def served():
    """The flags that reach `transformers serve`."""
    with socket.socket() as probe:
        probe.bind(address := ("127.0.0.1", 0))
        address = probe.getsockname()
    command = [Path(sys.executable).with_name("transformers"), "serve", "--host", address[0], "--port", str(address[1])]
    folder = locate(MODEL).folder
    with subprocess.Popen([*command, "--device", "cpu"], env=os.environ | {"HF_HUB_OFFLINE": "1"}) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with socket.socket() as probe:
                    if not probe.connect_ex(address):
                        break
                time.sleep(0.2)
            yield ["--base-url", "http://{}:{}/v1".format(*address), "--model", folder]
        finally:
            server.kill()


def test_picks_follow_the_task_and_an_unrelated_one_gets_none(installed, rules):
    def text(task):
        return installed("deliver", "rules", task)[0][0]["text"]

    assert text("Send order B77 out to the customer.").splitlines()[1:] == [f"- {logs.PAY_FIRST}"]
    assert text("Fix a Python import.") == ""


def test_the_estimate_of_tokens_errs_high(installed, rules):
    ((delivered,), _) = installed("deliver", "rules", "x", "--select", "all", "--model", MODEL)
    assert delivered["tokens"] <= estimate_tokens(delivered["text"]) < 2 * delivered["tokens"]


def test_a_local_model_writes_valid_replies_and_evolves(installed):
    samples.write(Path("log.jsonl"), [logs.shipping(1), logs.printing(7)])
    ((result,), _) = installed(
        "extract-guidelines", "log.jsonl", "--out", "rules", "--model", MODEL, "--per-episode", 1
    )
    assert (result["model_calls"], result["unfinished"]) == (2, 0)
    samples.write(Path("tasks.jsonl"), [{"question": "Name a fruit.", "pattern": "^[A-Z ]+$"}])
    ((result,), _) = installed("evolve", "tasks.jsonl", "--out", "rules", "--max-new-tokens", 8)
    assert (result["attempts"], result["model_calls"]) == (1, 2)


def test_the_default_model_finds_a_correction_that_no_pattern_knows(installed):
    said = "hmm i thought every new query gets an index, that's how we do it"
    samples.write(Path("log.jsonl"), [logs.corrected(said, command="psql")])
    ((result,), _) = installed("extract-guidelines", "log.jsonl", "--out", "rules")
    assert (result["guidelines"], result["held"], result["model_calls"]) == (0, 1, 2)
    ((waiting,), _) = installed("review", "rules", "--pending")
    assert "index" in waiting["guidelines"][0]["text"].casefold()


def test_the_client_against_a_real_server(installed, agentmem, served):
    assert (
        "Paris" in installed("ask", "What is the capital of France?", *served, "--max-new-tokens", 12)[0][0]["answer"]
    )
    samples.write(Path("log.jsonl"), [logs.shipping(1)])
    done = agentmem("extract-guidelines", "log.jsonl", "--out", "rules", *served, "--json", "--retries", 0)
    # This server does not enforce the schema, so the small model's reply may be unusable. The run must then say so.
    if done.code:
        assert done.code == 4 and re.search("no valid reply.*(JSON|field|cut off)", done.err), done.err
    else:
        assert (done.json["model_calls"], done.json["unfinished"]) == (1, 0)
