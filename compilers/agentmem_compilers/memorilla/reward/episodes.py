"""Playing games with a policy."""

import math
import random
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import torch

from agentmem_compilers.memorilla.reward.environment import Environment, Turn
from agentmem_compilers.memorilla.reward.policy import Move, Policy, Situation
from agentmem_stores.errors import InputError, first_line


@dataclass
class Episode:
    """One game as it was played. `choices` has each situation, and the index of the action taken in it."""

    choices: list[tuple[Situation, int]] = field(default_factory=list)
    reward: float = 0.0
    is_won: bool = False


@torch.no_grad()
def play(policy: Policy, environment: Environment, task: str, count: int, turns: int, seed: str) -> list[Episode]:
    """Sample `count` games of a task. A situation that several games reach goes through the model once."""
    probabilities: dict[Situation, list[float]] = {}
    episodes = [Episode() for _ in range(count)]
    for number, episode in enumerate(episodes):
        rng, history = random.Random(f"{seed}:{number}"), tuple[Move, ...]()
        with closing(environment.play(task)) as game:
            with _reporting_failure(task):
                turn = _checked(next(game))
            while turn.actions and len(history) < turns:
                situation = Situation(history, turn.observation, tuple(dict.fromkeys(turn.actions)))
                if situation not in probabilities:
                    probabilities[situation] = (
                        policy.log_probabilities(situation, policy.soft_tokens(situation)).exp().tolist()
                    )
                (choice,) = rng.choices(range(len(situation.actions)), probabilities[situation])
                with _reporting_failure(task):
                    turn = _checked(game.send(situation.actions[choice]))
                history += (Move(situation.observation, situation.actions[choice], turn.reward),)
                episode.choices.append((situation, choice))
                episode.reward, episode.is_won = episode.reward + turn.reward, bool(turn.is_won)
    return episodes


def _checked(turn: Turn) -> Turn:
    texts = [turn.observation, *turn.actions]
    if (
        isinstance(turn.actions, str)
        or not all(isinstance(text, str) for text in texts)
        or not math.isfinite(turn.reward)
    ):
        raise TypeError("a Turn needs text, a list of texts and a finite reward")
    return turn


@contextmanager
def _reporting_failure(task: str) -> Iterator[None]:
    """Turn an error in a game's code into an InputError, so that a broken game is never scored as lost."""
    try:
        yield
    except StopIteration as error:
        raise InputError(f"the game {task} returned; it must end by yielding a Turn with no actions") from error
    except Exception as error:
        raise InputError(f"the game {task} failed: {type(error).__name__}: {first_line(error)}") from error
