"""Expert iteration: rounds of drawing episodes, exploring, training, and measuring on held-out tasks.

With `--max-minutes`, a round explores only until its share of the time is spent, so that all rounds finish.
"""

import json
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from agentmem_compilers.metrics import answer_f1
from agentmem_compilers.progress import Progress
from agentmem_compilers.romem.episodes import (
    PoolEpisode,
    draw_models,
    prompt_for,
    round_robin_writers,
    steps_of,
    take_steps,
    updated_gains,
)
from agentmem_compilers.romem.fit import fit_operators
from agentmem_compilers.romem.layouts import RAW
from agentmem_compilers.romem.lora_operators import LoraOperators
from agentmem_compilers.romem.operator_file import KIND, any_shrunk
from agentmem_compilers.romem.operators import OperatorExample
from agentmem_compilers.romem.options import RomemOptions
from agentmem_compilers.romem.pool import Pool
from agentmem_compilers.romem.rollouts import Exploration, explore
from agentmem_compilers.romem.table import LayoutTable
from agentmem_stores.artifact import Array, decode_artifact, encode_artifact
from agentmem_stores.cache import CHECKPOINTS, Cache
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import Task

_TRAINING_COST = 2  # assumes that training the adapters on an episode takes as long as exploring it
_FEWEST = 8  # episodes in a round, and held-out tasks
_SMALLEST_SLICE = 4  # episodes
_HELD_OUT_SHARE = 0.25  # of the time, until a round has shown what it takes
_MARGIN = 0.9  # of that share, this much is planned for


@dataclass(frozen=True)
class RoundSize:
    episodes: int
    held_out: int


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


