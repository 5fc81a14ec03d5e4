"""Answering with memories, scoring the answers, and delivering guidelines to an agent of your own."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.guidelines.job import Deliver
from agentmem_compilers.jobs.keywords import naming_keywords, taking
from agentmem_compilers.progress import Note
from agentmem_compilers.workflows.evaluating.job import Evaluate, Scores

if TYPE_CHECKING:
    from agentmem_compilers.agent.agent import Answer
    from agentmem_compilers.guidelines.delivery.deliverer import Delivered
    from agentmem_stores.sources.questions import Question

Asked = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""A question, chat messages, or a record as `ask --input` reads it."""


class LoadedAgent:
    """A model with its memories, as `load` returns it. Close it, or use it in a `with` block."""

    def __init__(self, options: AgentOptions) -> None:
        from agentmem_compilers.agent.setup import open_agent

        self._keywords, self._progress, self._open = options.keywords, options.reporter, ExitStack()
        self._agent = self._open.enter_context(open_agent(options, self._progress))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the stores, and give back a GPU's memory."""
        self._open.close()

    def ask(self, question: Asked, on_text: Callable[[str], None] | None = None) -> "Answer":
        """Answer one question. The answer has its `text`, `tool_calls`, `sources` and counts of tokens.

        Args:
            question: A string, chat messages, or a record that may also name a `scope`, a `skill` or `tools`.
            on_text: Called with each piece of the reply as it is written.
        """
        with naming_keywords(self._keywords):
            return self._warned([self._agent.ask(_questions([question])[0], on_text)])[0]

    def ask_all(self, questions: Iterable[Asked]) -> "list[Answer]":
        """Answer in batches, in order. Every question is checked before the first is answered."""
        with naming_keywords(self._keywords):
            return self._warned(list(self._agent.ask_all(_questions(questions), self._progress)))

    def _warned(self, answers: "list[Answer]") -> "list[Answer]":
        if cut := sum(answer.truncated for answer in answers):
            self._progress(Note(f"{cut} answer(s) were cut short by --max-new-tokens or the model's context", True))
        return answers


@taking(AgentOptions)
def load(options: AgentOptions) -> LoadedAgent:
    """Load a model with any mix of memories. The artifacts say which model, unless `model` does.

    Returns:
        An agent with `ask`, `ask_all` and `close`.

    Example:
        with agentmem.load(skills="lib", docs="docs") as agent:
            reply = agent.ask("Where is my parcel?")
            print(reply.text, reply.tool_calls, reply.sources)
    """
    return LoadedAgent(options)


@taking(Evaluate)
def evaluate(evaluation: Evaluate) -> Scores:
    """Score memories beside three controls: no memory, the same knowledge as text, and the wrong memory.

    A gate that fails raises `agentmem.errors.ScoreError`, whose `result` has the scores.

    Returns:
        The number of `questions`, and `conditions`: for `none`, `text`, `memory` and `wrong`, a `score` and `tokens`.

    Example:
        scores = agentmem.evaluate("questions.jsonl", skills="lib", report="report.html")
        print({name: condition.score for name, condition in scores.conditions.items()})
    """
    from agentmem_compilers.workflows.evaluating.run import run_evaluation

    return run_evaluation(evaluation, evaluation.reporter)


@taking(Deliver)
def deliver(job: Deliver) -> "list[Delivered]":
    """Pick a store's guidelines for a task, or for each of several, within a budget of tokens.

    Returns:
        For each task, the `text` to put in its prompt, its `tokens`, and the `guidelines` in it.

    Example:
        (delivered,) = agentmem.deliver("rules", "Ship order 42.", budget=200)
        print(delivered.text)
    """
    return job.run(job.reporter)


def _questions(asked: Iterable[Asked]) -> "list[Question]":
    """They are checked just as the records of a file are."""
    from agentmem_stores.sources.questions import QUESTION
    from agentmem_stores.sources.records import parse_records

    records = [
        {"question": item} if isinstance(item, str) else dict(item) if isinstance(item, Mapping) else {"messages": item}
        for item in ([asked] if isinstance(asked, str) else asked)
    ]
    return parse_records(json.dumps(records, default=str), Path("questions"), QUESTION).items if records else []
