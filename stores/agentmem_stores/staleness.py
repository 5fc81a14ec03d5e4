"""The rules that all builds share on when an output is stale, and when it may be overwritten."""

from collections.abc import Callable
from pathlib import Path

from agentmem_stores.errors import AgentmemError, ArtifactError, GateError, TooNewError

MISSING = "it is missing"
CHANGED = "its inputs changed"


class StaleError(GateError):
    """A check found that a build has work to do."""

    def __init__(self, out: Path, reason: object) -> None:
        super().__init__(f"{out} is stale: {reason}")


def stale_reason(out: Path, conflict: AgentmemError | None = None) -> str:
    return str(conflict or (CHANGED if out.exists() else MISSING))


def conflict_in(check: Callable[[], object]) -> ArtifactError | None:
    """Run `check`, and return the error that says why the output cannot be built on, if it raises one.

    `TooNewError` is raised instead, so that the output of a newer release is never replaced.
    """
    try:
        check()
    except TooNewError:
        raise
    except ArtifactError as error:
        return error
    return None


def require_replaceable(conflict: AgentmemError | None, force: bool) -> None:
    """Raise the conflict unless `force` is set.

    An output that is damaged, or was made for other models or settings, is replaced only on request.
    """
    if conflict and not force:
        raise conflict
