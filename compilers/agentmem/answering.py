"""`agentmem.load`: a model with its memories, and the options that `ask`, `chat`, `eval` and `serve` share."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from agentmem_compilers.facts.settings import RecallSettings
from agentmem_compilers.guidelines.settings import DeliveryOptions
from agentmem_compilers.jobs.flags import Flag, ModelName, PathLike, Texts, as_name, as_path, as_texts, valid_text
from agentmem_compilers.jobs.keywords import naming_keywords, taking
from agentmem_compilers.jobs.options import CommonOptions, ProgressOptions, ViewOptions
from agentmem_compilers.models.request import DEFAULT_SYSTEM
from agentmem_compilers.progress import Note
from agentmem_compilers.team.settings import TeamOptions, TeamSettings
from agentmem_stores.errors import InputError

if TYPE_CHECKING:
    from agentmem_compilers.agent.agent import Answer
    from agentmem_compilers.agent.setup import AgentSettings
    from agentmem_stores.sources.questions import Question

Asked = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""A question, chat messages, or a record as `ask --input` reads it."""


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(ViewOptions, DeliveryOptions):
    skills: Annotated[PathLike | None, Flag("Skill library; picks a skill, or none, by similarity.")] = None
    skill: Annotated[Texts | None, Flag("Use this skill instead of picking; repeatable.", "NAME")] = None
    as_text: Annotated[bool, Flag("Put the skill in the prompt instead.")] = False
    docs: Annotated[PathLike | None, Flag("Document store to answer from.")] = None
    memorilla: Annotated[PathLike | None, Flag("Module that reads the store as soft tokens.")] = None
    mode: Annotated[str | None, Flag("rag, sentence, soft, hybrid or full. Default: hybrid with a module.")] = None
    passages: Annotated[int, Flag("Passages given as text.")] = 3
    memory_tokens: Annotated[int | None, Flag("Most tokens of passages a question.")] = None
    shortlist: Annotated[int | None, Flag("Passages the module reads; 0 is all.")] = None
    token_price: Annotated[float | None, Flag("Accuracy that hybrid trades for a token.")] = None
    system: Annotated[str, Flag("System instruction.")] = DEFAULT_SYSTEM
    max_new_tokens: Annotated[int, Flag("Longest reply.")] = 256
    temperature: Annotated[float, Flag("0 is greedy.")] = 0.0
    batch_size: Annotated[int, Flag("Questions at once; lower it if memory runs out.")] = 16
    allow_model_mismatch: Annotated[bool, Flag("Serve a converted or quantised copy of the artifact's model.")] = False
    guidelines: Annotated[PathLike | None, Flag("Guideline store; picks some for each question.")] = None
    facts: Annotated[PathLike | None, Flag("Fact store: its adapter, and the facts that bear on a question.")] = None
    as_of: Annotated[str | None, Flag("Answer from the facts that held then.", "DATE")] = None
    max_facts: Annotated[
        int | None, Flag("Most facts a question, besides the profile. Default: 3, and 6 linked ones.")
    ] = None
    fact_floor: Annotated[float, Flag("Least cosine of a fact.")] = RecallSettings.floor
    max_skills: Annotated[int, Flag("Most skills picked, besides those always on.")] = 1
    context_budget: Annotated[int | None, Flag("Most tokens that all memories add to a prompt.", "TOKENS")] = None
    no_adapter: Annotated[bool, Flag("Use the base model, with every fact searchable.")] = False
    tools: Annotated[PathLike | None, Flag("Tools that the model may call. Default: the skill's.")] = None
    tool_choice: Annotated[str | None, Flag("auto (default), none, required, or a tool's name.")] = None
    system_file: Annotated[PathLike | None, Flag("Read the system instruction from this file.")] = None
    max_turns: Annotated[int, Flag("Most past exchanges a question.")] = RecallSettings.turns
    reranker: Annotated[ModelName | None, Flag("Cross-encoder that reorders the best hits.", "MODEL")] = None

    def agent_settings(self, common: CommonOptions, team: TeamSettings | None = None) -> "AgentSettings":
        from agentmem_compilers.agent.setup import AgentSettings
        from agentmem_compilers.memorilla.settings import DocumentSettings
        from agentmem_compilers.models.generator import Decoding

        return AgentSettings(
            skills=as_path(self.skills),
            skill=",".join(as_texts(self.skill)) or None,
            max_skills=self.max_skills,
            as_text=self.as_text,
            system=self._system(common.encoding),
            decoding=Decoding(self.max_new_tokens, self.temperature, common.seed, self.batch_size),
            models=replace(
                common.models, allow_model_mismatch=self.allow_model_mismatch, reranker=as_name(self.reranker)
            ),
            docs=as_path(self.docs),
            memorilla=as_path(self.memorilla),
            documents=DocumentSettings(
                mode=self.mode,
                passages=self.passages,
                memory_tokens=self.memory_tokens,
                shortlist=self.shortlist,
                token_price=DocumentSettings.token_price if self.token_price is None else self.token_price,
            ),
            view=self.view,
            guidelines=as_path(self.guidelines),
            delivery=self.delivery(),
            facts=as_path(self.facts),
            recall=self._recall(),
            context_budget=self.context_budget,
            team=team,
            tools=as_path(self.tools),
            tool_choice=self.tool_choice,
            encoding=common.encoding,
        )

    def _recall(self) -> RecallSettings:
        as_of = str(self.as_of) if self.as_of else None
        recall = RecallSettings(floor=self.fact_floor, as_of=as_of, adapter=not self.no_adapter, turns=self.max_turns)
        return recall if self.max_facts is None else replace(recall, count=self.max_facts, links=0)

    def _system(self, encoding: str) -> str:
        if self.system_file is None:
            return valid_text(self.system, "--system")
        if self.system != DEFAULT_SYSTEM:
            raise InputError("give either --system or --system-file")
        from agentmem_stores.sources.text import read_text

        return read_text(Path(self.system_file), encoding).strip()


@dataclass(frozen=True, kw_only=True)
class Load(AnswerOptions, TeamOptions, CommonOptions, ProgressOptions):
    def settings(self) -> "AgentSettings":
        return self.agent_settings(self, self.team_settings(self.encoding))


class LoadedAgent:
    """A model with its memories, as `load` returns it. Close it, or use it in a `with` block."""

    def __init__(self, options: Load) -> None:
        from agentmem_compilers.agent.setup import open_agent

        self._keywords, self._progress, self._open = options.keywords, options.reporter, ExitStack()
        self._agent = self._open.enter_context(open_agent(options.settings(), self._progress))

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


@taking(Load)
def load(options: Load) -> LoadedAgent:
    """Load a model with any mix of memories. The artifacts say which model, unless `model` does.

    Returns:
        An agent with `ask`, `ask_all` and `close`.

    Example:
        with agentmem.load(skills="lib", docs="docs") as agent:
            reply = agent.ask("Where is my parcel?")
            print(reply.text, reply.tool_calls, reply.sources)
    """
    return LoadedAgent(options)


def _questions(asked: Iterable[Asked]) -> "list[Question]":
    """They are checked just as the records of a file are."""
    from agentmem_stores.sources.questions import QUESTION
    from agentmem_stores.sources.records import parse_records

    records = [
        {"question": item} if isinstance(item, str) else dict(item) if isinstance(item, Mapping) else {"messages": item}
        for item in ([asked] if isinstance(asked, str) else asked)
    ]
    return parse_records(json.dumps(records, default=str), Path("questions"), QUESTION).items if records else []
