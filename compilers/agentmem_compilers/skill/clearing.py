"""Giving a job stand-ins for its private values, since its library and its weights are meant to be shared."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.job import Job
from agentmem_stores.skill_library import source_hash
from agentmem_stores.tools.clearing import Clearer

T = TypeVar("T")
_COUNTED = {"personal_values": "personal value(s)", "secrets": "secret(s)"}


def with_stand_ins(job: Job, runtime: Runtime) -> Job:
    """Looking for names takes time, so what no build would train on is left out first."""
    if job.has_stand_ins:
        return job
    most, seed = job.settings.most_prompts(job.is_imitated), job.settings.seed
    prompts, unused_prompts = _within(job.prompts, lambda _: 1, most, seed)
    examples, unused_turns = _within(job.examples, lambda dialogue: len(dialogue.learned), most, seed)
    clearer = Clearer(job.own_text, runtime.recogniser.names)
    job = replace(
        job,
        prompts=tuple(clearer.questions(prompts)),
        examples=tuple(clearer.dialogues(examples)),
        given_hash=source_hash(job.files),
        left_over=unused_prompts + unused_turns,
    )
    counts = {kind: clearer.counts[kind] for kind in _COUNTED if clearer.counts[kind]}
    if counts:
        replaced = " and ".join(f"{count:,} {_COUNTED[kind]}" for kind, count in counts.items())
        runtime.progress(Note(f"{job.name}: {replaced} got stand-ins"))
    return replace(job, example_counts={**job.example_counts, **counts})


def has_private_patterns(job: Job) -> bool:
    """Whether the job has a private value that shows without a recogniser."""
    clearer = Clearer(job.own_text)
    clearer.questions(job.prompts)
    clearer.dialogues(job.examples)
    return clearer.counts.total() > 0


def _within(items: Sequence[T], size_of: Callable[[T], int], most: int, seed: int) -> tuple[list[T], int]:
    """Draw items until their sizes reach `most`. Return them in their order, and the size of the rest."""
    drawn, size = set[int](), 0
    for index in random.Random(seed).sample(range(len(items)), len(items)):
        if size >= most:
            break
        drawn.add(index)
        size += size_of(items[index])
    return [items[index] for index in sorted(drawn)], sum(map(size_of, items)) - size
