"""Scoring the operators beside their baselines and ablations. Every model of the pool reads every task."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from agentmem_compilers.metrics import answer_f1, contains_answer, is_exact_answer, mean_interval
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress
from agentmem_compilers.romem.episodes import (
    BRIEF_INSTRUCTION,
    prompt_for,
    round_robin_writers,
    take_steps,
    with_distractors,
)
from agentmem_compilers.romem.layouts import FIXED, NOTES, RAW, ContextLayout
from agentmem_compilers.romem.operator_file import read_operators
from agentmem_compilers.romem.operators import NO_PROFILE, Operators, ReadRequest
from agentmem_compilers.romem.options import PoolOptions
from agentmem_compilers.romem.pool import Pool, PoolReply, require_pool
from agentmem_compilers.romem.table import LayoutTable
from agentmem_stores.bank import Entry
from agentmem_stores.errors import InputError
from agentmem_stores.sources.kinds import PoolModel, Task

BEST_FIXED = "best fixed format"
_TOP_K = 2
_REASONING_TOKENS = 96  # the least room for a reply that is asked to reason
_REASONING_INSTRUCTIONS = {
    "chain of thought": 'Think step by step, then end with "So the answer is" and a few words.',
    "self-ask": 'Ask and answer follow-up questions, as "Follow up:" and "Intermediate answer:" lines. '
    'Then end with "So the answer is" and a few words.',
}
_CONCLUSION = re.compile(r".*\b(?:final answer|the answer)(?: is\b:?|:)\s*([^\n]+)", re.IGNORECASE | re.DOTALL)
_JUDGE_PROMPT = "Question: {}\nCorrect answer: {}\nReply: {}\n\nDoes the reply give the correct answer? Say yes or no."


@dataclass(frozen=True)
class ReaderOutcome:
    """One reader's reply to one task. `answer` is the whole reply, or its conclusion if it was asked to reason."""

    task: Task
    writer: str
    reader: str
    context: str
    said: PoolReply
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

    conditions: Mapping[str, Sequence[ReaderOutcome]]
    best_fixed: str | None

    def summary(self) -> dict[str, Any]:
        """`score` is F1. `gain` is a condition's lead over `text`, and `lead` is that of `memory` over the condition.

        Both are paired by task.
        """
        outcomes = self.conditions["text"]
        readers = dict.fromkeys(outcome.reader for outcome in outcomes)
        pairs = sorted({(outcome.writer, outcome.reader) for outcome in outcomes})
        conditions = {}
        for name in self.conditions:
            by_reader = {reader: self._figures(name, reader) for reader in readers}
            by_pair = [
                {"writer": writer, "reader": reader, **self._figures(name, reader, writer)} for writer, reader in pairs
            ]
            conditions[name] = self._figures(name) | {"readers": by_reader, "pairs": by_pair}
        return {"questions": len(outcomes) // len(readers), "conditions": conditions, "best_fixed": self.best_fixed}

    def _figures(self, name: str, reader: str | None = None, writer: str | None = None) -> dict[str, Any]:
        """One condition's figures, over all outcomes or only those of this reader and this writer."""

        def chosen(condition: str) -> list[ReaderOutcome]:
            return [
                outcome
                for outcome in self.conditions[condition]
                if reader in (None, outcome.reader) and writer in (None, outcome.writer)
            ]

        outcomes = chosen(name)
        scores = _by_task(outcomes)
        gains = [score - raw for score, raw in zip(scores, _by_task(chosen("text")), strict=True)]
        leads = [memory - score for score, memory in zip(scores, _by_task(chosen("memory")), strict=True)]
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


def _by_task(outcomes: Sequence[ReaderOutcome]) -> list[float]:
    """Each task's mean F1. The readers of one task are not independent, so intervals are over these means."""
    scores: dict[int, list[float]] = {}
    for outcome in outcomes:
        scores.setdefault(id(outcome.task), []).append(outcome.f1)
    return [*map(fmean, scores.values())]


def evaluate_romem(
    operators: Path,
    tasks: Sequence[Task],
    members: Sequence[PoolModel],
    options: PoolOptions,
    progress: Progress,
    *,
    judge: PoolModel | None = None,
    baselines: bool = True,
) -> RomemEvaluation:
    """The models take turns to write a task's steps. The best fixed format is picked with hindsight, on these tasks."""
    require_pool(members, fewest=1)
    if len(tasks) < 2:
        raise InputError("an evaluation needs two tasks or more, since the wrong control is another task's bank")
    stored = read_operators(operators)
    profiles = {member.id: stored.profile(member) for member in members}
    tasks = with_distractors(tasks, options.distractors)
    writers = round_robin_writers(tasks, [*profiles])
    conditions: dict[str, list[ReaderOutcome]] = {}
    with Runtime(options.models, progress) as runtime, Pool(members, options, progress) as pool:
        stored.find_models(runtime)
        pool.reach_servers()
        banks = take_steps(pool, tasks, writers, "writing")
        for name, contexts in _conditions(stored.load(runtime), runtime, tasks, banks, profiles, baselines):
            rows = [
                (task, task_writers[0], reader, context)
                for reader in profiles
                for task, task_writers, context in zip(tasks, writers, contexts[reader], strict=True)
            ]
            conditions[name] = _outcomes(pool, name, rows, options.answer_tokens)
    best = None
    if fixed := {form: conditions.pop(form) for form in FIXED if form in conditions}:
        best = max(fixed, key=lambda form: fmean(outcome.f1 for outcome in fixed[form]))
        conditions[BEST_FIXED] = fixed[best]
    if judge:
        with Pool([judge], options, progress) as pool:
            conditions = {name: _judged(pool, judge.id, outcomes, progress) for name, outcomes in conditions.items()}
    return RomemEvaluation(conditions, best)


def _conditions(
    operators: Operators,
    runtime: Runtime,
    tasks: Sequence[Task],
    banks: Sequence[Sequence[Entry]],
    profiles: Mapping[str, str],
    baselines: bool,
) -> Iterator[tuple[str, Mapping[str, Sequence[str]]]]:
    """Yield each condition's name, and by reader the context for each task."""

    def for_all(texts: Iterable[str]) -> dict[str, tuple[str, ...]]:
        return dict.fromkeys(profiles, tuple(texts))

    def read(profile: str, notes: Sequence[tuple[Entry, ...]]) -> list[str]:
        return [context.text for context in operators.read_for(profile, tasks, notes)]

    def read_unwritten(profile: str) -> list[str]:
        pairs = zip(tasks, shortlists, strict=True)
        return operators.read_unwritten([ReadRequest(profile, task.question, bank) for task, bank in pairs])

    shortlists = operators.shortlists(tasks, banks)
    notes = operators.with_notes(shortlists, profiles)
    memory = {reader: read(profile, notes) for reader, profile in profiles.items()}
    raw = for_all(map(RAW.context, banks))
    yield "none", for_all("" for _ in tasks)
    yield "text", raw
    yield "memory", memory
    yield "wrong", {reader: texts[1:] + texts[:1] for reader, texts in memory.items()}
    if not baselines:
        return
    for name in _REASONING_INSTRUCTIONS:
        yield name, raw
    yield "top-k", for_all(map(RAW.context, operators.shortlists(tasks, banks, _TOP_K)))
    for form in FIXED:
        yield form, for_all(map(ContextLayout(form).context, shortlists))
    anonymous_notes = operators.with_notes(shortlists, dict.fromkeys(profiles, NO_PROFILE))
    yield "no profile", for_all(read(NO_PROFILE, anonymous_notes))
    yield "no write operator", {reader: read_unwritten(profile) for reader, profile in profiles.items()}
    yield NOTES, for_all(map(ContextLayout(NOTES).context, notes))
    nearest = LayoutTable(runtime, [NO_PROFILE]).with_notes(shortlists, dict.fromkeys(profiles, NO_PROFILE))
    yield "nearest sentences", for_all(map(ContextLayout(NOTES).context, nearest))


def _outcomes(
    pool: Pool, condition: str, rows: Sequence[tuple[Task, str, str, str]], answer_tokens: int
) -> list[ReaderOutcome]:
    """Put the question of each row, which has a task, its writer, a reader and that reader's context."""
    reasoning = _REASONING_INSTRUCTIONS.get(condition)
    instruction = reasoning or BRIEF_INSTRUCTION
    calls = [(reader, prompt_for(task.question, context, instruction)) for task, _, reader, context in rows]
    replies = pool.ask(calls, condition, max(_REASONING_TOKENS, 4 * answer_tokens) if reasoning else None)
    outcomes = []
    for row, reply in zip(rows, replies, strict=True):
        conclusion = _CONCLUSION.match(reply.text) if reasoning else None
        outcomes.append(ReaderOutcome(*row, reply, conclusion[1] if conclusion else reply.text))
    return outcomes


def _judged(pool: Pool, judge: str, outcomes: Sequence[ReaderOutcome], progress: Progress) -> list[ReaderOutcome]:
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
