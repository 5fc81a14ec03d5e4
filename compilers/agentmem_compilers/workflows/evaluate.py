"""Scoring a memory beside its controls, on the same questions."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from agentmem_compilers.agent.agent import Agent, Answer
from agentmem_compilers.metrics import call_scores, contains_answer, is_exact_call, repetition, wilson_interval
from agentmem_compilers.models.request import HasBaselines, MemorySource
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.team.forming import HasLatentSteps, Team
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.text import read_text

_ROUNDING = 1e-9
_UNBUDGETED = ("text", "full")  # These conditions show the effect of all the knowledge, so no budget cuts them.


@dataclass(frozen=True)
class Condition:
    """The replies to all questions in one setup. A reply passes if its answer, form and tool calls are all right."""

    answers: Sequence[Answer]

    @property
    def passed(self) -> list[bool]:
        return [False not in (_is_correct(a), _is_followed(a), _has_right_calls(a)) for a in self.answers]

    @property
    def score(self) -> float:
        return fmean(self.passed)

    def summary(self) -> dict[str, Any]:
        """The scores and costs. `tokens` (of the prompt), `new_tokens` and `seconds` are means per question."""
        pairs = [
            (a.tool_calls, a.question.expected_calls) for a in self.answers if a.question.expected_calls is not None
        ]
        return (call_scores(pairs) if pairs else {}) | {
            "score": self.score,
            "interval": list(wilson_interval(sum(self.passed), len(self.answers))),
            "tokens": fmean(answer.prompt_tokens for answer in self.answers),
            "seconds": fmean(answer.seconds for answer in self.answers),
            "new_tokens": fmean(answer.new_tokens for answer in self.answers),
            "followed": _rate([_is_followed(answer) for answer in self.answers]),
            "correct": _rate([_is_correct(answer) for answer in self.answers]),
            "repetition": fmean(repetition(answer.text) for answer in self.answers),
            "truncated": sum(answer.truncated for answer in self.answers),
        }


@dataclass(frozen=True)
class Evaluation:
    """The same questions, answered in several conditions.

    `conditions` has `none`, `text`, `memory` and `wrong`, then any baselines. Those that could not be run are named in
    `unavailable` instead. A team adds `single`, which is one agent with the same memories, and may add `no steps`,
    which is the latent team without its latent steps.

    `subject` maps a label, such as "Model", to what was evaluated. The reports show its entries in order.
    """

    questions: Sequence[Question]
    conditions: Mapping[str, Condition]
    unavailable: Sequence[str]
    subject: Mapping[str, str] = field(default_factory=dict)

    def summary(self) -> dict[str, Any]:
        conditions = {name: condition.summary() for name, condition in self.conditions.items()}
        for figures in conditions.values():
            figures["memory_tokens"] = figures["tokens"] - conditions["none"]["tokens"]
        return {
            "questions": len(self.questions),
            "questions_hash": questions_hash(self.questions),
            "conditions": conditions,
            "unavailable": list(self.unavailable),
        }

    def failed_gates(
        self, min_gain: float | None = None, max_loss: float | None = None, baseline: float | None = None
    ) -> list[str]:
        return failed_gates(
            {name: condition.score for name, condition in self.conditions.items()}, min_gain, max_loss, baseline
        )


def failed_gates(
    scores: Mapping[str, float], min_gain: float | None, max_loss: float | None, baseline: float | None
) -> list[str]:
    """One sentence for each gate that `memory` fails. A gate with nothing to compare with fails too."""
    memory, failed = scores["memory"], []
    for control in ("none", "wrong"):
        if min_gain is not None and memory - scores[control] < min_gain - _ROUNDING:
            failed.append(f"memory {memory:.3f} is not {min_gain} above {control} {scores[control]:.3f}")
    references = {
        name: score for name, score in (("text", scores.get("text")), ("the baseline", baseline)) if score is not None
    }
    if max_loss is not None and not references:
        failed.append("--max-loss has nothing to compare with: text is unavailable and there is no --baseline")
    for name, score in references.items():
        if score - memory > (max_loss or 0.0) + _ROUNDING and (max_loss is not None or name != "text"):
            failed.append(f"memory {memory:.3f} is more than {max_loss or 0} below {name} {score:.3f}")
    return failed


def evaluate(
    agent: Agent,
    questions: Sequence[Question],
    progress: Progress = silent,
    *,
    baselines: bool = True,
    no_steps: bool = False,
) -> Evaluation:
    """Answer with no memory, with its knowledge as text, with the memory itself, and with the wrong one.

    `baselines` adds every other mode that a memory offers, and an oracle that picks among those modes. `no_steps` adds
    a latent team that takes no latent steps.
    """
    if not questions or not all(question.is_scorable for question in questions):
        raise InputError("an evaluation needs questions, each with answers, a pattern or forbid to score a reply by")
    stepless_agent = _without_thoughts(agent) if no_steps else None
    questions = [turn for question in questions for turn in question.by_turn()]
    _require_offered_tools(agent, questions)
    memories, choices = list(agent.memories), tuple[str, ...]()
    text, wrong = ([memory.control(name, questions) for memory in memories] for name in ("text", "wrong"))
    mixes: dict[str, Sequence[MemorySource | None]] = {"none": [], "text": text, "memory": memories, "wrong": wrong}
    for index, memory in enumerate(memories):
        if baselines and isinstance(memory, HasBaselines):
            offered = memory.baselines(questions)
            mixes |= {
                name: [*memories[:index], other, *memories[index + 1 :]] for name, other in offered.memories.items()
            }
            choices = offered.choices or choices
    if isinstance(agent.writer, Team):
        agent.prepare(questions)
        mixes["text"] = text if None not in text and _fits(agent, text, questions) else [None]
    conditions, agents, unavailable = dict[str, Condition](), dict[str, Agent](), list[str]()
    for name, mix in mixes.items():
        if None in mix:
            unavailable.append(name)
            why = (
                "a memory in use lacks its source, or that does not fit the context"
                if name in ("text", "wrong")
                else "it is not known to fit the context"
            )
            progress(Note(f"the {name} condition is unavailable: {why}", warning=name in ("text", "wrong")))
            continue
        budget = replace(agent.budget, limit=None) if name in _UNBUDGETED else agent.budget
        choice = agent.tool_choice if mix or agent.toolset else None  # A skill's tools go away with the skill.
        agents[name] = replace(agent, memories=list(filter(None, mix)), budget=budget, tool_choice=choice)
        if same := next((earlier for earlier in conditions if agents[earlier] == agents[name]), None):
            conditions[name] = conditions[same]
        else:
            conditions[name] = Condition(list(agents[name].ask_all(questions, progress, name)))
    if choices:
        conditions["oracle"] = oracle([conditions[name] for name in choices])
    if isinstance(agent.writer, Team):
        single_agent = replace(agent, writer=agent.writer.single)
        conditions["single"] = Condition(list(single_agent.ask_all(questions, progress, "single")))
    if stepless_agent:
        conditions["no steps"] = Condition(list(stepless_agent.ask_all(questions, progress, "no steps")))
    return Evaluation(questions, conditions, unavailable)


def _without_thoughts(agent: Agent) -> Agent:
    if not isinstance(agent.writer, HasLatentSteps):
        raise InputError("--no-steps-control needs --team latent")
    return replace(agent, writer=agent.writer.without_thoughts())


def _require_offered_tools(agent: Agent, questions: Sequence[Question]) -> None:
    calling = [question for question in questions if question.expected_calls and not question.tools]
    if calling and not agent.toolset and not any(request.toolset for request in agent.prepare(calling)[0]):
        raise InputError(f"question {calling[0].id} expects a call, but no tools are offered; give --tools")


def _fits(agent: Agent, mix: Sequence[MemorySource | None], questions: Sequence[Question]) -> bool:
    """Whether the prompts fit the context. A team repeats a memory's text for every role, so they may not."""
    try:
        replace(agent, memories=list(filter(None, mix)), budget=replace(agent.budget, limit=None)).prepare(questions)
    except InputError:
        return False
    return True


