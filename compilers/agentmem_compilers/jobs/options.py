"""Groups of options that several functions and commands share."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from agentmem_compilers.facts.settings import Routing
from agentmem_compilers.guidelines.settings import CallSettings, Delivery
from agentmem_compilers.jobs.flags import Flag, ModelName, PathLike, Texts, as_name, as_texts, valid_scope, valid_text
from agentmem_compilers.jobs.keywords import warning_of
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Progress, report_skipped
from agentmem_compilers.romem.settings import PoolSettings
from agentmem_compilers.team.settings import BUILT_IN, TeamSettings, roles_named
from agentmem_stores.errors import InputError
from agentmem_stores.mirroring import Mirror

if TYPE_CHECKING:
    from agentmem_stores.collection.records import View
    from agentmem_stores.sources.kinds import PoolModel
    from agentmem_stores.sources.records import RecordKind, Records

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """Every function and command takes these, so that a Makefile can pass the same flags to all."""

    model: Annotated[ModelName | None, Flag("Hub id or folder. Default: the artifact's, or by device.")] = None
    encoder: Annotated[ModelName | None, Flag("Sentence encoder, likewise.")] = None
    recogniser: Annotated[ModelName | None, Flag("Finds names in what is shared. Default: dslim/bert-base-NER.")] = None
    base_url: Annotated[str | None, Flag("OpenAI-compatible server that has --model.", "URL")] = None
    device: Annotated[str, Flag("auto, cuda, cuda:N, mps or cpu.")] = "auto"
    dtype: Annotated[str, Flag("auto, fp32, bf16, fp16, or int8 weights.")] = "auto"
    trust_remote_code: Annotated[bool, Flag("Run code that ships with the model.")] = False
    seed: Annotated[int, Flag("Seed of training and sampling.")] = 0
    encoding: Annotated[str, Flag("Encoding of input files that have no BOM.")] = "utf-8"
    skip_bad: Annotated[bool, Flag("Leave out bad records, list them, and go on.")] = False
    compile: Annotated[bool, Flag("Compile decoding steps; for long jobs on a GPU.")] = False
    cuda_graphs: Annotated[bool, Flag("Replay decoding steps as CUDA graphs, with no compiler.")] = False

    def models(self, allow_model_mismatch: bool = False) -> ModelSettings:
        return ModelSettings(
            as_name(self.model),
            as_name(self.encoder),
            self.base_url,
            self.device,
            self.dtype,
            allow_model_mismatch,
            self.trust_remote_code,
            compile=self.compile,
            cuda_graphs=self.cuda_graphs,
            recogniser=as_name(self.recogniser),
        )

    def read(self, path: PathLike, kind: "RecordKind[T]", progress: Progress) -> "Records[T]":
        """A file of records. Whatever is left out is reported."""
        from agentmem_stores.sources.records import read_records

        records = read_records(Path(path), kind, encoding=self.encoding, skip_bad=self.skip_bad)
        report_skipped(records, progress)
        return records


@dataclass(frozen=True, kw_only=True)
class ProgressOptions:
    """Only functions have this option. A command draws its own progress."""

    progress: Progress | None = None

    @property
    def keywords(self) -> set[str]:
        return {field.name for field in fields(self)}

    @property
    def reporter(self) -> Progress:
        return self.progress or warning_of(self.keywords)


@dataclass(frozen=True, kw_only=True)
class MirrorOptions:
    """What a build does with items that have left a file or folder which is given again."""

    drop_missing: Annotated[bool, Flag("Drop what has left a source, even if that is over half of it.")] = False
    keep_missing: Annotated[bool, Flag("Keep what has left a source.")] = False

    def mirror(self) -> Mirror:
        return Mirror(self.drop_missing, self.keep_missing)


@dataclass(frozen=True, kw_only=True)
class ViewOptions:
    scope: Annotated[str | None, Flag("See this scope's records besides those with none.", "NAME")] = None
    all_scopes: Annotated[bool, Flag("See the records of every scope.")] = False
    where: Annotated[
        Texts | Mapping[str, Any] | None,
        Flag("Only records with this field, or NAME>=BOUND; repeatable.", "NAME=VALUE"),
    ] = None

    def view(self) -> "View":
        from agentmem_stores.collection.records import View

        scope = valid_scope(self.scope)
        if isinstance(self.where, Mapping):
            return View(scope, self.all_scopes, tuple((name, str(value)) for name, value in self.where.items()))
        return View(scope, self.all_scopes).filtered(valid_text(text, "--where") for text in as_texts(self.where))


@dataclass(frozen=True, kw_only=True)
class DeliveryOptions:
    """An option that is not given comes from the store's calibration, if it has one for the model."""

    select: Annotated[str | None, Flag("Pick guidelines by cosine (default), llm, priority; or all.")] = None
    budget: Annotated[int | None, Flag("Most tokens of guidelines. Default: 512; none for all.", "TOKENS")] = None
    core: Annotated[int | None, Flag("Best guidelines that every task gets. Default: 2.")] = None
    core_tasks: Annotated[int | None, Flag("Tasks behind a core guideline. Default: 3.")] = None
    picks: Annotated[int | None, Flag("Guidelines picked for the task. Default: 5.")] = None
    floor: Annotated[float | None, Flag("Least cosine of a pick. Default: 0.3.")] = None

    def delivery(self) -> Delivery:
        return Delivery(
            select=self.select,
            budget=self.budget,
            core=self.core,
            core_tasks=self.core_tasks,
            top=self.picks,
            floor=self.floor,
        )


