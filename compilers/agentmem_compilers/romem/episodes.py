"""Episodes: a task as steps that models of the pool take, and a last question that one answers from their notes.

Steps see no bank, only earlier answers through `#1`. An episode and its raw baseline therefore have the same steps, and
differ only in the last reader's context. Nothing here reads a gold answer or a `supporting` flag.
"""

import random
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from agentmem_compilers.romem.pool import Pool
from agentmem_stores.artifact import Array
from agentmem_stores.bank import Entry
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import Hop, Paragraph, Task

_HELD_OUT_SHARE = 0.25
BRIEF_INSTRUCTION = "Answer in a few words."
_STEP_INSTRUCTION = "Answer from the text above."
_SMOOTHING = 0.5  # the weight of the latest round in a running gain
_MIN_SPREAD = 0.05  # gains closer than this are noise, which standardising must not blow up


@dataclass(frozen=True)
class PoolEpisode:
    task: Task
    writers: tuple[str, ...]
    reader: str

    @property
    def models(self) -> tuple[str, ...]:
        return (*self.writers, self.reader)


def steps_of(task: Task) -> list[tuple[str, str]]:
    """Each step's question and observation. With no decomposition, each paragraph is asked the task's question."""
    texts = _texts_of(task)
    hops = [(hop.question, texts[hop.paragraph]) for hop in task.decomposition]
    return hops or [(task.question, text) for text in texts]


def _texts_of(task: Task) -> list[str]:
    return [f"{part.title}: {part.text}" if part.title else part.text for part in task.paragraphs]


def with_distractors(tasks: Sequence[Task], count: int) -> list[Task]:
    """Hide each step's paragraph among `count` others: those of its task that no step has, and then other tasks'.

    Give the tasks of one split, so that no held-out paragraph is trained on. The draw depends on their content alone.
    """
    if not count:
        return list(tasks)
    all_texts = sorted({text for task in tasks for text in _texts_of(task)})
    distracted = []
    for task in tasks:
        steps, own, rng = steps_of(task), _texts_of(task), random.Random(content_hash(task.question))
        unused = sorted(set(own) - {observation for _, observation in steps})
        paragraphs = []
        for _, observation in steps:
            drawn = rng.sample(all_texts, min(count + len(own), len(all_texts)))
            others = [*rng.sample(unused, len(unused)), *(text for text in drawn if text not in own)][:count]
            others.insert(rng.randint(0, len(others)), observation)
            paragraphs.append(Paragraph("", "\n".join(others), {}))
        hops = tuple(Hop(question, index, {}) for index, (question, _) in enumerate(steps))
        distracted.append(replace(task, paragraphs=tuple(paragraphs), decomposition=hops))
    return distracted


def prompt_for(question: str, context: str, instruction: str = BRIEF_INSTRUCTION) -> str:
    return f"{context}\n\n{instruction}\nQuestion: {question}".strip()


def take_steps(pool: Pool, tasks: Sequence[Task], writers: Sequence[Sequence[str]], label: str) -> list[list[Entry]]:
    """Have the writers take every step. Returns each task's bank of raw entries, with no notes yet.

    No writer is told to be brief, since an agent's steps are not.
    """
    banks: list[list[Entry]] = [[] for _ in tasks]
    steps = [steps_of(task) for task in tasks]
    for index in range(max(map(len, steps))):
        rows = [row for row, task_steps in enumerate(steps) if index < len(task_steps)]
        step_inputs = [
            (writers[row][index], _with_earlier_answers(steps[row][index][0], banks[row]), steps[row][index][1])
            for row in rows
        ]
        replies = pool.ask(
            [(id, prompt_for(question, observation, _STEP_INSTRUCTION)) for id, question, observation in step_inputs],
            f"{label}, step {index + 1}",
            2 * pool.answer_tokens,
        )
        for row, step, reply in zip(rows, step_inputs, replies, strict=True):
            banks[row].append(Entry(*step, reply.text))
    return banks


def _with_earlier_answers(question: str, earlier: Sequence[Entry]) -> str:
    actions = {f"#{number}": " ".join(entry.action.split()).rstrip(".") for number, entry in enumerate(earlier, 1)}
    return re.sub(r"#\d+", lambda match: actions.get(match[0], match[0]), question)


def round_robin_writers(tasks: Sequence[Task], ids: Sequence[str]) -> list[tuple[str, ...]]:
    """Each model in turn writes all steps of one task, so that every pair of writer and reader is measured."""
    return [(ids[row % len(ids)],) * len(steps_of(task)) for row, task in enumerate(tasks)]


def split(
    tasks: Sequence[Task], max_held_out: int, seed: int, share: float = _HELD_OUT_SHARE
) -> tuple[list[Task], list[Task]]:
    """Tasks to train on, and some to hold out that share no question and no observation with those."""
    groups = _connected_groups(sorted(tasks, key=lambda task: content_hash(task.question, steps_of(task))))
    if len(groups) < 2:
        raise InputError(f"{len(tasks)} task(s) that all share paragraphs leave none to hold out; give a few hundred")
    random.Random(seed).shuffle(groups)
    wanted = min(max_held_out, max(1, round(share * len(tasks))))
    capacity = max(wanted, min(map(len, groups)))  # at least the smallest group is held out
    training, held_out = list[Task](), list[Task]()
    for group in groups:
        (held_out if len(held_out) + len(group) <= capacity else training).extend(group)
    return training, held_out


def _connected_groups(tasks: Sequence[Task]) -> list[list[Task]]:
    """Group the tasks that share a question or an observation, directly or through other tasks."""
    texts = [[task.question, *(observation for _, observation in steps_of(task))] for task in tasks]
    rows_by_text: defaultdict[str, list[int]] = defaultdict(list)
    for row, task_texts in enumerate(texts):
        for text in task_texts:
            rows_by_text[text].append(row)
    groups, visited = [], set[int]()
    for first in range(len(tasks)):
        group, stack = [], [first]
        while stack:
            if (row := stack.pop()) not in visited:
                visited.add(row)
                group.append(tasks[row])
                stack += [other for text in texts[row] for other in rows_by_text.pop(text, ())]
        groups.append(group)
    return [group for group in groups if group]


def draw_models(
    count: int, gains: Mapping[str, float], profiles: Array, strength: float, rng: random.Random
) -> list[str]:
    """The minimum-gain curriculum: draw `count` model ids for an episode, with replacement.

        weight = exp(-strength * standardised running gain) * (1 + distance to the nearest model already drawn)

    Distance is one less the cosine of two `profiles` [N, K], which are unit vectors in the order of `gains`. At a
    strength of 0, both terms are left out.
    """
    values, drawn = np.array([*gains.values()]), list[int]()
    weights = np.exp(-strength * (values - values.mean()) / max(values.std(), _MIN_SPREAD))
    for _ in range(count):
        distance = 1 - (profiles @ profiles[drawn].T).max(axis=1) if drawn and strength else 0
        drawn += rng.choices(range(len(values)), (weights * (1 + distance)).tolist())
    return [[*gains][row] for row in drawn]


def updated_gains(
    running: Mapping[str, float], episodes: Sequence[PoolEpisode], gains: Sequence[float]
) -> dict[str, float]:
    """Move each model's running gain towards the mean of the `gains` of the episodes that it was in."""
    updated = dict(running)
    for id in running:
        if own := [gain for episode, gain in zip(episodes, gains, strict=True) if id in episode.models]:
            updated[id] += _SMOOTHING * (float(np.mean(own)) - running[id])
    return updated
