"""Flags that several commands share, in groups.

A command names a group by annotating a parameter with the group's dataclass; `with_groups` shows its fields to typer.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from agentmem_cli.config import apply_config
from agentmem_compilers.guidelines.settings import Delivery
from agentmem_compilers.lifecycle.settings import RecallSettings
from agentmem_compilers.models.memory import DEFAULT_SYSTEM
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.team.settings import BUILT_IN, TeamSettings, roles_named
from agentmem_stores.errors import InputError

if TYPE_CHECKING:
    from agentmem_compilers.agent.setup import AgentSettings
    from agentmem_stores.collection.records import View


def flag(name: str, help: str, metavar: str | None = None) -> Any:
    return Option(name, help=help, metavar=metavar)


Reranker = Annotated[str | None, flag("--reranker", "Cross-encoder that reorders the best hits.", "MODEL")]


@dataclass(frozen=True)
class Common:
    """Every command takes these, so that a Makefile can pass the same flags to all."""

    model: Annotated[str | None, flag("--model", "Hub id or folder. Default: the artifact's, or by device.")] = None
    encoder: Annotated[str | None, flag("--encoder", "Sentence encoder, likewise.")] = None
    base_url: Annotated[str | None, flag("--base-url", "OpenAI-compatible server that has --model.", "URL")] = None
    device: Annotated[str, flag("--device", "auto, cuda, cuda:N, mps or cpu.")] = "auto"
    dtype: Annotated[str, flag("--dtype", "auto, fp32, bf16, fp16, or int8 weights.")] = "auto"
    trust_remote_code: Annotated[bool, flag("--trust-remote-code", "Run code that ships with the model.")] = False
    seed: Annotated[int, flag("--seed", "Seed of training and sampling.")] = 0
    encoding: Annotated[str, flag("--encoding", "Encoding of input files that have no BOM.")] = "utf-8"
    skip_bad: Annotated[bool, flag("--skip-bad", "Leave out bad records, list them, and go on.")] = False
    json: Annotated[bool, flag("--json", "Print JSON.")] = False
    quiet: Annotated[bool, flag("--quiet", "Print only data, warnings and errors.")] = False
    config: Annotated[
        Path | None,
        Option("--config", help="Defaults for flags. Default: agentmem.yaml.", is_eager=True, callback=apply_config),
    ] = None
    compile: Annotated[bool, flag("--compile", "Compile decoding steps; for long jobs on a GPU.")] = False
    cuda_graphs: Annotated[bool, flag("--cuda-graphs", "Replay decoding steps as CUDA graphs, with no compiler.")] = (
        False
    )

    def models(self, allow_model_mismatch: bool = False) -> ModelSettings:
        return ModelSettings(
            self.model,
            self.encoder,
            self.base_url,
            self.device,
            self.dtype,
            allow_model_mismatch,
            self.trust_remote_code,
            compile=self.compile,
            cuda_graphs=self.cuda_graphs,
        )


@dataclass(frozen=True)
class Build:
    force: Annotated[bool, flag("--force", "Build again even if nothing changed.")] = False
    check: Annotated[bool, flag("--check", "Write nothing; exit 3 if the output is stale.")] = False
    stamp: Annotated[Path | None, flag("--stamp", "File for Make, written only on success.")] = None
    depfile: Annotated[Path | None, flag("--depfile", "Make rule that lists every file and folder read.")] = None


@dataclass(frozen=True)
class Viewing:
    scope: Annotated[str | None, flag("--scope", "See this scope's records besides those with none.", "NAME")] = None
    all_scopes: Annotated[bool, flag("--all-scopes", "See the records of every scope.")] = False
    where: Annotated[
        list[str] | None, flag("--where", "Only records with this field, or NAME>=BOUND; repeatable.", "NAME=VALUE")
    ] = None

    def view(self) -> "View":
        from agentmem_stores.collection.records import View

        view = View(self.scope and valid_text(self.scope, "--scope"), self.all_scopes)
        return view.filtered(valid_text(text, "--where") for text in self.where or ())


@dataclass(frozen=True)
class Delivering:
    """What is left out comes from the store's calibration, if it has one for the model."""

    select: Annotated[str | None, flag("--select", "Pick guidelines by cosine (default), llm, priority; or all.")] = (
        None
    )
    budget: Annotated[
        int | None, flag("--budget", "Most tokens of guidelines. Default: 512; none for all.", "TOKENS")
    ] = None
    core: Annotated[int | None, flag("--core", "Best guidelines that every task gets. Default: 2.")] = None
    core_tasks: Annotated[int | None, flag("--core-tasks", "Tasks behind a core guideline. Default: 3.")] = None
    top: Annotated[int | None, flag("--picks", "Guidelines picked for the task. Default: 5.")] = None
    floor: Annotated[float | None, flag("--floor", "Least cosine of a pick. Default: 0.3.")] = None

    def delivery(self) -> Delivery:
        return Delivery(**vars(self))


