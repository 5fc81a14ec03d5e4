"""How a library call tells its caller what is happening. The library itself prints nothing."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """`done` of `total` units of a stage are finished."""

    stage: str
    done: int
    total: int


@dataclass(frozen=True)
class Note:
    """Something to tell the user. A warning means that input was left out or cut, or a result is doubtful."""

    text: str
    warning: bool = False


Progress = Callable[[Step | Note], None]


def silent(event: Step | Note) -> None:
    """The default progress callback."""
