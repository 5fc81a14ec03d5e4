"""The expert step: try several contexts on each episode's reader, and keep what beat raw concatenation.

reward = (F1 + containment) / 2        so that neither a terse nor a rambling reply wins by its length
gain   = reward - the reward with the raw steps, for the same task and the same models
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from agentmem_compilers.metrics import answer_f1, contains_answer
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.romem.episodes import PoolEpisode, prompt_for, take_steps
from agentmem_compilers.romem.layouts import FIXED, FORMS, LAYOUTS, NOTE_SEEDS, NOTES, RAW, REWRITTEN, ContextLayout
from agentmem_compilers.romem.lora_operators import LoraOperators
from agentmem_compilers.romem.operators import (
    CONTEXT_TOKENS,
    OperatorExample,
    Operators,
    ReaderContext,
    ReadRequest,
)
from agentmem_compilers.romem.options import SELECTOR_SAMPLES
from agentmem_compilers.romem.pool import Pool
from agentmem_compilers.romem.table import LayoutTable
from agentmem_stores.bank import Entry

_TEMPERATURE = 0.7
_EXPLORING_SHARE = 0.5  # of the chance to try a layout, this much is spread evenly over all


@dataclass(frozen=True)
class _Rollout:
    request: ReadRequest
    context: ReaderContext
    reward: float


@dataclass(frozen=True)
class Exploration:
    """What a round's rollouts gave. `gains` has, for each episode, the expected gain of the present operators."""

    write_examples: list[OperatorExample]
    read_examples: list[OperatorExample]
    gains: list[float]

    def __add__(self, other: "Exploration") -> "Exploration":
        return Exploration(
            self.write_examples + other.write_examples,
            self.read_examples + other.read_examples,
            self.gains + other.gains,
        )


def explore(
    operators: LayoutTable | LoraOperators,
    pool: Pool,
    episodes: Sequence[PoolEpisode],
    profiles: Mapping[str, str],
    count: int,
    seed: int,
) -> Exploration:
    """Each episode gets up to `count` rollouts besides the raw one. Untrained operators try the fixed forms."""
    tasks = [episode.task for episode in episodes]
    banks = take_steps(pool, tasks, [episode.writers for episode in episodes], "episodes")
    shortlists = operators.shortlists(tasks, banks)
    requests = [
        ReadRequest(profiles[episode.reader], episode.task.question, entries)
        for episode, entries in zip(episodes, operators.with_notes(shortlists, profiles), strict=True)
    ]
    probabilities, rng = operators.layout_probabilities(requests), np.random.default_rng(seed)
    tried = [
        (row, requests[row], layout)
        for row, episode_probabilities in enumerate(probabilities)
        for layout in (RAW, *_layouts_to_try(operators, requests[row].profile, episode_probabilities, count, rng))
    ]
    samples = SELECTOR_SAMPLES if isinstance(operators, LayoutTable) else int(operators.is_trained)
    for sample in range(samples):  # the write operator explores too
        sampled = operators.with_notes(shortlists, profiles, _TEMPERATURE, samples * seed + sample)
        tried += [
            (row, replace(requests[row], entries=entries), ContextLayout(NOTES)) for row, entries in enumerate(sampled)
        ]
    rows, tried_requests, layouts = zip(*tried, strict=True)
    contexts = operators.contexts(tried_requests, layouts, Decoding(CONTEXT_TOKENS, _TEMPERATURE, seed))
    calls = [
        (episodes[row].reader, prompt_for(tasks[row].question, context.text))
        for row, context in zip(rows, contexts, strict=True)
    ]
    rollouts: list[list[_Rollout]] = [[] for _ in episodes]
    for row, request, context, reply in zip(rows, tried_requests, contexts, pool.ask(calls, "rollouts"), strict=True):
        reward = (answer_f1(reply.text, tasks[row].answers) + contains_answer(reply.text, tasks[row].answers)) / 2
        # A context with invented names or numbers gets no reward, so that a lucky guess is not learned.
        rollouts[row].append(_Rollout(request, context, 0.0 if context.invented else reward))
    gains = [_expected_gain(group, row) for group, row in zip(rollouts, probabilities, strict=True)]
    if isinstance(operators, LayoutTable):
        steps_and_rollouts = zip(shortlists, rollouts, strict=True)
        return Exploration(
            [example for pair in steps_and_rollouts for example in _selector_examples(operators, *pair, profiles)],
            [OperatorExample(group[0].request.profile, rewards=_rewards(group)) for group in rollouts],
            gains,
        )
    return Exploration(
        [example for group in rollouts for example in _write_examples(operators, group, profiles)],
        [example for group in rollouts if (example := _read_example(operators, group))],
        gains,
    )


