"""An episode as numbered lines that fit a model's context. A failure and its fix are shown together or not at all."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from agentmem_compilers.guidelines.intake.cleaning import MAX_TEXT_CHARACTERS, clipped
from agentmem_compilers.guidelines.intake.guards import WITHHELD
from agentmem_compilers.guidelines.mining.calls import calls_of
from agentmem_compilers.guidelines.mining.cures import FIX_WINDOW
from agentmem_stores.guidelines.records import Run, one_line
from agentmem_stores.sources.trajectories.episode import CALL, FAILURE, SUCCESS, USER, Step

_WIDTHS = (MAX_TEXT_CHARACTERS, 600, 240)
_ENDING_STEPS, _STEPS_BEFORE_A_FIX, _GAP_TOKENS = 2, 3, 12
_OUTCOMES = {SUCCESS: "PASSED", FAILURE: "FAILED"}


@dataclass(frozen=True)
class Transcript:
    """`left_out` and `shortened` count the steps that were dropped or cut to fit the token budget."""

    text: str
    left_out: int
    shortened: int


def step_text(step: Step, width: int = MAX_TEXT_CHARACTERS) -> str:
    if step.kind == WITHHELD:
        return "(withheld)"
    if step.kind != CALL:
        return f"{'User' if step.kind == USER else 'Agent'}: {clipped(one_line(step.text), width)}"
    arguments = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in step.arguments.items())
    result = "no result" if step.result is None else clipped(one_line(step.result), 2 * width if step.failed else width)
    return f"Call: {step.name}({clipped(arguments, width)}) -> {'FAILED: ' * step.failed}{result}"


def transcript(run: Run, first_number: int, token_budget: int, count: Callable[[str], int]) -> Transcript:
    """Fit a run into a token budget, first by shortening texts and then by dropping steps.

    The ending, and errors with their fixes, are dropped last.
    """
    steps, outcome = run.episode.steps, _OUTCOMES.get(run.episode.outcome, "unknown")
    ending = f"Outcome: {outcome}" + f" ({clipped(one_line(run.episode.status), 120)})" * bool(run.episode.status)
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
    shortened = sum(step_text(steps[index], width) != step_text(steps[index], 10**9) for index in kept)
    return Transcript("\n".join([task, *_with_gaps(lines, kept), ending]), len(steps) - len(kept), shortened)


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
    for kinds in ((CALL, USER), ("say",)):
        yield from ({index} for index, step in enumerate(steps) if step.kind in kinds and index not in fixed)


def _with_gaps(lines: Sequence[str], kept: set[int]) -> Iterator[str]:
    for index, line in enumerate(lines):
        if index in kept:
            yield line
        elif index == 0 or index - 1 in kept:
            yield "(steps left out)"