def oracle(choices: Sequence[Condition]) -> Condition:
    """For each question, pick the passing reply with the shortest prompt.

    This looks at the right answers, so its score is an upper bound and not a usable method.
    """
    by_question = zip(*(zip(choice.passed, choice.answers, strict=True) for choice in choices), strict=True)
    return Condition(
        [
            min(candidates, key=lambda candidate: (not candidate[0], candidate[1].prompt_tokens))[1]
            for candidates in by_question
        ]
    )


def questions_hash(questions: Sequence[Question]) -> str:
    def hashed(question: Question) -> str:
        calls = [] if question.expected_calls is None else [[str(call) for call in question.expected_calls]]
        return content_hash(
            [message.record() for message in question.messages],
            question.answers,
            question.pattern,
            question.forbid,
            *calls,
        )

    return content_hash(sorted(hashed(turn) for question in questions for turn in question.by_turn()))


def read_baseline(path: Path, questions: Sequence[Question]) -> float:
    """The `memory` score in an earlier result of `eval --json`, which must be for the same questions."""
    try:
        earlier = json.loads(read_text(path))
        score = float(earlier["conditions"]["memory"]["score"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"--baseline {path} is not the output of `agentmem eval --json`") from error
    if not 0 <= score <= 1:
        raise InputError(f"--baseline {path} has a score of {score}, which is not from 0 to 1")
    if earlier.get("questions_hash") not in (None, questions_hash(questions)):
        raise InputError(f"--baseline {path} was measured on other questions; measure it again on these")
    return score


def _is_correct(answer: Answer) -> bool | None:
    return contains_answer(answer.text, answer.question.answers) if answer.question.answers else None


def _is_followed(answer: Answer) -> bool | None:
    question = answer.question
    return question.is_followed_by(answer.text) if question.pattern or question.forbid else None


def _has_right_calls(answer: Answer) -> bool | None:
    expected = answer.question.expected_calls
    return None if expected is None else is_exact_call(answer.tool_calls, expected)


def _rate(outcomes: Sequence[bool | None]) -> float | None:
    known = [outcome for outcome in outcomes if outcome is not None]
    return fmean(known) if known else None