@dataclass(frozen=True, kw_only=True)
class TeamOptions:
    team: Annotated[str | None, Flag("latent: roles pass hidden states. text: they pass notes.")] = None
    roles: Annotated[str | Path | None, Flag("sequential (default), hierarchical, or a YAML file.")] = None
    latent_steps: Annotated[int, Flag("Steps of each silent role.")] = TeamSettings.latent_steps
    role_tokens: Annotated[int, Flag("Longest note in a text team.")] = TeamSettings.role_tokens
    realign: Annotated[str, Flag("Thoughts: expected, covariance, ridge, none.")] = TeamSettings.realign
    system_once: Annotated[bool, Flag("Give system and skill text to the first role only.")] = False
    framing: Annotated[str, Flag("Latent roles share one conversation, or are separate.")] = TeamSettings.framing

    @property
    def roles_files(self) -> list[Path]:
        return [Path(self.roles)] if self.roles and str(self.roles).lower() not in BUILT_IN else []

    def team_settings(self, encoding: str) -> TeamSettings | None:
        if self.team is None:
            if self.roles:
                raise InputError("--roles needs --team latent or --team text")
            return None
        roles = roles_named(str(self.roles or "sequential"), encoding)
        kind, realign, framing = self.team.lower(), self.realign.lower(), self.framing.lower()
        return TeamSettings(kind, roles, self.latent_steps, self.role_tokens, realign, self.system_once, framing)


@dataclass(frozen=True, kw_only=True)
class CallOptions:
    """How the model that writes guidelines is called."""

    max_calls: Annotated[int | None, Flag("Stop after this many model calls; the next run goes on.")] = None
    offline: Annotated[bool, Flag("Replay cached replies, and call no model.")] = False
    context_tokens: Annotated[
        int | None, Flag("Prompt and reply. Default: the model's, up to 8192; a server's 4096.")
    ] = None
    reply_tokens: Annotated[int, Flag("Longest reply of the model that writes guidelines.")] = 512
    retries: Annotated[int, Flag("Further calls after an invalid reply.")] = 2
    concurrency: Annotated[int, Flag("Calls at once; lower it if memory runs out.")] = 8

    def call_settings(self, seed: int) -> CallSettings:
        return CallSettings(**{field.name: getattr(self, field.name) for field in fields(CallOptions)}, seed=seed)


@dataclass(frozen=True, kw_only=True)
class RoutingOptions:
    router: Annotated[str | None, Flag("likelihood or learned. Default: the store's, or likelihood.")] = None
    small: Annotated[ModelName | None, Flag("Model for the learned router's clear cases. Default: the store's.")] = None
    retain: Annotated[float, Flag("Share of a full store's accuracy to keep.")] = Routing.retain
    storage_penalty: Annotated[float | None, Flag("Least need worth storing. Default: by --retain.")] = None
    escalation_penalty: Annotated[float | None, Flag("Least gain worth the large model. Default: likewise.")] = None
    min_labels: Annotated[int, Flag("Facts probed before a router is fitted.")] = Routing.min_labels
    audit: Annotated[float, Flag("Share of the router's facts that are probed too.")] = Routing.audit
    batch_size: Annotated[int, Flag("Facts at once; lower it if memory runs out.")] = Routing.batch_size

    def routing(self, seed: int) -> Routing:
        given = {field.name: getattr(self, field.name) for field in fields(RoutingOptions)}
        return replace(Routing(**given, seed=seed), small=as_name(self.small))


@dataclass(frozen=True, kw_only=True)
class PoolOptions:
    pool: Annotated[PathLike | None, Flag("The models that write and read, in YAML.")] = None
    pool_memory: Annotated[float, Flag("GiB for local models' weights.")] = PoolSettings.memory
    answer_tokens: Annotated[int, Flag("Longest reply of a pool model.")] = PoolSettings.answer_tokens
    max_calls: Annotated[int | None, Flag("Stop after this many calls to the pool; the next run goes on.")] = None

    def pool_models(self, common: CommonOptions, progress: Progress) -> "list[PoolModel]":
        from agentmem_compilers.romem.profiles import with_relative_ids
        from agentmem_stores.sources.kinds import POOL_MODEL

        if not self.pool:
            raise InputError("--pool is needed: a YAML file that lists `models`, each with an `id`")
        return with_relative_ids(common.read(self.pool, POOL_MODEL, progress).items, Path(self.pool).parent)

    def pool_settings(self, batch_size: int) -> PoolSettings:
        folder = Path(self.pool).parent if self.pool else Path()
        return PoolSettings(self.pool_memory, batch_size, self.answer_tokens, self.max_calls, folder)
