"""Scoring the operators beside their baselines and ablations. Every model of the pool reads every task."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from agentmem_compilers.metrics import answer_f1, contains_answer, is_exact_answer, mean_interval
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.romem.episodes import BRIEF_INSTRUCTION, prompt_for, round_robin_writers, take_steps
from agentmem_compilers.romem.forms import FIXED, FORMS, RAW, Layout
from agentmem_compilers.romem.pool import Completion, Pool
from agentmem_compilers.romem.profiles import require_pool
from agentmem_compilers.romem.reading import NO_PROFILE, BaseOperators, ReadRequest, write_notes
from agentmem_compilers.romem.settings import PoolSettings
from agentmem_compilers.romem.stored import read_operators
from agentmem_stores.bank import Entry
from agentmem_stores.errors import InputError
from agentmem_stores.sources.kinds import PoolModel, Task

BEST_FIXED = "best fixed format"
_TOP_K, _REASONING_TOKENS = 2, 96
_REASONING_INSTRUCTIONS = {
    "chain of thought": 'Think step by step, then end with "So the answer is" and a few words.',
    "self-ask": 'Ask and answer follow-up questions, as "Follow up:" and "Intermediate answer:" lines. '
    'Then end with "So the answer is" and a few words.',
}
_CONCLUSION = re.compile(r".*\b(?:final answer|the answer)(?: is\b:?|:)\s*([^\n]+)", re.IGNORECASE | re.DOTALL)
_JUDGE_PROMPT = "Question: {}\nCorrect answer: {}\nReply: {}\n\nDoes the reply give the correct answer? Say yes or no."
Contexts = Callable[[str], Sequence[str]]
"""Takes a reader's id, and returns that reader's context for each task."""


@dataclass(frozen=True)
class Outcome:
    """One reader's reply to one task. `answer` is the whole reply, or its conclusion if it was asked to reason."""

    task: Task
    writer: str
    reader: str
    context: str
    said: Completion
    answer: str
    judged: bool | None = None

    @property
    def f1(self) -> float:
        return answer_f1(self.answer, self.task.answers)

    def record(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("writer", "reader", "context", "answer", "f1", "judged")}
        return {"id": self.task.id, "question": self.task.question, **fields}


@dataclass(frozen=True)
class RomemEvaluation:
    """Every condition lists its outcomes in the same order.

    The condition `text` is the raw steps joined together, and `wrong` is another task's bank.
    """

    conditions: Mapping[str, Sequence[Outcome]]
    best_fixed: str | None

    def summary(self) -> dict[str, Any]:
        """`score` is F1. `gain` is a condition's lead over `text`, and `lead` is that of `memory` over the condition.

        Both are paired by task.
        """
        outcomes = self.conditions["text"]
        readers = {
            id: [outcome.reader == id for outcome in outcomes]
            for id in dict.fromkeys(outcome.reader for outcome in outcomes)
        }
        pairs = {
            pair: [(outcome.writer, outcome.reader) == pair for outcome in outcomes]
            for pair in sorted({(outcome.writer, outcome.reader) for outcome in outcomes})
        }
        conditions = {
            name: self._figures(name, [True] * len(outcomes))
            | {"readers": {id: self._figures(name, rows) for id, rows in readers.items()}}
            | {
                "pairs": [
                    {"writer": writer, "reader": reader, **self._figures(name, rows)}
                    for (writer, reader), rows in pairs.items()
                ]
            }
            for name in self.conditions
        }
        return {"questions": len(outcomes) // len(readers), "conditions": conditions, "best_fixed": self.best_fixed}

    def _figures(self, name: str, chosen: Sequence[bool]) -> dict[str, Any]:
        outcomes, raw, memory = (
            [outcome for outcome, is_chosen in zip(self.conditions[condition], chosen, strict=True) if is_chosen]
            for condition in (name, "text", "memory")
        )
        scores = _by_task(outcomes)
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
            "exact": fmean(is_exact_answer(outcome.answer, outcome.task.answers) for outcome in outcomes),
            "contains": fmean(contains_answer(outcome.answer, outcome.task.answers) for outcome in outcomes),
            "judged": None if outcomes[0].judged is None else fmean(bool(outcome.judged) for outcome in outcomes),
            "tokens": fmean(outcome.said.tokens for outcome in outcomes),
            "seconds": fmean(outcome.said.seconds for outcome in outcomes),
            "truncated": sum(outcome.said.truncated for outcome in outcomes),
            "questions": len(scores),
        }


