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
from agentmem_compilers.romem.episodes import Episode, prompt_for, round_robin_writers, steps_of, take_steps
from agentmem_compilers.romem.fit import fit_operators
from agentmem_compilers.romem.forms import RAW
from agentmem_compilers.romem.layout_table import LayoutTable
from agentmem_compilers.romem.operators import Operators
from agentmem_compilers.romem.pace import PILOT_EPISODES, RoundSize, first_size, next_size
from agentmem_compilers.romem.pool import Pool
from agentmem_compilers.romem.reading import OperatorExample, ReadRequest, write_notes
from agentmem_compilers.romem.rollouts import explore
from agentmem_compilers.romem.settings import Recipe
from agentmem_compilers.romem.stored import KIND, any_shrunk
from agentmem_stores.artifact import Array, decode_artifact, encode_artifact
from agentmem_stores.cache import CHECKPOINTS, Cache
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import Task

_TRAINING_COST = 2  # assumes that training the adapters on an episode takes as long as exploring it


@dataclass
class TrainerState:
    """What the next round starts from. The field names are stored in checkpoints.

    `best` has the weights of `best_round`. `writing` and `reading` have each operator's examples from all rounds.
    """

    running_gains: dict[str, float]
    best: dict[str, Array]
    best_round: int = 0
    rounds: list[dict[str, Any]] = field(default_factory=list)
    writing: list[OperatorExample] = field(default_factory=list)
    reading: list[OperatorExample] = field(default_factory=list)


