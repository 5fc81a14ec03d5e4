"""Opening the environment that --env names."""

import runpy
from pathlib import Path

from agentmem_compilers.memorilla.reward.environment import Environment
from agentmem_compilers.memorilla.reward.textworld_games import TextWorldGames
from agentmem_compilers.models.training.processes import reopens
from agentmem_stores.errors import InputError, first_line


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