class RoundTrainer:
    """`key` hashes all that decides the result. Finished rounds are checkpointed under it."""

    def __init__(
        self,
        operators: LayoutTable | LoraOperators,
        pool: Pool,
        profiles: Mapping[str, str],
        job: RomemOptions,
        key: str,
    ) -> None:
        operators.between_batches = pool.check_time
        self._operators, self._pool, self._profiles = operators, pool, profiles
        self._job, self._key = job, key
        self._checkpoints = Cache(CHECKPOINTS)
        self.state = TrainerState(dict.fromkeys(profiles, 0.0), operators.tensors())
        self._longest_wrap_up = 0.0  # the most seconds that a round has taken to train and to score

    def resume(self, max_rounds: int) -> None:
        """Continue from the checkpoint, unless it has more than `max_rounds` rounds.

        Rounds that a time limit shrank are not taken up by a run that has none.
        """
        if not (data := self._checkpoints.get(self._key)):
            return
        tensors = decode_artifact(data, Path("checkpoint")).tensors
        fields = json.loads(tensors.pop("state").tobytes())
        has_limit = self._pool.seconds_left is not None
        if len(fields["rounds"]) > max_rounds or (any_shrunk(fields["rounds"]) and not has_limit):
            return
        examples = {name: [OperatorExample(**record) for record in fields[name]] for name in ("writing", "reading")}
        best = {name: tensors.pop(f"best.{name}") for name in self.state.best}
        self.state = TrainerState(**fields | examples, best=best)
        self._operators.load(tensors)
        self._operators.is_trained = bool(self.state.reading)

    def run_round(self, training: Sequence[Task], held_out: Sequence[Task], progress: Progress) -> dict[str, Any]:
        """Returns the round's record. If the round is interrupted, the state stays that of the round before."""
        operators, job, state = self._operators, self._job, self.state
        number = len(state.rounds) + 1
        full = RoundSize(min(job.episodes, len(training)), len(held_out))
        episodes = self._episodes(training, full.episodes)
        exploration, size = self._explore_in_time(episodes, full, job.seed + number)
        episodes = episodes[: size.episodes]
        left_after_exploring = self._pool.seconds_left or 0

        write_examples = state.writing + exploration.write_examples
        read_examples = state.reading + exploration.read_examples
        key = content_hash(self._key, number)
        if isinstance(operators, LayoutTable):
            operators.fit(write_examples, read_examples)
        elif read_examples:
            fit_operators(operators, write_examples, read_examples, job.epochs, job.learning_rate, key, progress)
        operators.is_trained = bool(read_examples)

        draws = Counter(id for episode in episodes for id in episode.models)
        gains, layouts = self._held_out_scores(held_out[: size.held_out])
        tensors = stored = operators.tensors()
        if isinstance(operators, LayoutTable):
            # Few episodes can mislead the table, so a reader that it harms on the held-out tasks keeps the raw steps.
            harmed = [id for id, gain in gains.items() if gain < 0]
            stored = operators.tensors(raw_for=[self._profiles[id] for id in harmed])
            for id in harmed:
                gains[id], layouts[id] = 0.0, {str(RAW): size.held_out}
        record: dict[str, Any] = {
            "gain": gains,
            "mean_gain": fmean(gains.values()),
            "layouts": layouts,
            "round": number,
            **({} if size == full else {"shrunk_to": vars(size)}),
            "draw_rate": {id: draws[id] / draws.total() for id in self._profiles},
            "lessons": {"write": len(exploration.write_examples), "read": len(exploration.read_examples)},
        }

        state.running_gains = updated_gains(state.running_gains, episodes, exploration.gains)
        state.writing, state.reading = write_examples, read_examples
        state.rounds.append(record)
        if read_examples and record["mean_gain"] >= max(0, *(earlier["mean_gain"] for earlier in state.rounds)):
            state.best, state.best_round = stored, number
        self._save(tensors)
        self._checkpoints.remove(key)
        self._longest_wrap_up = max(self._longest_wrap_up, left_after_exploring - (self._pool.seconds_left or 0))
        return record

    def _explore_in_time(
        self, episodes: Sequence[PoolEpisode], full: RoundSize, seed: int
    ) -> tuple[Exploration, RoundSize]:
        """Explore in slices, and look at the clock after each: an episode's cost varies with its reader and layouts."""
        if (seconds_left := self._pool.seconds_left) is None:
            return self._explore(episodes, seed), full
        earlier = self.state.rounds
        reserved = self._longest_wrap_up or _HELD_OUT_SHARE * seconds_left
        share = (seconds_left - reserved) / (self._job.rounds - len(earlier))
        if isinstance(self._operators, LoraOperators):
            share /= _TRAINING_COST

        exploration, done, spent = Exploration([], [], []), 0, 0.0
        count = _FEWEST
        while count >= _SMALLEST_SLICE and done < len(episodes):
            exploration += self._explore(episodes[done : done + count], seed + done)
            done = len(exploration.gains)
            spent = max(seconds_left - (self._pool.seconds_left or 0), 1e-6)
            affordable = (share - spent) * done / spent
            # Cached replies look free, so the episodes at most double.
            count = min(int(affordable / 2), done)

        # All rounds are scored on the same tasks. In the first round, a task costs about what an episode does.
        if earlier:
            held_out = earlier[-1].get("shrunk_to", vars(full))["held_out"]
        else:
            held_out = min(max(int(_MARGIN * reserved * done / spent), _FEWEST), full.held_out)
        return exploration, RoundSize(done, held_out)

    def _explore(self, episodes: Sequence[PoolEpisode], seed: int) -> Exploration:
        return explore(self._operators, self._pool, episodes, self._profiles, self._job.rollouts, seed % 2**32)

    def _episodes(self, tasks: Sequence[Task], count: int) -> list[PoolEpisode]:
        """Draw the next round's episodes. Every task is used once before any is used again."""
        job, state = self._job, self.state
        full = {"episodes": min(job.episodes, len(tasks))}
        used = sum(record.get("shrunk_to", full)["episodes"] for record in state.rounds)
        order = random.Random(job.seed).sample(tasks, len(tasks))
        rng = random.Random(f"{job.seed}:{len(state.rounds) + 1}")
        vectors = self._operators.embed([*self._profiles.values()])
        episodes = []
        for task in (order[index % len(order)] for index in range(used, used + count)):
            reader, *writers = draw_models(1 + len(steps_of(task)), state.running_gains, vectors, job.strength, rng)
            episodes.append(PoolEpisode(task, tuple(writers), reader))
        return episodes

    def _held_out_scores(self, tasks: Sequence[Task]) -> tuple[dict[str, float], dict[str, dict[str, int]]]:
        """Each model reads every held-out task. Returns each one's gain in F1, and the layouts that it got."""
        operators = self._operators
        banks = take_steps(self._pool, tasks, round_robin_writers(tasks, [*self._profiles]), "held out")
        notes = operators.with_notes(operators.shortlists(tasks, banks), self._profiles)
        raw = [RAW.context(bank) for bank in banks]
        gains, layouts = {}, {}
        for id, profile in self._profiles.items():
            contexts = operators.read_for(profile, tasks, notes)
            texts = [context.text for context in contexts]
            gains[id] = self._mean_f1(id, tasks, texts) - self._mean_f1(id, tasks, raw)
            layouts[id] = dict(Counter(str(context.layout) for context in contexts).most_common())
        return gains, layouts

    def _mean_f1(self, reader: str, tasks: Sequence[Task], contexts: Sequence[str]) -> float:
        calls = [(reader, prompt_for(task.question, context)) for task, context in zip(tasks, contexts, strict=True)]
        replies = self._pool.ask(calls, f"held out, {reader}")
        return fmean(answer_f1(reply.text, task.answers) for reply, task in zip(replies, tasks, strict=True))

    def _save(self, latest: Mapping[str, Array]) -> None:
        state = self.state
        fields = json.dumps({name: value for name, value in vars(state).items() if name != "best"}, default=asdict)
        tensors = {**latest, **{f"best.{name}": array for name, array in state.best.items()}}
        self._checkpoints.put(
            self._key, encode_artifact(KIND, {}, tensors | {"state": np.frombuffer(fields.encode(), np.uint8)})
        )