class Trainer:
    """`key` hashes all that decides the result. Finished rounds are checkpointed under it."""

    def __init__(
        self, operators: LayoutTable | Operators, pool: Pool, profiles: Mapping[str, str], recipe: Recipe, key: str
    ) -> None:
        self._operators, self._pool, self._profiles, self._recipe, self._key = operators, pool, profiles, recipe, key
        self._checkpoints, operators.between_batches = Cache(CHECKPOINTS), pool.check_time
        self.state = TrainerState(dict.fromkeys(profiles, 0.0), operators.tensors())
        self._last_seconds: float | None = None

    def resume(self, max_rounds: int) -> None:
        """Continue from the checkpoint, unless it has more than `max_rounds` rounds.

        Rounds that a time limit shrank are not taken up by a run that has none.
        """
        if not (data := self._checkpoints.get(self._key)):
            return
        tensors = decode_artifact(data, Path("checkpoint")).tensors
        fields = json.loads(tensors.pop("state").tobytes())
        if len(fields["rounds"]) <= max_rounds and (
            self._pool.seconds_left is not None or not any_shrunk(fields["rounds"])
        ):
            examples = {name: [OperatorExample(**record) for record in fields[name]] for name in ("writing", "reading")}
            best = {name: tensors.pop(f"best.{name}") for name in self.state.best}
            self.state = TrainerState(**fields | examples, best=best)
            self._operators.load(tensors)
            self._operators.is_trained = bool(self.state.reading)

    def run_round(
        self, training: Sequence[Task], held_out: Sequence[Task], rounds_left: int, progress: Progress
    ) -> dict[str, Any]:
        """Returns the round's record. If the round is interrupted, the state stays that of the round before."""
        full = RoundSize(min(self._recipe.episodes, len(training)), len(held_out))
        size, started = self._size(training, full, rounds_left), self._pool.seconds_left
        operators, recipe, state, number = self._operators, self._recipe, self.state, len(self.state.rounds) + 1
        episodes, key = self._episodes(training, size.episodes), content_hash(self._key, number)
        seed = (recipe.seed + number) % 2**32
        exploration = explore(operators, self._pool, episodes, self._profiles, recipe.rollouts, seed)
        write_examples = state.writing + exploration.write_examples
        read_examples = state.reading + exploration.read_examples
        if isinstance(operators, LayoutTable):
            operators.fit(read_examples)
        elif read_examples:
            fit_operators(operators, write_examples, read_examples, recipe, key, progress)
        operators.is_trained = bool(read_examples)
        episode_gains, draws = defaultdict[str, list[float]](list), Counter[str]()
        for episode, gain in zip(episodes, exploration.gains, strict=True):
            draws.update(models := (*episode.writers, episode.reader))
            for id in set(models):
                episode_gains[id].append(gain)
        record: dict[str, Any] = self._held_out_scores(held_out[: size.held_out]) | {
            "round": number,
            **({} if size == full else {"shrunk_to": vars(size)}),
            "draw_rate": {id: draws[id] / draws.total() for id in self._profiles},
            "lessons": {"write": len(exploration.write_examples), "read": len(exploration.read_examples)},
        }
        state.running_gains = curriculum.updated(state.running_gains, episode_gains)
        state.writing, state.reading = write_examples, read_examples
        state.rounds.append(record)
        tensors = operators.tensors()
        if read_examples and record["mean_gain"] >= max(0, *(earlier["mean_gain"] for earlier in state.rounds)):
            state.best, state.best_round = tensors, number
        self._save(tensors)
        self._checkpoints.remove(key)
        self._last_seconds = None if started is None else started - (self._pool.seconds_left or 0)
        return record

    def _size(self, training: Sequence[Task], full: RoundSize, rounds_left: int) -> RoundSize:
        if (before := self._pool.seconds_left) is None:
            return full
        sizes = [RoundSize(**record.get("shrunk_to", vars(full))) for record in self.state.rounds]
        if self._last_seconds is not None:
            return next_size(full, sizes[-1], self._last_seconds, before, rounds_left)
        # The pilot's episodes are the round's first, so their replies are cached for it. The first few load the models.
        pilot = self._episodes(training, min(PILOT_EPISODES, full.episodes))
        for part in (pilot[: len(pilot) // 3], pilot[len(pilot) // 3 :]):
            before = self._pool.seconds_left or 0
            if part:
                explore(self._operators, self._pool, part, self._profiles, self._recipe.rollouts, 0)
        left = self._pool.seconds_left or 0
        cost = (before - left) / len(part) * (1 if isinstance(self._operators, LayoutTable) else _TRAINING_COST)
        size = first_size(full, cost, left, rounds_left)
        return RoundSize(size.episodes, sizes[-1].held_out) if sizes else size

    def _episodes(self, tasks: Sequence[Task], count: int) -> list[Episode]:
        """Draw the next round's episodes. Every task is used once before any is used again."""
        number, full = len(self.state.rounds) + 1, {"episodes": min(self._recipe.episodes, len(tasks))}
        used = sum(record.get("shrunk_to", full)["episodes"] for record in self.state.rounds)
        recipe, rng, gains = self._recipe, random.Random(f"{self._recipe.seed}:{number}"), self.state.running_gains
        order = random.Random(recipe.seed).sample(tasks, len(tasks))
        vectors = self._operators.embed([*self._profiles.values()])
        episodes = []
        for task in (order[index % len(order)] for index in range(used, used + count)):
            reader, *writers = curriculum.draw(1 + len(steps_of(task)), gains, vectors, recipe.strength, rng)
            episodes.append(Episode(task, tuple(writers), reader))
        return episodes

    def _held_out_scores(self, tasks: Sequence[Task]) -> dict[str, Any]:
        """Each model reads every held-out task. Its gain is in F1."""
        operators, ids = self._operators, [*self._profiles]
        banks = take_steps(self._pool, tasks, round_robin_writers(tasks, ids), "held out")
        shortlists = [operators.shortlist(bank, task.question) for bank, task in zip(banks, tasks, strict=True)]
        notes, gains, layouts = write_notes(operators, shortlists, self._profiles), {}, {}
        for id, profile in self._profiles.items():
            contexts = operators.read(
                [ReadRequest(profile, task.question, entries) for task, entries in zip(tasks, notes, strict=True)]
            )
            scores = []
            for texts in ([context.text for context in contexts], [RAW.context(bank) for bank in banks]):
                calls = [(id, prompt_for(task.question, text)) for task, text in zip(tasks, texts, strict=True)]
                replies = self._pool.ask(calls, f"held out, {id}")
                scores.append(
                    fmean(answer_f1(reply.text, task.answers) for reply, task in zip(replies, tasks, strict=True))
                )
            gains[id] = scores[0] - scores[1]
            layouts[id] = dict(Counter(str(context.layout) for context in contexts).most_common())
        return {"gain": gains, "mean_gain": fmean(gains.values()), "layouts": layouts}

    def _save(self, latest: Mapping[str, Array]) -> None:
        state = self.state
        fields = json.dumps({name: value for name, value in vars(state).items() if name != "best"}, default=asdict)
        tensors = {**latest, **{f"best.{name}": array for name, array in state.best.items()}}
        self._checkpoints.put(
            self._key, encode_artifact(KIND, {}, tensors | {"state": np.frombuffer(fields.encode(), np.uint8)})
        )
