"""Stored episodes as text: numbered lines that fit a model's context, and excerpts for a person who reviews a lesson.

A failure and its fix are shown together or not at all.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentmem_compilers.guidelines.intake.cleaning import MAX_TEXT_CHARACTERS, WITHHELD, clipped
from agentmem_compilers.guidelines.mining.calls import calls_of
from agentmem_compilers.guidelines.mining.cures import FIX_WINDOW
from agentmem_compilers.guidelines.mining.moments import excerpt_of_turn, moments_in
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.episodes import read_run
from agentmem_stores.guidelines.records import Guideline, Run, Source, one_line
from agentmem_stores.sources.trajectories.episode import CALL, FAILURE, SAY, SUCCESS, USER, EpisodeStep

UNCUT = 10**9  # a width that no text reaches
_WIDTHS = (MAX_TEXT_CHARACTERS, 600, 240)  # characters of a step's text; each is tried until the run fits
_ENDING_STEPS = 2
_STEPS_BEFORE_A_FIX = 3
_GAP_TOKENS = 12  # kept free for each "(steps left out)"
_OUTCOMES = {SUCCESS: "PASSED", FAILURE: "FAILED"}

_EXCERPT_CHARACTERS = 240


@dataclass(frozen=True)
class FittedTranscript:
    """`left_out` and `shortened` count the steps that were dropped or cut to fit the token budget."""

    text: str
    left_out: int
    shortened: int


def step_text(step: EpisodeStep, width: int = MAX_TEXT_CHARACTERS) -> str:
    if step.kind == WITHHELD:
        return "(withheld)"
    if step.kind != CALL:
        return f"{'User' if step.kind == USER else 'Agent'}: {clipped(one_line(step.text), width)}"
    arguments = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in step.arguments.items())
    result = "no result" if step.result is None else clipped(one_line(step.result), 2 * width if step.failed else width)
    verdict = "FAILED: " if step.failed else ""
    return f"Call: {step.name}({clipped(arguments, width)}) -> {verdict}{result}"


def transcript(run: Run, first_number: int, token_budget: int, count: Callable[[str], int]) -> FittedTranscript:
    """Fit a run into a token budget, first by shortening texts and then by dropping steps.

    The ending, and errors with their fixes, are dropped last.
    """
    steps, outcome = run.episode.steps, _OUTCOMES.get(run.episode.outcome, "unknown")
    ending = f"Outcome: {outcome}"
    if run.episode.status:
        ending += f" ({clipped(one_line(run.episode.status), 120)})"
    for width in _WIDTHS:
        task = f"Task: {clipped(one_line(run.episode.task), 2 * width)}"
        lines = [f"[{number}] {step_text(step, width)}" for number, step in enumerate(steps, first_number)]
        left = token_budget - count(task) - count(ending) - _GAP_TOKENS
        if sum(map(len, lines)) < 8 * left and count("\n".join(lines)) <= left:
            kept = set(range(len(steps)))
            break
    else:
        kept = set()
        for group in _step_groups(run):
            if left > 0 and (cost := sum(count(lines[index]) + _GAP_TOKENS for index in group - kept)) <= left:
                kept, left = kept | group, left - cost
    shortened = sum(step_text(steps[index], width) != step_text(steps[index], UNCUT) for index in kept)
    return FittedTranscript("\n".join([task, *_with_gaps(lines, kept), ending]), len(steps) - len(kept), shortened)


def _step_groups(run: Run) -> Iterator[set[int]]:
    """Yield sets of step indexes that are kept or dropped together, the most informative first."""
    steps, calls = run.episode.steps, calls_of(run)
    fixed, unfixed = dict[int, set[int]](), list[set[int]]()
    for index, call in enumerate(calls):
        following = calls[index + 1 : index + 1 + FIX_WINDOW] if call.failed else []
        if fix := next((later for later in following if later.action == call.action and later.worked), None):
            between = [later for later in following if later.step < fix.step and later.worked][-_STEPS_BEFORE_A_FIX:]
            fixed[call.step - 1] = {shown.step - 1 for shown in (call, *between, fix)}
        elif call.failed:
            unfixed.append({call.step - 1})
    ending = [fixed.get(index, {index}) for index in range(len(steps) - 1, -1, -1)[:_ENDING_STEPS]]
    yield from [*ending[:1], *fixed.values(), *ending[1:], *unfixed]
    for kinds in ((CALL, USER), (SAY,)):
        yield from ({index} for index, step in enumerate(steps) if step.kind in kinds and index not in fixed)


def _with_gaps(lines: Sequence[str], kept: set[int]) -> Iterator[str]:
    for index, line in enumerate(lines):
        if index in kept:
            yield line
        elif index == 0 or index - 1 in kept:
            yield "(steps left out)"


def excerpts_of(path: Path, guidelines: Sequence[Guideline], limit: int) -> dict[str, list[str]]:
    """Return an excerpt for each guideline's first `limit` sources, by id. They come from the store, not the logs."""
    with GuidelineStore(path) as store:
        return {
            guideline.id: [_excerpt(store, source) for source in guideline.sources[:limit]] for guideline in guidelines
        }


def _excerpt(store: GuidelineStore, source: Source) -> str:
    run = read_run(store, source.episode)
    steps = run.episode.steps[source.step - 1 : source.step]
    if any(step.kind == USER for step in steps):
        return excerpt_of_turn(run, source.step, source.quote)
    moments = (moment for moment in moments_in(run, calls_of(run)) if moment.evidence.quote == source.quote)
    return next((moment.excerpt for moment in moments), "".join(step_text(step, _EXCERPT_CHARACTERS) for step in steps))