def _by_task(outcomes: Sequence[Outcome]) -> list[float]:
    """Each task's mean F1. The readers of one task are not independent, so intervals are over these means."""
    scores: dict[int, list[float]] = {}
    for outcome in outcomes:
        scores.setdefault(id(outcome.task), []).append(outcome.f1)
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
    """The models take turns to write a task's steps. The best fixed format is picked with hindsight, on these tasks."""
    require_pool(members, fewest=1)
    if len(tasks) < 2:
        raise InputError("an evaluation needs two tasks or more, since the wrong control is another task's bank")
    stored, models, ids = read_operators(operators), models or ModelSettings(), [member.id for member in members]
    settings, profiles = settings or PoolSettings(), {member.id: stored.profile(member) for member in members}
    with Pool(members, settings, models, progress) as pool, Runtime(models, progress) as runtime:
        stored.find_models(runtime)
        pool.reach_servers()
        writers, conditions = round_robin_writers(tasks, ids), dict[str, list[Outcome]]()
        banks = take_steps(pool, tasks, writers, "writing")
        for name, contexts in _conditions(stored.load(runtime), tasks, banks, profiles, baselines):
            rows = [
                (task, task_writers[0], id, context)
                for id in ids
                for task, task_writers, context in zip(tasks, writers, contexts(id), strict=True)
            ]
            calls = [
                (id, prompt_for(task.question, text, _REASONING_INSTRUCTIONS.get(name, BRIEF_INSTRUCTION)))
                for task, _, id, text in rows
            ]
            replies = pool.ask(
                calls,
                name,
                max(_REASONING_TOKENS, 4 * settings.answer_tokens) if name in _REASONING_INSTRUCTIONS else None,
            )
            answers = (
                match[1] if name in _REASONING_INSTRUCTIONS and (match := _CONCLUSION.match(reply.text)) else reply.text
                for reply in replies
            )
            conditions[name] = [
                Outcome(*row, reply, answer) for row, reply, answer in zip(rows, replies, answers, strict=True)
            ]
    fixed = {form: conditions.pop(form) for form in FIXED if form in conditions}
    best = max(fixed, key=lambda form: fmean(outcome.f1 for outcome in fixed[form]), default=None)
    conditions |= {BEST_FIXED: fixed[best]} if best else {}
    if judge:
        with Pool([judge], settings, models, progress) as pool:
            conditions = {name: _judged(pool, judge.id, outcomes, progress) for name, outcomes in conditions.items()}
    return RomemEvaluation(conditions, best)


def _conditions(
    operators: BaseOperators,
    tasks: Sequence[Task],
    banks: Sequence[Sequence[Entry]],
    profiles: Mapping[str, str],
    baselines: bool,
) -> Iterator[tuple[str, Contexts]]:
    def shortlisted(*count: int) -> list[tuple[Entry, ...]]:
        return [operators.shortlist(bank, task.question, *count) for bank, task in zip(banks, tasks, strict=True)]

    def for_all(texts: Sequence[str]) -> Contexts:
        return lambda _: texts

    def read(notes: Sequence[tuple[Entry, ...]], profile: str) -> list[str]:
        requests = [ReadRequest(profile, task.question, entries) for task, entries in zip(tasks, notes, strict=True)]
        return [context.text for context in operators.read(requests)]

    shortlists, raw = shortlisted(), for_all([RAW.context(bank) for bank in banks])
    notes = write_notes(operators, shortlists, profiles)
    by_reader = {id: read(notes, profile) for id, profile in profiles.items()}
    yield from {"none": for_all([""] * len(tasks)), "text": raw, "memory": by_reader.__getitem__}.items()
    yield "wrong", lambda id: by_reader[id][1:] + by_reader[id][:1]
    if not baselines:
        return
    yield from ((name, raw) for name in _REASONING_INSTRUCTIONS)
    yield "top-k", for_all([*map(RAW.context, shortlisted(_TOP_K))])
    yield from ((form, for_all([*map(Layout(form).context, shortlists)])) for form in FIXED)
    anonymous_notes = write_notes(operators, shortlists, dict.fromkeys(profiles, NO_PROFILE))
    yield "no profile", for_all(read(anonymous_notes, NO_PROFILE))
    raw_notes = [tuple(replace(entry, note=FORMS["raw"](entry)) for entry in bank) for bank in shortlists]
    yield "no write operator", lambda id: read(raw_notes, profiles[id])


def _judged(pool: Pool, judge: str, outcomes: Sequence[Outcome], progress: Progress) -> list[Outcome]:
    calls = [
        (judge, _JUDGE_PROMPT.format(outcome.task.question, " or ".join(outcome.task.answers), outcome.answer))
        for outcome in outcomes
    ]
    verdicts = [re.search(r"\b(yes|no)\b", reply.text.lower()) for reply in pool.ask(calls, "judging")]
    if unclear := verdicts.count(None):
        progress(Note(f"the judge said neither yes nor no {unclear} time(s), which counts as no", warning=True))
    return [
        replace(outcome, judged=bool(verdict and verdict[1] == "yes"))
        for outcome, verdict in zip(outcomes, verdicts, strict=True)
    ]
