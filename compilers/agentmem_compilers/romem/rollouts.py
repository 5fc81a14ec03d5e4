"""The expert step: try several contexts on each episode's reader, and keep what beat raw concatenation.

reward = (F1 + containment) / 2        so that neither a terse nor a rambling reply wins by its length
gain   = reward - the reward with the raw steps, for the same task and the same models
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from agentmem_compilers.metrics import answer_f1, contains_answer
from agentmem_compilers.models.writer import Decoding
from agentmem_compilers.romem.episodes import Episode, prompt_for, take_steps
from agentmem_compilers.romem.forms import FIXED, FORMS, LAYOUTS, NOTE_SEEDS, NOTES, RAW, REWRITTEN, Layout
from agentmem_compilers.romem.operators import CONTEXT_TOKENS, Context, Operators, Reading
from agentmem_compilers.romem.pool import Pool
from agentmem_stores.bank import Entry

_TEMPERATURE, _EXPLORING_SHARE = 0.7, 0.5


@dataclass(frozen=True)
class Lesson:
    """What an operator was `shown`, and should have written, if anything. A read lesson has `rewards`, by layout."""

    profile: str
    shown: str
    target: str = ""
    rewards: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Rollout:
    reading: Reading
    context: Context
    reward: float


@dataclass(frozen=True)
class Harvest:
    """`gains` has the gain that the operators as they are can expect, for each episode."""

    writing: list[Lesson]
    reading: list[Lesson]
    gains: list[float]


def noted(
    operators: Operators, banks: Sequence[Sequence[Entry]], profiles: Mapping[str, str], heat: float = 0, seed: int = 0
) -> list[tuple[Entry, ...]]:
    entries = [entry for bank in banks for entry in bank]
    written = iter(operators.write(entries, [profiles[entry.writer] for entry in entries], heat, seed))
    return [tuple(next(written) for _ in bank) for bank in banks]


def explore(
    operators: Operators, pool: Pool, episodes: Sequence[Episode], profiles: Mapping[str, str], count: int, seed: int
) -> Harvest:
    """Each episode gets `count` rollouts besides the raw one. Untrained operators try the fixed forms."""
    tasks = [episode.task for episode in episodes]
    banks = take_steps(pool, tasks, [episode.writers for episode in episodes], "episodes")
    banks = [[*operators.shortlist(bank, task.question)] for bank, task in zip(banks, tasks, strict=True)]
    readings = [
        Reading(profiles[episode.reader], episode.task.question, entries)
        for episode, entries in zip(episodes, noted(operators, banks, profiles), strict=True)
    ]
    chances, generator = operators.chances(readings), np.random.default_rng(seed)
    tried = [
        (row, readings[row], layout)
        for row, own in enumerate(chances)
        for layout in (RAW, *(_sampled(own, count, generator) if operators.is_trained else map(Layout, FIXED[1:])))
    ]
    if operators.is_trained:  # the write operator explores too
        sampled = noted(operators, banks, profiles, _TEMPERATURE, seed)
        tried += [(row, replace(readings[row], entries=own), Layout(NOTES)) for row, own in enumerate(sampled)]
    rows, asked, layouts = zip(*tried, strict=True)
    contexts = operators.contexts(asked, layouts, Decoding(CONTEXT_TOKENS, _TEMPERATURE, seed))
    calls = [
        (episodes[r].reader, prompt_for(tasks[r].question, own.text)) for r, own in zip(rows, contexts, strict=True)
    ]
    rollouts: list[list[_Rollout]] = [[] for _ in episodes]
    for row, reading, context, said in zip(rows, asked, contexts, pool.ask(calls, "rollouts"), strict=True):
        reward = (answer_f1(said.text, tasks[row].answers) + contains_answer(said.text, tasks[row].answers)) / 2
        # A lucky invention must not be learned.
        rollouts[row].append(_Rollout(reading, context, 0.0 if context.invented else reward))
    return Harvest(
        [lesson for own in rollouts for lesson in _write_lessons(operators, own, profiles)],
        [lesson for own in rollouts if (lesson := _read_lesson(operators, own))],
        [_expected_gain(own, row) for own, row in zip(rollouts, chances, strict=True)],
    )


def _sampled(chances: np.ndarray, count: int, generator: np.random.Generator) -> list[Layout]:
    """Other layouts than the raw one: partly as the operator would choose, and partly by chance."""
    weights = (1 - _EXPLORING_SHARE) * chances[1:] + _EXPLORING_SHARE / len(chances)
    places = generator.choice(len(weights), min(count, len(weights)), replace=False, p=weights / weights.sum())
    return [LAYOUTS[1 + place] for place in places]


def _best(rollouts: Sequence[_Rollout], forms: Sequence[str]) -> _Rollout | None:
    """Of these forms, the first with the most reward, if that is some and no less than the raw steps'."""
    among = [own for form in forms for own in rollouts if own.context.layout.form == form]
    best = max(among, key=lambda own: own.reward, default=None)
    return best if best and best.reward > 0 and best.reward >= rollouts[0].reward else None


def _write_lessons(operators: Operators, rollouts: Sequence[_Rollout], profiles: Mapping[str, str]) -> list[Lesson]:
    if not (best := _best(rollouts, (NOTES, *NOTE_SEEDS))):
        return []
    note_of = FORMS[best.context.layout.form]
    return [Lesson(profiles[own.writer], operators.shown_step(own), note_of(own)) for own in best.reading.entries]


def _read_lesson(operators: Operators, rollouts: Sequence[_Rollout]) -> Lesson | None:
    """None if the layout made no difference."""
    reading, best = rollouts[0].reading, _best(rollouts, (REWRITTEN, "answers", NOTES, "evidence"))
    rewards = {str(own.context.layout): own.reward for own in rollouts if own.reading is reading}
    if len(set(rewards.values())) == 1:
        return None
    target = best.context.text if best and best.reward > rollouts[0].reward else ""
    return Lesson(reading.profile, operators.shown_bank(reading), target, rewards)


def _expected_gain(rollouts: Sequence[_Rollout], chances: np.ndarray) -> float:
    weights = [chances[LAYOUTS.index(own.context.layout)] + 1e-9 for own in rollouts]
    return float(np.average([own.reward for own in rollouts], weights=weights)) - rollouts[0].reward
