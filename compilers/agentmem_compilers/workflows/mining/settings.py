"""The settings of mining skills."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import DEFAULT_SYSTEM
from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.errors import InputError


@dataclass(frozen=True, kw_only=True)
class MineSettings:
    """With no `team`, one agent attempts the tasks. With no `writer`, that agent's model writes the skills.

    `decoding` applies to the attempts; the held-out tasks are answered greedily. `alpha` bounds the probability of
    keeping any skill that does not help.
    """

    out: Path
    attempts: int = 4
    candidates: int = 6
    held_out_share: float = 0.5
    alpha: float = 0.05
    system: str = DEFAULT_SYSTEM
    decoding: Decoding = Decoding(temperature=0.8)  # noqa: RUF009 (frozen, so sharing it is safe)
    team: TeamSettings | None = field(default_factory=TeamSettings)
    writer: ModelSettings | None = None
    models: ModelSettings = field(default_factory=ModelSettings)
    force: bool = False

    def __post_init__(self) -> None:
        require_range("--attempts", self.attempts, 2, 1000)
        require_range("--candidates", self.candidates, 1, 1000)
        require_range("--held-out-share", self.held_out_share, 0.01, 0.99)
        require_range("--alpha", self.alpha, 1e-9, 1)
        if not self.decoding.temperature:
            raise InputError("at --temperature 0 all attempts at a task are the same; raise it")
        if self.models.base_url and self.team and self.team.kind == "latent":
            raise InputError(
                "a latent team needs a local --model; name the server's model with --writer, or use --team text"
            )

    def attempt(self, number: int) -> Decoding:
        return replace(self.decoding, seed=(self.decoding.seed * self.attempts + number) % 2**32)
