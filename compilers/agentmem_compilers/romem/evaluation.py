"""Scoring the operators beside their baselines and ablations. Every model of the pool reads every task."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from agentmem_compilers.metrics import answer_f1, contains_answer, is_exact_answer, mean_interval
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.romem.episodes import BRIEF, in_turn, prompt_for, take_steps
from agentmem_compilers.romem.forms import FIXED, FORMS, RAW, Layout
from agentmem_compilers.romem.pool import Pool, Said
from agentmem_compilers.romem.profiles import require_pool
from agentmem_compilers.romem.settings import PoolSettings
from agentmem_compilers.romem.stored import read_operators
from agentmem_stores.bank import Entry
from agentmem_stores.errors import InputError
from agentmem_stores.sources.kinds import PoolModel, Task

if TYPE_CHECKING:
    from agentmem_compilers.romem.operators import Operators

BEST_FIXED = "best fixed format"
_TOP_K, _REASONING_TOKENS = 2, 96
_REASONING = {
    "chain of thought": 'Think step by step, then end with "So the answer is" and a few words.',
    "self-ask": 'Ask and answer follow-up questions, as "Follow up:" and "Intermediate answer:" lines. '
    'Then end with "So the answer is" and a few words.',
}
_CONCLUSION = re.compile(r".*\b(?:final answer|the answer)(?: is\b:?|:)\s*([^\n]+)", re.IGNORECASE | re.DOTALL)
_JUDGING = "Question: {}\nCorrect answer: {}\nReply: {}\n\nDoes the reply give the correct answer? Say yes or no."
Contexts = Callable[[str], Sequence[str]]
"""From a reader's id to its context for each task."""


@dataclass(frozen=True)
class Outcome:
    """`answer` is the reply, or the conclusion of one that reasons."""

    task: Task
    writer: str
    reader: str
    context: str
    said: Said
    answer: str
    judged: bool | None = None

    @property
    def f1(self) -> float:
        return answer_f1(self.answer, self.task.answers)

    def record(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("writer", "reader", "context", "answer", "f1", "judged")}
        return {"id": self.task.id, "question": self.task.question, **own}