def _layouts_to_try(
    operators: Operators, profile: str, probabilities: np.ndarray, count: int, rng: np.random.Generator
) -> list[ContextLayout]:
    """The layouts to try besides the raw one, which is the first of `probabilities` [L]."""
    fixed = [*map(ContextLayout, FIXED[1:])]
    if isinstance(operators, LayoutTable):
        return [ContextLayout(NOTES), *(operators.contenders(profile)[:count] if operators.is_trained else fixed)]
    if not operators.is_trained:
        return fixed
    weights = (1 - _EXPLORING_SHARE) * probabilities[1:] + _EXPLORING_SHARE / len(probabilities)
    indices = rng.choice(len(weights), min(count, len(weights)), replace=False, p=weights / weights.sum())
    return [LAYOUTS[1 + index] for index in indices]


def _best(rollouts: Sequence[_Rollout], forms: Sequence[str]) -> _Rollout | None:
    """The best rollout in one of `forms`; a tie goes to the earlier form.

    None unless its reward is above zero, and at least that of the raw steps, which are the first rollout.
    """
    candidates = [rollout for form in forms for rollout in rollouts if rollout.context.layout.form == form]
    best = max(candidates, key=lambda rollout: rollout.reward, default=None)
    return best if best and best.reward > 0 and best.reward >= rollouts[0].reward else None


def _selector_examples(
    operators: LayoutTable, steps: Sequence[Entry], rollouts: Sequence[_Rollout], profiles: Mapping[str, str]
) -> list[OperatorExample]:
    """Each distinct set of notes that was tried, less the episode's mean. There are none if all did equally well."""
    tried = {rollout.context.text: rollout for rollout in rollouts if rollout.context.layout.form == NOTES}.values()
    gains = np.array([rollout.reward - rollouts[0].reward for rollout in tried])  # [R]
    if len(set(gains)) < 2:
        return []
    notes = ([entry.note for entry in rollout.request.entries] for rollout in tried)
    features = np.stack([operators.note_features(steps, each, profiles) for each in notes])  # [R, N, F]
    return [
        OperatorExample(features=own.tolist(), gain=float(gain))
        for own, gain in zip(features - features.mean(axis=0), gains - gains.mean(), strict=True)
    ]


def _write_examples(
    operators: LoraOperators, rollouts: Sequence[_Rollout], profiles: Mapping[str, str]
) -> list[OperatorExample]:
    if not (best := _best(rollouts, (NOTES, *NOTE_SEEDS))):
        return []
    note_of = FORMS[best.context.layout.form]
    return [
        OperatorExample(profiles[entry.writer], operators.write_input(entry), note_of(entry))
        for entry in best.request.entries
    ]


def _read_example(operators: LoraOperators, rollouts: Sequence[_Rollout]) -> OperatorExample | None:
    """The read operator's example from one episode, or None if the layout made no difference."""
    request, best = rollouts[0].request, _best(rollouts, (REWRITTEN, "answers", NOTES, "evidence"))
    if len(set((rewards := _rewards(rollouts)).values())) == 1:
        return None
    target = best.context.text if best and best.reward > rollouts[0].reward else ""
    return OperatorExample(request.profile, operators.read_input(request), target, rewards)


def _rewards(rollouts: Sequence[_Rollout]) -> dict[str, float]:
    """The reward of each layout that was tried on the episode's own notes."""
    return {
        str(rollout.context.layout): rollout.reward for rollout in rollouts if rollout.request is rollouts[0].request
    }


def _expected_gain(rollouts: Sequence[_Rollout], probabilities: np.ndarray) -> float:
    weights = [probabilities[LAYOUTS.index(rollout.context.layout)] + 1e-9 for rollout in rollouts]
    return float(np.average([rollout.reward for rollout in rollouts], weights=weights)) - rollouts[0].reward