@dataclass(frozen=True)
class Teaming:
    team: Annotated[str | None, flag("--team", "latent: roles pass hidden states. text: they pass notes.")] = None
    roles: Annotated[str | None, flag("--roles", "sequential (default), hierarchical, or a YAML file.")] = None
    latent_steps: Annotated[int, flag("--latent-steps", "Steps of each silent role.")] = TeamSettings.latent_steps
    role_tokens: Annotated[int, flag("--role-tokens", "Longest note in a text team.")] = TeamSettings.role_tokens
    realign: Annotated[str, flag("--realign", "Thoughts: expected, covariance, ridge, none.")] = TeamSettings.realign
    system_once: Annotated[bool, flag("--system-once", "Give system and skill text to the first role only.")] = False
    framing: Annotated[str, flag("--framing", "Latent roles share one conversation, or have separate prompts.")] = (
        TeamSettings.framing
    )

    @property
    def files(self) -> list[Path]:
        return [Path(self.roles)] if self.roles and self.roles.lower() not in BUILT_IN else []

    def settings(self, common: Common) -> TeamSettings | None:
        if self.team is None:
            if self.roles:
                raise InputError("--roles needs --team latent or --team text")
            return None
        roles = roles_named(self.roles or "sequential", common.encoding)
        kind, realign, framing = self.team.lower(), self.realign.lower(), self.framing.lower()
        return TeamSettings(kind, roles, self.latent_steps, self.role_tokens, realign, self.system_once, framing)


