"""What a module can be trained on by reward: games in which an agent picks one of some actions at each turn.

A user's own games import `Turn` from here, so this does not import torch.
"""

import re
import runpy
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from agentmem_compilers.models.processes import reopens
from agentmem_stores.errors import InputError, first_line

_STATUS_LINE = re.compile(r"^>.*", re.MULTILINE)
_ONLY_LOOKS = ("look", "inventory", "examine ")


@dataclass(frozen=True)
class Turn:
    """What a game yields: what the player now sees, and the `actions` that it may take. With none, the game is over.

    `reward` is for the action just taken. `is_won` on the last turn says whether the game counts as won.
    """

    observation: str
    actions: Sequence[str] = ()
    reward: float = 0.0
    is_won: bool = False


Game = Generator[Turn, str, None]
"""A game yields its first turn, and then the next turn for each action that it is sent."""


@dataclass(frozen=True)
class Move:
    """A finished turn of a game: what the player saw, the action that it took, and the reward for that."""

    observation: str
    action: str
    reward: float = 0.0


@dataclass(frozen=True)
class Situation:
    """What a policy chooses from: the moves so far, oldest first, what the player now sees, and its `actions`."""

    history: tuple[Move, ...]
    observation: str
    actions: tuple[str, ...]


class Environment(Protocol):
    @property
    def tasks(self) -> Sequence[str]:
        """The names of its games."""

    def play(self, task: str) -> Game:
        """Start a new game. Several games of one task may run at once."""


def open_environment(path: Path) -> tuple[Environment, list[Path]]:
    """Open a folder of TextWorld games, or a Python file that sets `environment`. Also returns the files read."""
    if path.is_dir():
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


class TextWorldGames:
    """A folder of games from TextWorld's `tw-make`. Reward is the change in score.

    Commands that only look are left out, since each would cost a turn.
    """

    def __init__(self, folder: Path) -> None:
        if not find_spec("textworld"):
            raise InputError(
                "these games need textworld; install agentmem with its extra, as in `pip install '.[games]'`"
            )
        self._games = {path.stem: path for path in sorted(folder.glob("*.z8"))}
        if not self._games:
            raise InputError(f"{folder} has no .z8 game; make some with `tw-make`")
        self.tasks = list(self._games)
        self.files = [file for path in self._games.values() for file in (path, path.with_suffix(".json"))]
        if missing := next((path for path in self.files if not path.is_file()), None):
            raise InputError(f"{missing} is missing; `tw-make` writes it beside the game, and it lists the commands")

    def play(self, task: str) -> Game:
        import textworld

        infos = textworld.EnvInfos(admissible_commands=True, objective=True, description=True, won=True, score=True)
        with warnings.catch_warnings():  # the interpreter cannot score these games, but TextWorld does that itself
            warnings.filterwarnings("ignore", "Game .* is not fully supported")
            game = textworld.start(str(self._games[task]), infos)
        try:
            state, score = game.reset(), 0
            action = yield Turn(_plain(f"{state.objective} {state.description}"), _commands(state))
            while True:
                previous_score, (state, score, is_over) = score, game.step(action)
                action = yield Turn(
                    _plain(state.feedback), () if is_over else _commands(state), score - previous_score, state.won
                )
        finally:
            game.close()


def _commands(state: Any) -> list[str]:
    return [command for command in state.admissible_commands if not command.startswith(_ONLY_LOOKS)] or ["look"]


def _plain(text: str) -> str:
    return " ".join(_STATUS_LINE.sub("", text).split())
