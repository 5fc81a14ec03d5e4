"""Expert iteration: rounds of drawing episodes, exploring, training, and measuring on held-out tasks."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from agentmem_compilers.metrics import answer_f1
from agentmem_compilers.progress import Progress
from agentmem_compilers.romem import curriculum
from agentmem_compilers.romem.episodes import Episode, in_turn, prompt_for, steps_of, take_steps
from agentmem_compilers.romem.fit import fit_operators
from agentmem_compilers.romem.forms import RAW
from agentmem_compilers.romem.operators import Operators, Reading
from agentmem_compilers.romem.pool import Pool
from agentmem_compilers.romem.rollouts import Lesson, explore, noted
from agentmem_compilers.romem.settings import Recipe
from agentmem_compilers.romem.stored import KIND
from agentmem_stores.artifact import Array, decode_artifact, encode_artifact
from agentmem_stores.cache import CHECKPOINTS, Cache
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import Task


@dataclass
class State:
    """All that the next round goes on from. `best` are the weights of `best_round`."""

    running_gains: dict[str, float]
    best: dict[str, Array]
    best_round: int = 0
    rounds: list[dict[str, Any]] = field(default_factory=list)
    writing: list[Lesson] = field(default_factory=list)
    reading: list[Lesson] = field(default_factory=list)


class Trainer:
    """`key` hashes all that decides the result. Finished rounds are found again under it, up to `most` of them."""

    def __init__(self, operators: Operators, pool: Pool, profiles: Mapping[str, str], recipe: Recipe, key: str) -> None:
        self._operators, self._pool, self._profiles, self._recipe, self._key = operators, pool, profiles, recipe, key
        self._checkpoints, operators.pause = Cache(CHECKPOINTS), pool.check_time
        self.state = State(dict.fromkeys(profiles, 0.0), operators.network.tensors())

    def resume(self, most: int) -> None:
        """Go on from the checkpoint, unless it is past round `most`."""
        if not (data := self._checkpoints.get(self._key)):
            return
        tensors = decode_artifact(data, Path("checkpoint")).tensors
        fields = json.loads(tensors.pop("state").tobytes())
        if len(fields["rounds"]) <= most:
            lessons = {name: [Lesson(**own) for own in fields[name]] for name in ("writing", "reading")}
            best = {name: tensors.pop(f"best.{name}") for name in self.state.best}
            self.state = State(**fields | lessons, best=best)
            self._operators.network.load(tensors)
            self._operators.is_trained = bool(self.state.reading)

    def run_round(self, training: Sequence[Task], held_out: Sequence[Task], progress: Progress) -> dict[str, Any]:
        """Returns its record. If it is stopped, the state stays that of the round before."""
        operators, recipe, state, number = self._operators, self._recipe, self.state, len(self.state.rounds) + 1
        episodes, key = self._episodes(training, number), content_hash(self._key, number)
        seed = (recipe.seed + number) % 2**32
        harvest = explore(operators, self._pool, episodes, self._profiles, recipe.rollouts, seed)
        writing, reading = state.writing + harvest.writing, state.reading + harvest.reading
        if reading:
            fit_operators(operators, writing, reading, recipe, key, progress)
            operators.is_trained = True
        seen, draws = defaultdict[str, list[float]](list), Counter[str]()
        for episode, gain in zip(episodes, harvest.gains, strict=True):
            draws.update(models := (*episode.writers, episode.reader))
            for id in set(models):
                seen[id].append(gain)
        record: dict[str, Any] = self._measured(held_out) | {
            "round": number,
            "draw_rate": {id: draws[id] / draws.total() for id in self._profiles},
            "lessons": {"write": len(harvest.writing), "read": len(harvest.reading)},
        }
        state.running_gains, state.writing, state.reading = (
            curriculum.updated(state.running_gains, seen),
            writing,
            reading,
        )
        state.rounds.append(record)
        tensors = operators.network.tensors()
        if reading and record["mean_gain"] >= max(0, *(own["mean_gain"] for own in state.rounds)):
            state.best, state.best_round = tensors, number
        self._save(tensors)
        self._checkpoints.remove(key)
        return record

    def _episodes(self, tasks: Sequence[Task], number: int) -> list[Episode]:
        """Every task comes once before any comes again."""
        recipe, chance, gains = self._recipe, random.Random(f"{self._recipe.seed}:{number}"), self.state.running_gains
        order, vectors = (
            random.Random(recipe.seed).sample(tasks, len(tasks)),
            self._operators.embed([*self._profiles.values()]),
        )
        count, episodes = min(recipe.episodes, len(tasks)), []
        for task in (order[place % len(order)] for place in range((number - 1) * count, number * count)):
            reader, *writers = curriculum.draw(1 + len(steps_of(task)), gains, vectors, recipe.strength, chance)
            episodes.append(Episode(task, tuple(writers), reader))
        return episodes

    def _measured(self, tasks: Sequence[Task]) -> dict[str, Any]:
        """Each model reads every held-out task. Its gain is in F1."""
        operators, ids = self._operators, [*self._profiles]
        banks = take_steps(self._pool, tasks, in_turn(tasks, ids), "held out")
        short = [operators.shortlist(bank, task.question) for bank, task in zip(banks, tasks, strict=True)]
        notes, gains, layouts = noted(operators, short, self._profiles), {}, {}
        for id, profile in self._profiles.items():
            contexts = operators.read([Reading(profile, t.question, own) for t, own in zip(tasks, notes, strict=True)])
            scores = []
            for texts in ([own.text for own in contexts], [RAW.context(bank) for bank in banks]):
                calls = [(id, prompt_for(task.question, text)) for task, text in zip(tasks, texts, strict=True)]
                said = self._pool.ask(calls, f"held out, {id}")
                scores.append(fmean(answer_f1(own.text, task.answers) for own, task in zip(said, tasks, strict=True)))
            gains[id], layouts[id] = (
                scores[0] - scores[1],
                dict(Counter(str(own.layout) for own in contexts).most_common()),
            )
        return {"gain": gains, "mean_gain": fmean(gains.values()), "layouts": layouts}

    def _save(self, latest: Mapping[str, Array]) -> None:
        state = self.state
        fields = json.dumps({name: own for name, own in vars(state).items() if name != "best"}, default=asdict)
        tensors = {**latest, **{f"best.{name}": own for name, own in state.best.items()}}
        self._checkpoints.put(
            self._key, encode_artifact(KIND, {}, tensors | {"state": np.frombuffer(fields.encode(), np.uint8)})
        )