@dataclass(frozen=True)
class RomemEvaluation:
    """All conditions have one order. `text` is raw concatenation, and `wrong` another task's bank."""

    conditions: Mapping[str, Sequence[Outcome]]
    best_fixed: str | None

    def summary(self) -> dict[str, Any]:
        """`score` is F1. `gain` is over `text`, and `lead` is that of `memory` over this condition; both are paired."""
        first = self.conditions["text"]
        readers = {id: [own.reader == id for own in first] for id in dict.fromkeys(own.reader for own in first)}
        pairs = {
            pair: [(own.writer, own.reader) == pair for own in first]
            for pair in sorted({(o.writer, o.reader) for o in first})
        }
        conditions = {
            name: self._figures(name, [True] * len(first))
            | {"readers": {id: self._figures(name, rows) for id, rows in readers.items()}}
            | {"pairs": [{"writer": w, "reader": r, **self._figures(name, rows)} for (w, r), rows in pairs.items()]}
            for name in self.conditions
        }
        return {"questions": len(first) // len(readers), "conditions": conditions, "best_fixed": self.best_fixed}

    def _figures(self, name: str, chosen: Sequence[bool]) -> dict[str, Any]:
        own, raw, memory = (
            [o for o, ok in zip(self.conditions[n], chosen, strict=True) if ok] for n in (name, "text", "memory")
        )
        scores = _by_task(own)
        gains, leads = (
            [a - b for a, b in zip(*pair, strict=True)]
            for pair in ((scores, _by_task(raw)), (_by_task(memory), scores))
        )
        return {
            "score": fmean(scores),
            "interval": [min(1.0, max(0.0, end)) for end in mean_interval(scores)],
            "gain": fmean(gains),
            "gain_interval": list(mean_interval(gains)),
            "lead_interval": list(mean_interval(leads)),
            "exact": fmean(is_exact_answer(o.answer, o.task.answers) for o in own),
            "contains": fmean(contains_answer(o.answer, o.task.answers) for o in own),
            "judged": None if own[0].judged is None else fmean(bool(o.judged) for o in own),
            "tokens": fmean(o.said.tokens for o in own),
            "seconds": fmean(o.said.seconds for o in own),
            "truncated": sum(o.said.truncated for o in own),
            "questions": len(scores),
        }


def _by_task(outcomes: Sequence[Outcome]) -> list[float]:
    """Several readers of one task are not independent, so intervals are over each task's mean."""
    scores: dict[int, list[float]] = {}
    for own in outcomes:
        scores.setdefault(id(own.task), []).append(own.f1)
    return [*map(fmean, scores.values())]


def evaluate_romem(
    operators: Path,
    tasks: Sequence[Task],
    members: Sequence[PoolModel],
    settings: PoolSettings | None = None,
    models: ModelSettings | None = None,
    progress: Progress = silent,
    *,
    judge: PoolModel | None = None,
    baselines: bool = True,
) -> RomemEvaluation:
    """The models write in turn, one for each task. The best fixed format is picked with hindsight, on these tasks."""
    require_pool(members, fewest=1)
    if len(tasks) < 2:
        raise InputError("an evaluation needs two tasks or more, since the wrong control is another task's bank")
    stored, models, ids = read_operators(operators), models or ModelSettings(), [own.id for own in members]
    settings, profiles = settings or PoolSettings(), {own.id: stored.profile(own) for own in members}
    with Pool(members, settings, models, progress) as pool, Runtime(models, progress) as runtime:
        runtime.add_needs_of(stored.artifact)
        runtime.files("model")
        pool.reach_servers()
        writers, conditions = in_turn(tasks, ids), dict[str, list[Outcome]]()
        banks = take_steps(pool, tasks, writers, "writing")
        for name, contexts in _conditions(stored.load(runtime), tasks, banks, profiles, baselines):
            rows = [
                row
                for id in ids
                for row in zip(tasks, (own[0] for own in writers), [id] * len(tasks), contexts(id), strict=True)
            ]
            calls = [(id, prompt_for(task.question, text, _REASONING.get(name, BRIEF))) for task, _, id, text in rows]
            said = pool.ask(
                calls, name, max(_REASONING_TOKENS, 4 * settings.answer_tokens) if name in _REASONING else None
            )
            answers = (
                match[1] if name in _REASONING and (match := _CONCLUSION.match(o.text)) else o.text for o in said
            )
            conditions[name] = [
                Outcome(*row, own, answer) for row, own, answer in zip(rows, said, answers, strict=True)
            ]
    fixed = {form: conditions.pop(form) for form in FIXED if form in conditions}
    best = max(fixed, key=lambda form: fmean(own.f1 for own in fixed[form]), default=None)
    conditions |= {BEST_FIXED: fixed[best]} if best else {}
    if judge:
        with Pool([judge], settings, models, progress) as pool:
            conditions = {name: _judged(pool, judge.id, own, progress) for name, own in conditions.items()}
    return RomemEvaluation(conditions, best)


def _conditions(
    operators: "Operators",
    tasks: Sequence[Task],
    banks: Sequence[Sequence[Entry]],
    profiles: Mapping[str, str],
    baselines: bool,
) -> Iterator[tuple[str, Contexts]]:
    from agentmem_compilers.romem.operators import NO_PROFILE, Reading
    from agentmem_compilers.romem.rollouts import noted

    def shortlisted(*count: int) -> list[tuple[Entry, ...]]:
        return [operators.shortlist(bank, task.question, *count) for bank, task in zip(banks, tasks, strict=True)]

    def for_all(texts: Sequence[str]) -> Contexts:
        return lambda _: texts

    def read(notes: Sequence[tuple[Entry, ...]], profile: str) -> list[str]:
        return [
            own.text
            for own in operators.read([Reading(profile, t.question, n) for t, n in zip(tasks, notes, strict=True)])
        ]

    short, raw = shortlisted(), for_all([RAW.context(bank) for bank in banks])
    notes = noted(operators, short, profiles)
    ours = {id: read(notes, profile) for id, profile in profiles.items()}
    yield from {"none": for_all([""] * len(tasks)), "text": raw, "memory": ours.__getitem__}.items()
    yield "wrong", lambda id: ours[id][1:] + ours[id][:1]
    if not baselines:
        return
    yield from ((name, raw) for name in _REASONING)
    yield "top-k", for_all([*map(RAW.context, shortlisted(_TOP_K))])
    yield from ((form, for_all([*map(Layout(form).context, short)])) for form in FIXED)
    yield "no profile", for_all(read(noted(operators, short, dict.fromkeys(profiles, NO_PROFILE)), NO_PROFILE))
    unwritten = [tuple(replace(entry, note=FORMS["raw"](entry)) for entry in bank) for bank in short]
    yield "no write operator", lambda id: read(unwritten, profiles[id])


def _judged(pool: Pool, judge: str, outcomes: Sequence[Outcome], progress: Progress) -> list[Outcome]:
    calls = [(judge, _JUDGING.format(own.task.question, " or ".join(own.task.answers), own.answer)) for own in outcomes]
    verdicts = [re.search(r"\b(yes|no)\b", own.text.lower()) for own in pool.ask(calls, "judging")]
    if unclear := verdicts.count(None):
        progress(Note(f"the judge said neither yes nor no {unclear} time(s), which counts as no", warning=True))
    return [replace(own, judged=bool(said and said[1] == "yes")) for own, said in zip(outcomes, verdicts, strict=True)]
