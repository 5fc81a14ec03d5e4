"""A task as steps that pool models take, and a last question that one answers from their notes.

Steps see no bank, only earlier answers through `#1`. Both sides of a gain therefore have the same steps, and differ in
the last reader's context alone. Nothing here reads a gold answer or a `supporting` flag.
"""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from agentmem_compilers.romem.pool import Pool
from agentmem_stores.bank import Entry
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import Task

_HELD_OUT_SHARE = 0.25
BRIEF = "Answer in a few words."


@dataclass(frozen=True)
class Episode:
    task: Task
    writers: tuple[str, ...]
    reader: str


def steps_of(task: Task) -> list[tuple[str, str]]:
    """Each step's question and observation. With no decomposition, each paragraph is asked the task's question."""
    texts = [f"{own.title}: {own.text}" if own.title else own.text for own in task.paragraphs]
    return [(hop.question, texts[hop.paragraph]) for hop in task.decomposition] or [(task.question, t) for t in texts]


def prompt_for(question: str, context: str, manner: str = BRIEF) -> str:
    return f"{context}\n\n{manner}\nQuestion: {question}".strip()


def take_steps(pool: Pool, tasks: Sequence[Task], writers: Sequence[Sequence[str]], label: str) -> list[list[Entry]]:
    """Each task's bank of raw entries, with no notes yet."""
    banks: list[list[Entry]] = [[] for _ in tasks]
    steps = [steps_of(task) for task in tasks]
    for place in range(max(map(len, steps))):
        rows = [row for row, own in enumerate(steps) if place < len(own)]
        asked = [(writers[row][place], _filled(steps[row][place][0], banks[row]), steps[row][place][1]) for row in rows]
        said = pool.ask(
            [(id, prompt_for(question, seen)) for id, question, seen in asked], f"{label}, step {place + 1}"
        )
        for row, step, reply in zip(rows, asked, said, strict=True):
            banks[row].append(Entry(*step, reply.text))
    return banks


def _filled(question: str, earlier: Sequence[Entry]) -> str:
    actions = {f"#{number}": " ".join(entry.action.split()).rstrip(".") for number, entry in enumerate(earlier, 1)}
    return re.sub(r"#\d+", lambda match: actions.get(match[0], match[0]), question)


def in_turn(tasks: Sequence[Task], ids: Sequence[str]) -> list[tuple[str, ...]]:
    """One writer for all steps of a task, and the next for the next, so that every pair of models is measured."""
    return [(ids[row % len(ids)],) * len(steps_of(task)) for row, task in enumerate(tasks)]


def split(tasks: Sequence[Task], most: int, seed: int, share: float = _HELD_OUT_SHARE) -> tuple[list[Task], list[Task]]:
    """Tasks to train on, and some to hold out that share no question and no observation with those."""
    groups = _linked(sorted(tasks, key=lambda task: content_hash(task.question, steps_of(task))))
    if len(groups) < 2:
        raise InputError(f"{len(tasks)} task(s) that all share paragraphs leave none to hold out; give a few hundred")
    random.Random(seed).shuffle(groups)
    room, training, held_out = min(most, max(1, round(share * len(tasks)))), list[Task](), list[Task]()
    room = max(room, min(map(len, groups)))
    for group in groups:
        (held_out if len(held_out) + len(group) <= room else training).extend(group)
    return training, held_out


def _linked(tasks: Sequence[Task]) -> list[list[Task]]:
    texts = [[task.question, *(seen for _, seen in steps_of(task))] for task in tasks]
    having: defaultdict[str, list[int]] = defaultdict(list)
    for row, own in enumerate(texts):
        for text in own:
            having[text].append(row)
    groups, placed = [], set[int]()
    for first in range(len(tasks)):
        group, waiting = [], [first]
        while waiting:
            if (row := waiting.pop()) not in placed:
                placed.add(row)
                group.append(tasks[row])
                waiting += [other for text in texts[row] for other in having.pop(text, ())]
        groups.append(group)
    return [group for group in groups if group]
