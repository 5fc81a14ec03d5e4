"""A folder of games from TextWorld's `tw-make`, as an `Environment`."""

import re
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from agentmem_compilers.memorilla.reward.environment import Game, Turn
from agentmem_stores.errors import InputError

_STATUS_LINE = re.compile(r"^>.*", re.MULTILINE)
_ONLY_LOOKS = ("look", "inventory", "examine ")


class TextWorldGames:
    """Reward is the change in score. Commands that only look are left out, since each would cost a turn."""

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
