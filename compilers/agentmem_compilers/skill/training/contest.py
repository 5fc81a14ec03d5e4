"""A compiled agent against its rivals, on the same held-out turns and made cases, with intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from agentmem_compilers.metrics import call_scores, difference_interval, is_exact_call
from agentmem_compilers.models.decoding.local import LocalGenerator
from agentmem_compilers.models.generator import Decoding, Reply, write_cached
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.skill.options import AgentRecipe
from agentmem_compilers.skill.reports import LOGGED, described
from agentmem_compilers.skill.training.agent_examples import turns_of
from agentmem_compilers.skill.training.imitation import Imitation
from agentmem_compilers.skill.training.made_cases import CaseJudge, MadeCase
from agentmem_compilers.skill.training.students import Student
from agentmem_compilers.skill.training.targets import Demonstration, TargetMaker, Thread
from agentmem_stores.errors import InputError

_SPARE_TOKENS = 16  # a reply may be this much longer than the longest demonstration in its batch
_TOLERATED_LOSS = 0.1  # a skill is shown to do as well if its interval ends above this deficit
_NO_ROOM = Reply("", 0, 0, truncated=True)

Comparison = dict[str, dict[str, float]]
"""For `LOGGED` and each kind of case: the `turns`, the scores of the `skill` and its `rival`, and their difference."""


@dataclass(frozen=True)
class Contender:
    """Weights, or none, and the text that goes with them."""

    student: Student
    maker: TargetMaker


@dataclass(frozen=True)
class Showing:
    """A contender's replies to the logged turns and to the cases, and its score from 0 to 1 on each, by their kind."""

    logged: list[Reply]
    to_cases: list[Reply]
    scores: dict[str, list[float]]


class Contest:
    """`cases` come with the turn that asks each of them."""

    def __init__(
        self,
        held_out: Sequence[Thread],
        cases: Sequence[tuple[MadeCase, Demonstration]],
        judge: CaseJudge,
        recipe: AgentRecipe,
        progress: Progress,
    ) -> None:
        self._held_out, self.judge, self._recipe, self._progress = held_out, judge, recipe, progress
        self.turns, self.cases = turns_of(held_out), [case for case, _ in cases]
        self._asked = [turn for _, turn in cases]
        self._judged = set(judge.uncovered(self.cases))
        self.has_calls = any(turn.reply.tool_calls for turn in self.turns)

    def losses(self, contender: Contender) -> list[float]:
        objective = Imitation(self._held_out, contender.maker, self._recipe.batch_size, 0)
        return objective.losses(contender.student)

    def showing(self, contender: Contender, label: str) -> Showing:
        """A logged turn scores 1 if it makes exactly the logged calls, which may be none, and does not decline.

        Where no turn calls, that would tell nothing. A turn then scores the mean probability of the logged words.
        A turn that does not fit the context beside the contender's text fails, and if none fits, that is an InputError.
        """
        turns = [*self.turns, *self._asked]
        fitting = [turn for turn in turns if fits(contender.maker, turn)] or turns
        written = dict(zip(fitting, self.replies(contender, fitting, label), strict=True))
        replies = [written.get(turn, _NO_ROOM) for turn in turns]
        logged, to_cases = replies[: len(self.turns)], replies[len(self.turns) :]
        if self.has_calls:
            scores = {LOGGED: [*map(self._score, logged, self.turns)]}
        else:
            lengths = (len(contender.maker.decoder.chat.encode_reply(turn.reply)) + 1 for turn in self.turns)
            scores = {LOGGED: [math.exp(-loss / n) for loss, n in zip(self.losses(contender), lengths, strict=True)]}
        for case, is_right in zip(self.cases, self.judge.are_right(self.cases, to_cases), strict=True):
            if case in self._judged:
                scores.setdefault(case.kind, []).append(float(is_right))
        return Showing(logged, to_cases, scores)

    def _score(self, reply: Reply, turn: Demonstration) -> float:
        return float(is_as_logged(reply, turn) and not self.judge.declines(reply, turn.reply))

    def scored(self, showing: Showing) -> list[tuple[Demonstration, Reply, float]]:
        """List the logged turns and then the cases that count, each with its reply and its score."""
        scores = {kind: iter(of_kind) for kind, of_kind in showing.scores.items()}
        cases = zip(self.cases, self._asked, showing.to_cases, strict=True)
        to_cases = [(turn, reply, next(scores[case.kind])) for case, turn, reply in cases if case in self._judged]
        return [*zip(self.turns, showing.logged, scores[LOGGED], strict=True), *to_cases]

    def figures(self, showing: Showing) -> dict[str, Any]:
        pairs = zip(showing.logged, self.turns, strict=True)
        calls = call_scores([(reply.tool_calls, turn.reply.tool_calls) for reply, turn in pairs])
        return calls | {"score": fmean(showing.scores[LOGGED]) if self.has_calls else None}

    def compare(self, skill: Showing, rival: Showing) -> Comparison:
        comparison, conversations = {}, [thread for thread in self._held_out for _ in thread.turns]
        for kind, ours in skill.scores.items():
            differences = [own - other for own, other in zip(ours, rival.scores[kind], strict=True)]
            low, high = difference_interval(differences, conversations if kind == LOGGED else range(len(ours)))
            figures = {"skill": fmean(ours), "rival": fmean(rival.scores[kind]), "low": low, "high": high}
            comparison[kind] = {"turns": len(ours), **{name: round(value, 4) for name, value in figures.items()}}
        return comparison

    def replies(self, contender: Contender, turns: Sequence[Demonstration], label: str) -> list[Reply]:
        maker, size, replies = contender.maker, self._recipe.decoded_rows, list[Reply]()
        generator = LocalGenerator(maker.decoder)
        self._progress(Step(label, 0, len(turns)))
        for batch in (turns[start : start + size] for start in range(0, len(turns), size)):
            requests = [contender.student.with_skill(maker.request(turn), turn.role) for turn in batch]
            longest = max(len(maker.decoder.chat.encode_reply(turn.reply)) for turn in batch)
            decoding = Decoding(max(longest + _SPARE_TOKENS, self._recipe.reply_tokens), batch_size=size)
            is_bare = not (requests[0].weights or requests[0].hooks)
            replies += write_cached(generator, requests, decoding) if is_bare else generator.write(requests, decoding)
            self._progress(Step(label, len(replies), len(turns)))
        return replies


def fits(maker: TargetMaker, turn: Demonstration) -> bool:
    try:
        maker.decoder.prompt(maker.request(turn))
    except InputError:
        return False
    return True


def is_as_logged(reply: Reply, turn: Demonstration) -> bool:
    is_unfinished_call = reply.truncated and not reply.text and not reply.tool_calls
    return is_exact_call(reply.tool_calls, turn.reply.tool_calls) and not is_unfinished_call


def defeats(comparison: Comparison, rival: str) -> list[str]:
    """Describe each kind of turn on which the skill is worse beyond chance."""
    return [
        f"worse than {rival} on {described(kind, figures)}"
        for kind, figures in comparison.items()
        if figures["high"] < 0
    ]


def is_as_good(comparison: Comparison) -> bool:
    return comparison[LOGGED]["low"] > -_TOLERATED_LOSS
