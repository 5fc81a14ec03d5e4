"""An environment for `build-memorilla --env`: a sign names a door, and a turn later one must be opened."""

import random

from agentmem import Turn

DOORS = ("red", "blue", "green")


class Doors:
    tasks = tuple(f"hall-{number}" for number in range(80))

    def play(self, task):
        right = random.Random(task).choice(DOORS)
        yield Turn(f"A sign says: {right}.", ["walk on"])
        action = yield Turn("You see three doors.", [f"open {door}" for door in DOORS])
        is_won = action == f"open {right}"
        yield Turn("You are out." if is_won else "It is a cupboard.", reward=float(is_won), is_won=is_won)


environment = Doors()
