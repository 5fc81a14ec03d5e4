"""Training a module by reward."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from agentmem import open_policy
from agentmem_compilers.memorilla.games import Move, Situation, open_environment
from agentmem_compilers.memorilla.reward.fit import group_loss
from agentmem_compilers.memorilla.reward.policy import Policy, play
from agentmem_compilers.memorilla.weights import new_module
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from tests.random_state import unchanged_random_state

DOORS = Path(__file__).parents[2] / "examples/doors.py"


@pytest.fixture
def build(agentmem, models):
    paths = ["--model", models / "model", "--encoder", models / "encoder", "--dtype", "fp32", "--json"]
    return lambda env, *flags: agentmem("build-memorilla", "--env", env, "--out", "player.safetensors", *paths, *flags)


def test_the_gradient_is_that_of_the_plain_loss(models):
    with Runtime(ModelSettings(str(models / "model"), str(models / "encoder"))) as runtime:
        module = new_module(runtime.encoder.width, runtime.decoder, 0, slots=8).eval()
        policy = Policy(runtime.decoder, runtime.encoder, module)
        situation = Situation((Move("A hall.", "go"),), "Doors.", ("go", "go north", "go north now", "take key"))
        assert float(policy.log_probabilities(situation, None).exp().sum()) == pytest.approx(1, abs=1e-5)
        episodes = play(policy, open_environment(DOORS)[0], "hall-1", 64, 8, "seed")
        rewards = torch.tensor([episode.reward for episode in episodes])
        advantages = (rewards - rewards.mean()) / rewards.std(correction=0)
        plain = sum(
            -advantage * policy.log_probabilities(situation, policy.soft_tokens(situation))[choice] / 128
            for episode, advantage in zip(episodes, advantages, strict=True)
            for situation, choice in episode.choices
        )
        expected, got = (torch.autograd.grad(loss, module.slots)[0] for loss in (plain, group_loss(policy, episodes)))
    assert expected.abs().max() > 0
    torch.testing.assert_close(got, expected, atol=1e-6, rtol=1e-3)


def test_a_module_learns_to_steer_a_frozen_model(build, agentmem):
    flags = ["--steps", 60, "--batch-size", 2, "--group", 64, "--learning-rate", 0.001, "--min-gain", 0.2]
    result = build(DOORS, *flags).json
    assert (result["status"], result["held_out"], result["trained_on"]) == ("built", 20, {"games": 60})
    assert result["control"]["trained"]["gain_interval"][0] > 0
    assert build(DOORS, *flags).json["status"] == "unchanged"
    assert build(DOORS, *flags, "--turns", 3, "--check").failed(3, "stale")
    assert build(DOORS, *flags, "--min-gain", 1).failed(3, "above history")
    assert agentmem("verify", "player.safetensors").code == agentmem("inspect", "player.safetensors").code == 0
    actions = ("open red", "open blue", "open green")
    with open_policy("player.safetensors") as policy:
        histories = [(Move(f"A sign says: {action[5:]}.", "walk on"),) for action in actions]
        chosen = [policy.choose(Situation(history, "You see three doors.", actions)) for history in histories]
    assert sum(map(str.__eq__, chosen, actions)) >= 2


def test_a_build_leaves_the_global_random_state_alone(build):
    with unchanged_random_state():
        assert build(DOORS, "--steps", 1, "--group", 2, "--held-out", 2).json["status"] == "built"


def test_a_broken_environment_is_named_and_never_scored(build, write, agentmem):
    source = DOORS.read_text()
    faults = {
        "environment = 3": "`tasks` and `play`",
        source.replace("range(80)", "range(2)"): "at least 4",
        source.replace("is_won = action", "is_won = 1 / 0"): "ZeroDivisionError",
        source.replace('yield Turn("You are', 'Turn("You are'): "no actions",
        source.replace('["walk on"]', '"walk on"'): "list of texts",
    }
    for text, words in faults.items():
        assert build(write("env.py", text), "--steps", 1).failed(2, words)
    assert build(DOORS, "--qa", "x").failed(2, "--qa", "--env") and not Path("player.safetensors").exists()
    assert agentmem("build-memorilla", "--out", "x").failed(2, "STORE or --env")


def test_a_file_that_is_no_module_is_never_replaced(build, write):
    write("player.safetensors", "My notes.")
    assert build(DOORS, "--force").failed(2, "not a module")
    assert Path("player.safetensors").read_text() == "My notes."


def test_textworld_games_are_won_by_their_walkthrough_and_trained_on(build):
    textworld = pytest.importorskip("textworld", reason="install the games extra")
    make = [
        sys.executable,
        Path(sys.executable).with_name("tw-make"),
        "custom",
        "--world-size",
        "2",
        "--nb-objects",
        "2",
    ]
    for seed in "1234":
        subprocess.run([*make, "--quest-length", "2", "--seed", seed, "--output", f"games/{seed}.z8"], check=True)
    game = open_environment(Path("games"))[0].play("1")
    turn, total = next(game), 0
    for command in textworld.Game.load("games/1.json").metadata["walkthrough"]:
        assert command in turn.actions and not turn.is_won
        total += (turn := game.send(command)).reward
    assert (turn.is_won, turn.actions, total) == (True, (), 1)
    assert build("games", "--steps", 1, "--batch-size", 1, "--group", 2, "--turns", 2).json["held_out"] == 1
