"""Prompts on which a memory should leave the model as it was."""

from importlib.resources import files


def everyday_prompts() -> list[str]:
    """Questions on no topic in particular."""
    return files(__package__).joinpath("everyday.txt").read_text("utf-8").splitlines()
