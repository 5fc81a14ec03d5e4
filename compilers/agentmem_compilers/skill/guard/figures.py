"""What a guard's checked turns show, as figures and in words. Nothing here needs torch."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agentmem_compilers.skill.guard.bound import RISK, above, fewest_trials, growth_needed, threshold_for
from agentmem_compilers.skill.guard.doubts import CHANGING, HARMLESS, doubt_of, risk_of, undoubted_groups
from agentmem_stores.skill_guard import CheckedTurn, SkillGuard

CALIBRATION_SHARE = 0.2
"""Of an agent's logs, which set its guard's thresholds and nothing else."""

FEWEST_CALIBRATING_TURNS = 60
"""Fewer could not show the default bound, and are better trained on."""

_TITLES = {HARMLESS: "words and calls that only read", CHANGING: "calls that change something"}


def guard_figures(guard: SkillGuard) -> dict[str, Any]:
    """A group's `next_bound` is the promise, or half of it once that is met. `more_conversations` would show it."""
    max_error, groups = guard.promise.max_error, undoubted_groups(guard)
    doubts = [doubt_of(turn, guard) for turn in guard.checked]
    answered = [turn for turn, doubt in zip(guard.checked, doubts, strict=True) if not doubt]

    def of_group(name: str, turns: Sequence[CheckedTurn]) -> dict[str, Any]:
        threshold = guard.thresholds.get(name)
        taken, wanted = above(turns, threshold) if threshold else [], max_error / 2 if threshold else max_error
        more = _more_conversations(guard, turns, wanted, risk_of(groups.values(), wanted))
        figures = {"turns": len(turns), "threshold": threshold, **_counts(taken)}
        return figures | {"next_bound": wanted, "more_conversations": more}

    return {
        "max_error": max_error,
        "read_only": list(guard.promise.read_only),
        "conversations": len({turn.conversation for turn in guard.checked}),
        "turns": len(guard.checked),
        **_counts(answered),
        "doubts": dict(Counter(filter(None, doubts))),
        "groups": {name: of_group(name, turns) for name, turns in groups.items() if turns or name == HARMLESS},
        "text_takes": list(guard.text_takes),
    }


def guard_lines(figures: Mapping[str, Any]) -> Iterator[str]:
    bound = _percent(figures["max_error"])
    if figures["answered"]:
        share = f"{figures['answered'] / figures['turns']:.0%} of {figures['turns']:,} checked turns"
        yield f"before a fallback, the skill answers {share}, {figures['wrong']} of them with another action"
        yield (
            f"with {1 - RISK:.0%} confidence, at most {bound} of its turns take another action than the log; "
            "that measures agreement, not truth"
        )
    else:
        yield f"--max-error {figures['max_error']} is not shown, so a fallback would answer every turn"
    for name, group in figures["groups"].items():
        state = f"{group['answered']:,} of {group['turns']:,} pass" if group["threshold"] else "none pass yet"
        wanted, more = _percent(group["next_bound"]), group["more_conversations"]
        if more is None:
            outlook = f"more logs alone will not show a bound of {wanted}" if group["turns"] else "none were checked"
        else:
            outlook = f"a bound of {wanted} needs {f'about {more:,}' if more else 'no'} more conversations"
        yield f"{_TITLES[name]}: {state}; {outlook}"
    if CHANGING in figures["groups"] and not figures["read_only"]:
        yield "every tool counts as changing something; name those that only read with --read-only"
    if takes := figures["text_takes"]:
        yield f"with no fallback, the whole prompt answers the turns that are {' or '.join(takes).replace('_', ' ')}"


def _more_conversations(guard: SkillGuard, turns: Sequence[CheckedTurn], max_error: float, risk: float) -> int | None:
    """With no checked turns to go by, assume that the surer half of them would be flawless."""
    if threshold_for(turns, max_error, risk):
        return 0
    growth = growth_needed(turns, max_error, risk)
    if guard.logged_turns and not guard.checked:
        growth = max(2 * fewest_trials(max_error), FEWEST_CALIBRATING_TURNS) / (CALIBRATION_SHARE * guard.logged_turns)
    return max(1, math.ceil((growth - 1) * guard.logged_conversations)) if growth else None


def _counts(answered: Sequence[CheckedTurn]) -> dict[str, int]:
    return {"answered": len(answered), "wrong": sum(not turn.is_as_logged for turn in answered)}


def _percent(share: float) -> str:
    return f"{100 * share:g}%"
