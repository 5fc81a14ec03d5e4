"""The settings of routing, consolidating and recalling facts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated

from agentmem_compilers.jobs.flags import Flag, ModelName, Options, as_name
from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_stores.errors import InputError
from agentmem_stores.mirroring import Mirror
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.owners import owner_name

MAX_FACT_CHARACTERS = 4000
LIKELIHOOD, LEARNED = ROUTERS = ("likelihood", "learned")


@dataclass(frozen=True, kw_only=True)
class Routing:
    """The router's settings. A penalty of None is picked to keep `retain` of the accuracy of a full store.

    A `router` of None is the store's. A new store's is `likelihood`, unless a setting of the other one is given.
    """

    router: str | None = None
    small: str | None = None
    retain: float = 0.98
    storage_penalty: float | None = None
    escalation_penalty: float | None = None
    min_labels: int = 200
    audit: float = 0.1
    batch_size: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        if self.router not in (None, *ROUTERS):
            raise InputError(f"--router must be {' or '.join(ROUTERS)}, not {self.router!r}")
        if self.router == LIKELIHOOD and self.needs_learned:
            raise InputError("--small and --escalation-penalty belong to --router learned")
        require_range("--retain", self.retain, 0, 1)
        require_range("--storage-penalty", self.storage_penalty, 0, 1)
        require_range("--escalation-penalty", self.escalation_penalty, 0, 1)
        require_range("--min-labels", self.min_labels, 8, 10**9)
        require_range("--audit", self.audit, 0, 1)
        require_range("--batch-size", self.batch_size, 1, 4096)

    @property
    def needs_learned(self) -> bool:
        return bool(self.small) or self.escalation_penalty is not None


@dataclass(frozen=True, kw_only=True)
class RouteSettings:
    """The settings of `route`.

    `many` names relations of which several values can hold at once. `force` routes known facts again. With `keep_both`,
    the facts given supersede none. With `profile`, they are shown for every question.
    """

    sources: Sequence[Path]
    out: Path
    scope: str | None = None
    keep_all: bool = False
    many: Sequence[str] = ()
    keep_both: bool = False
    profile: bool = False
    force: bool = False
    mirror: Mirror = field(default_factory=Mirror)
    encoding: str = "utf-8"
    skip_bad: bool = False
    routing: Routing = field(default_factory=Routing)
    models: ModelSettings = field(default_factory=ModelSettings)

    def __post_init__(self) -> None:
        if self.scope is not None:
            object.__setattr__(self, "scope", owner_name(self.scope))

    @property
    def writes_facts(self) -> bool:
        """Whether a model writes facts from conversations. It must be named, and `keep_all` rules out a local one."""
        return bool(self.models.base_url or (self.models.model and not self.keep_all))


@dataclass(frozen=True, kw_only=True)
class ConsolidateSettings:
    """`max_harm` bounds the mean KL divergence from the base model on `general` prompts, in nats a token."""

    store: Path
    epochs: int = 3
    min_steps: int = 40
    learning_rate: float = 1e-3
    rank: int = 16
    batch_size: int = 16
    general: Sequence[str] = ()
    max_harm: float = 0.15
    force: bool = False
    seed: int = 0
    models: ModelSettings = field(default_factory=ModelSettings)

    def __post_init__(self) -> None:
        require_range("--epochs", self.epochs, 1, 1000)
        require_range("--min-steps", self.min_steps, 1, 10**6)
        require_range("--learning-rate", self.learning_rate, 1e-7, 1)
        require_range("--rank", self.rank, 1, 512)
        require_range("--batch-size", self.batch_size, 1, 4096)
        require_range("--max-harm", self.max_harm, 0, 1000)
        require_range("--seed", self.seed, 0, 2**32 - 1)
        if self.models.base_url:
            raise InputError("consolidation trains a local model; drop --base-url")


@dataclass(frozen=True, kw_only=True)
class RecallSettings:
    """How much a question recalls.

    It gets at most `count` facts, each at a cosine of `floor` or more, up to `turns` exchanges of conversations, and
    the profile. Results that are linked to those may take `links` more places, and beyond that they displace the last
    results. `as_of` is a date or a time. With `adapter` off, the base model reads the whole ledger.
    """

    count: int = 3
    floor: float = 0.35
    as_of: str | None = None
    adapter: bool = True
    turns: int = 3
    links: int = 6

    def __post_init__(self) -> None:
        require_range("links", self.links, 0, 1000)
        require_range("--max-turns", self.turns, 0, 1000)
        require_range("--max-facts", self.count, 1, 1000)
        require_range("--fact-floor", self.floor, -1, 1)
        _ = self.moment

    @property
    def moment(self) -> str | None:
        """`as_of` as an ISO time. A date alone stands for the end of that day."""
        if self.as_of is None:
            return None
        try:
            moment = Fields({"date": self.as_of}, ["date"]).moment("date")
        except ValueError:
            moment = None
        if moment is None:
            raise InputError(f"--as-of {self.as_of!r} is not one clear date; write it as YYYY-MM-DD")
        return moment if ":" in self.as_of else moment.replace("T00:00:00", "T23:59:59")


@dataclass(frozen=True, kw_only=True)
class RoutingOptions(Options):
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
