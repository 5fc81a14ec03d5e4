"""Who is in a team, and how its roles pass on their work."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from agentmem_compilers.jobs.flags import Flag, Options
from agentmem_compilers.models.request import Request, with_text
from agentmem_compilers.models.settings import require_range
from agentmem_stores.errors import InputError
from agentmem_stores.sources.roles import Role, Roles, read_roles

KINDS = ("latent", "text")
REALIGNMENTS = ("expected", "ridge", "none")
FRAMINGS = ("conversation", "separate")
# Asked only for the answer, a model leaves out the working that it needs to get it right.
_LAST = "The notes may be wrong. Work through the question yourself, and answer it in full."
BUILT_IN = {
    "sequential": Roles(
        (
            Role("planner", "You are the planner. List a few short steps to the answer, without giving it."),
            Role("critic", "You are the critic. Say what is wrong or missing in the plan."),
            Role("refiner", "You are the refiner. Use the critique to write a better, brief plan."),
            Role("judge", f"You are the judge. {_LAST}"),
        )
    ),
    "hierarchical": Roles(
        (
            Role("mathematician", "You are a mathematician. Work on the question in your own way."),
            Role("scientist", "You are a scientist. Work on the question in your own way."),
            Role("programmer", "You are a programmer. Work on the question in your own way."),
            Role("summariser", f"You are the summariser. {_LAST}"),
        ),
        hierarchical=True,
    ),
}


@dataclass(frozen=True)
class TeamSettings:
    """Each role but the last takes `latent_steps` in a latent team, or writes up to `role_tokens` in a text team.

    A latent team's `framing` is one `conversation`, in which each role is a further turn, or a `separate` prompt for
    each role, which repeats the system instruction and the question. With `system_once`, only the question is repeated.
    """

    kind: str = "latent"
    roles: Roles = BUILT_IN["sequential"]
    latent_steps: int = 10
    role_tokens: int = 256
    realign: str = "expected"
    system_once: bool = False
    framing: str = "conversation"

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"--team must be {' or '.join(KINDS)}, not {self.kind!r}")
        if self.realign not in REALIGNMENTS:
            raise InputError(f"--realign must be one of {', '.join(REALIGNMENTS)}, not {self.realign!r}")
        if self.framing not in FRAMINGS:
            raise InputError(f"--framing must be {' or '.join(FRAMINGS)}, not {self.framing!r}")
        require_range("--latent-steps", self.latent_steps, 0, 1024)
        require_range("--role-tokens", self.role_tokens, 1, 1_000_000)
        if self.system_once and (self.kind == "text" or self.roles.hierarchical):
            raise InputError("--system-once needs a sequential latent team, whose roles all see the first one's prompt")

    def requests(self, request: Request) -> list[Request]:
        """Return the request as each role gets it in a separate prompt."""
        if (request.toolset and request.toolset.tools) or request.turns[-1].role != "user":
            raise InputError("a team cannot call tools; drop --team")
        return [
            replace(
                request,
                system=with_text("" if index and self.system_once else request.system, role.instruction),
                toolset=None,
                hooks=tuple(hook.for_role(role.instruction) for hook in request.hooks),
            )
            for index, role in enumerate(self.roles.members)
        ]


def roles_named(name: str, encoding: str = "utf-8") -> Roles:
    """Return the built-in team of this name, or else read the roles file at this path."""
    return BUILT_IN.get(name.lower()) or read_roles(Path(name), encoding)


@dataclass(frozen=True, kw_only=True)
class TeamOptions(Options):
    team: Annotated[str | None, Flag("latent: roles pass hidden states. text: they pass notes.")] = None
    roles: Annotated[str | Path | None, Flag("sequential (default), hierarchical, or a YAML file.")] = None
    latent_steps: Annotated[int, Flag("Steps of each silent role.")] = TeamSettings.latent_steps
    role_tokens: Annotated[int, Flag("Longest note in a text team.")] = TeamSettings.role_tokens
    realign: Annotated[str, Flag("Thoughts: expected, ridge, none.")] = TeamSettings.realign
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
