"""Two processes under `accelerate launch` give the same results as one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests import agents, romem
from tests.facts import UNKNOWN

DOORS = Path(__file__).parents[2] / "examples/doors.py"
# This script runs the command, and records how many rows each process ran through a model and which threads it left.
WATCHED = """
import atexit, contextlib, os, pathlib, torch
from agentmem_cli.main import main
rows = []
def count(module, inputs):
    # A skill trains on the upper layers alone, and so embeds no tokens.
    is_of_model = isinstance(module, torch.nn.Embedding) or type(module).__name__.endswith("MLP")
    rows.append(len(inputs[0]) if is_of_model else 0)
torch.nn.modules.module.register_module_forward_pre_hook(count)
atexit.register(lambda: pathlib.Path(f"rows-{os.environ['RANK']}").write_text(str(sum(rows))))
def threads():
    names = ""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it ended after it was listed
            names += pathlib.Path(f"/proc/self/task/{thread}/comm").read_text()
    return names
atexit.register(lambda: pathlib.Path(f"threads-{os.environ['RANK']}").write_text(threads()))
main()
"""


@pytest.fixture
def launch(tmp_path, warm):
    def call(*arguments, is_cold=False):
        """Which threads are left depends on the order of imports, which only a cold start puts to the test."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--main_process_ip", "127.0.0.1", "--main_process_port", free.getsockname()[1]]
        (script := tmp_path / "watched.py").write_text(WATCHED)
        accelerate = Path(sys.executable).with_name("accelerate")
        launcher = [warm / "python", accelerate, "launch", "--multi_gpu", "--num_processes", 2]
        variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "AGENTMEM_CACHE": str(tmp_path / "launched")}
        variables["PYTHON_EXEC"] = sys.executable if is_cold else str(warm / "python")
        command = map(str, [*launcher, *address, script, *arguments, "--json"])
        done = subprocess.run(
            [*command], env=os.environ | variables, capture_output=True, text=True, timeout=600, check=False
        )
        assert done.returncode == 0, done.stderr
        assert int(Path("rows-1").read_text()) > 0
        assert not any("gloo" in Path(f"threads-{rank}").read_text() for rank in (0, 1))  # they can abort the exit
        return json.loads(done.stdout)  # one result, from one writer

    return call


def assert_close(expected, actual, tolerance=0.02):
    expected, actual = load_file(expected), load_file(actual)
    assert expected.keys() == actual.keys()
    for name, values in expected.items():
        gap = np.linalg.norm(values.astype(float) - actual[name])
        assert gap <= tolerance * np.linalg.norm(values.astype(float)) + 1e-3, name


def test_a_skill_through_a_team(launch, agentmem, built, quick):
    build = ["compile-skill", "skills/zebra", *quick, "--learning-rate", 0.1, "--batch-size", 3, "--team"]
    build += ["--steps", 3, "--team-steps", 3]  # from its fourth step on, SOAP magnifies differences of rounding
    assert agentmem(*build, "--out", "one").code == 0
    assert launch(*build, "--out", "two", "--stamp", "stamp")["skills"][0]["status"] == "compiled"
    assert_close("one/skills/zebra.safetensors", "two/skills/zebra.safetensors")
    assert Path("stamp").exists()


@pytest.mark.parametrize("weights", [["--learning-rate", 0.01], ["--learning-rate", 0.1, "--slots"]])
def test_an_agent(launch, agentmem, quick, write, weights):
    write("desk.txt", agents.PROMPT)
    write("logs.jsonl", [row | {"tools": agents.TOOLS} for row in agents.conversations()])
    build = ["compile-skill", "--system-file", "desk.txt", "--examples", "logs.jsonl", *quick, "--steps", 3]
    build += [*weights, "--held-out-prompts", 4]
    one, two = agentmem(*build, "--out", "one", "--json").json, launch(*build, "--out", "two")
    one, two = (built["skills"][0]["fidelity"] for built in (one, two))
    assert one > 0 and two == pytest.approx(one, abs=0.005)


def test_documents_and_their_module(launch, agentmem, trained, models, brief, search):
    encode = ["encode-docs", "zoo.jsonl", "--encoder", models / "encoder", "--batch-size", 5]
    assert launch(*encode, "--out", "two") == agentmem(*encode, "--out", "one", "--json").json
    assert search("zebra", "-k", 99, store="one") == search("zebra", "-k", 99, store="two")
    launch("build-memorilla", "docs", "--out", "two.safetensors", "--qa", "qa.jsonl", *brief, is_cold=True)
    assert_close("module.safetensors", "two.safetensors", 1e-4)


def test_a_selector(launch, agentmem, trained, brief):
    build = ["build-memorilla", "docs", "--variant", "tokens", *brief]
    launch(*build, "--out", "two.safetensors")
    agentmem(*build, "--out", "one.safetensors")
    assert_close("one.safetensors", "two.safetensors", 1e-3)


def test_a_module_by_reward(launch, agentmem, models):
    paths = ["--model", models / "model", "--encoder", models / "encoder", "--dtype", "fp32"]
    build = ["build-memorilla", "--env", DOORS, *paths, "--steps", 2, "--batch-size", 3, "--held-out", 1]
    assert agentmem(*build, "--out", "one.safetensors").code == 0
    launch(*build, "--out", "two.safetensors")
    assert_close("one.safetensors", "two.safetensors", 1e-4)


def test_a_consolidation(launch, agentmem, route, models):
    for store in ("one", "two"):
        route(UNKNOWN[:4], "--model", models / "model", out=store)
    recipe = ["--min-steps", 6, "--max-harm", 100, "--dtype", "fp32"]
    assert agentmem("consolidate", "one", *recipe).code == 0
    assert launch("consolidate", "two", *recipe)["version"] == 1
    assert_close(*(f"{store}/adapters/1/adapter_model.safetensors" for store in ("one", "two")))


def test_operators_over_two_rounds(launch, agentmem, models, server, tmp_path):
    romem.set_up(tmp_path, server)
    build = [*romem.training(models), "--epochs", 1, "--episodes", 4, "--held-out-tasks", 4, "--rollouts", 2]
    one = agentmem(*build, "--out", "one.safetensors").json
    two = launch(*build, "--out", "two.safetensors")
    assert (two["model_calls"], two["best_round"]) == (one["model_calls"], one["best_round"]) and one["best_round"]
    assert_close("one.safetensors", "two.safetensors")
