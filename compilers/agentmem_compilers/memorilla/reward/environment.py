"""What a module can be trained on by reward: games in which an agent picks one of some actions at each turn."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol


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
