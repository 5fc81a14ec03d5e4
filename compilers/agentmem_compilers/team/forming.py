"""From settings to a team, which is a `TextGenerator` like a single model."""

from typing import Protocol, runtime_checkable

from agentmem_compilers.models.generator import TextGenerator
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.team.settings import TeamSettings
from agentmem_compilers.team.text import TextTeam


@runtime_checkable
class Team(TextGenerator, Protocol):
    @property
    def single(self) -> TextGenerator:
        """The same model, answering alone."""


@runtime_checkable
class HasLatentSteps(Protocol):
    def without_thoughts(self) -> TextGenerator:
        """Return a team with the same roles and prompts, but no latent steps."""


def form_team(runtime: Runtime, settings: TeamSettings, reply_tokens: int) -> Team:
    if settings.kind == "text":
        return TextTeam(runtime.writer, settings, reply_tokens, None if runtime.settings.base_url else runtime.decoder)
    decoder = runtime.decoder
    from agentmem_compilers.team.latent import LatentTeam

    return LatentTeam(decoder, settings, reply_tokens)
