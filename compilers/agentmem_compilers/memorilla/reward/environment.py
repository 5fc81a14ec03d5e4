"""What a module can be trained on by reward: games in which an agent picks one of some actions at each turn."""

import runpy
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from agentmem_compilers.models.processes import reopens
from agentmem_stores.errors import InputError, first_line


@dataclass(frozen=True)
class Turn:
    """`reward` is for the action just taken. A turn with no `actions` ends the game."""

    observation: str
    actions: Sequence[str] = ()
    reward: float = 0.0
    is_won: bool = False


Game = Generator[Turn, str, None]
"""A game yields its first turn, and then the next turn for each action that it is sent."""


class Environment(Protocol):
    @property
    def tasks(self) -> Sequence[str]:
        """The names of its games."""

    def play(self, task: str) -> Game:
        """Start a new game. Several games of one task may run at once."""


def open_environment(path: Path) -> tuple[Environment, list[Path]]:
    """Open a folder of TextWorld games, or a Python file that sets `environment`. Also returns the files read."""
    if path.is_dir():
        from agentmem_compilers.memorilla.reward.textworld_games import TextWorldGames

        games = TextWorldGames(path)
        return games, games.files
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"--env {path} must be a folder of TextWorld games, or a .py file that sets `environment`")
    try:
        environment: Environment = runpy.run_path(str(path))["environment"]
        _ = list(environment.tasks), environment.play
    except Exception as error:  # the user's own code
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"{path} gave no `environment` with `tasks` and `play`: {cause}") from error
    return reopens(environment, _environment_in, path), [path]


def _environment_in(path: Path) -> Environment:
    return open_environment(path)[0]