@dataclass(frozen=True)
class Answering:
    skills: Annotated[Path | None, flag("--skills", "Skill library; picks a skill, or none, by similarity.")] = None
    skill: Annotated[list[str] | None, flag("--skill", "Use this skill instead of picking; repeatable.", "NAME")] = None
    as_text: Annotated[bool, flag("--as-text", "Put the skill in the prompt instead.")] = False
    docs: Annotated[Path | None, flag("--docs", "Document store to answer from.")] = None
    memorilla: Annotated[Path | None, flag("--memorilla", "Module that reads the store as soft tokens.")] = None
    mode: Annotated[str | None, flag("--mode", "rag, soft, hybrid or full. Default: hybrid with a module.")] = None
    passages: Annotated[int, flag("--passages", "Passages given as text.")] = 3
    memory_tokens: Annotated[int | None, flag("--memory-tokens", "Most tokens of passages a question.")] = None
    shortlist: Annotated[int | None, flag("--shortlist", "Passages the module reads; 0 is all.")] = None
    token_price: Annotated[float | None, flag("--token-price", "Accuracy that hybrid trades for a token.")] = None
    system: Annotated[str, flag("--system", "System instruction.")] = DEFAULT_SYSTEM
    max_new_tokens: Annotated[int, flag("--max-new-tokens", "Longest reply.")] = 256
    temperature: Annotated[float, flag("--temperature", "0 is greedy.")] = 0.0
    batch_size: Annotated[int, flag("--batch-size", "Questions at once; lower it if memory runs out.")] = 16
    allow_model_mismatch: Annotated[
        bool, flag("--allow-model-mismatch", "Serve a converted or quantised copy of the artifact's model.")
    ] = False
    guidelines: Annotated[Path | None, flag("--guidelines", "Guideline store; picks some for each question.")] = None
    facts: Annotated[
        Path | None, flag("--facts", "Fact store: its adapter, and the facts that bear on a question.")
    ] = None
    as_of: Annotated[str | None, flag("--as-of", "Answer from the facts that held then.", "DATE")] = None
    max_facts: Annotated[
        int | None, flag("--max-facts", "Most facts a question, besides the profile. Default: 3, and 6 linked ones.")
    ] = None
    fact_floor: Annotated[float, flag("--fact-floor", "Least cosine of a fact.")] = RecallSettings.floor
    max_skills: Annotated[int, flag("--max-skills", "Most skills picked, besides those always on.")] = 1
    context_budget: Annotated[
        int | None, flag("--context-budget", "Most tokens that all memories add to a prompt.", "TOKENS")
    ] = None
    no_adapter: Annotated[bool, flag("--no-adapter", "Use the base model, with every fact searchable.")] = False
    tools: Annotated[Path | None, flag("--tools", "Tools that the model may call. Default: the skill's.")] = None
    tool_choice: Annotated[str | None, flag("--tool-choice", "auto (default), none, required, or a tool's name.")] = (
        None
    )
    system_file: Annotated[Path | None, flag("--system-file", "Read the system instruction from this file.")] = None
    max_turns: Annotated[int, flag("--max-turns", "Most past exchanges a question.")] = RecallSettings.turns
    reranker: Reranker = None

    def settings(
        self, common: Common, viewing: Viewing, delivering: Delivering | None = None, teaming: Teaming | None = None
    ) -> "AgentSettings":
        from agentmem_compilers.agent.setup import AgentSettings
        from agentmem_compilers.memorilla.settings import DocumentSettings
        from agentmem_compilers.models.writer import Decoding

        return AgentSettings(
            skills=self.skills,
            skill=self.skill if isinstance(self.skill, str) else ",".join(self.skill or ()) or None,
            max_skills=self.max_skills,
            as_text=self.as_text,
            system=self._system(common),
            decoding=Decoding(self.max_new_tokens, self.temperature, common.seed, self.batch_size),
            models=dataclasses.replace(common.models(self.allow_model_mismatch), reranker=self.reranker),
            docs=self.docs,
            memorilla=self.memorilla,
            documents=DocumentSettings(
                mode=self.mode,
                passages=self.passages,
                memory_tokens=self.memory_tokens,
                shortlist=self.shortlist,
                token_price=DocumentSettings.token_price if self.token_price is None else self.token_price,
            ),
            view=viewing.view(),
            guidelines=self.guidelines,
            delivery=(delivering or Delivering()).delivery(),
            facts=self.facts,
            recall=self._recall(),
            context_budget=self.context_budget,
            team=teaming.settings(common) if teaming else None,
            tools=self.tools,
            tool_choice=self.tool_choice,
            encoding=common.encoding,
        )

    def _recall(self) -> RecallSettings:
        recall = RecallSettings(
            floor=self.fact_floor, as_of=self.as_of, adapter=not self.no_adapter, turns=self.max_turns
        )
        return recall if self.max_facts is None else dataclasses.replace(recall, count=self.max_facts, links=0)

    def _system(self, common: Common) -> str:
        if self.system_file is None:
            return valid_text(self.system, "--system")
        if self.system != DEFAULT_SYSTEM:
            raise InputError("give either --system or --system-file")
        from agentmem_stores.sources.text import read_text

        return read_text(self.system_file, common.encoding).strip()


def valid_text(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} has bytes that are not valid text in this locale") from error
    return text


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each dataclass parameter by its fields, and build the dataclass again for the call."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)}
    flat = [p for p in parameters if p.name not in groups]
    flat += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]

    @functools.wraps(command)
    def call(**values: Any) -> None:
        built = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**values, **built)

    vars(call)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    call.__annotations__ = {p.name: p.annotation for p in flat}
    return call
