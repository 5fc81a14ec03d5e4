"""What every build means by stale, and when it may write over what is there."""

from collections.abc import Callable
from pathlib import Path

from agentmem_stores.errors import AgentmemError, ArtifactError, GateError, TooNewError

MISSING, CHANGED = "it is missing", "its inputs changed"


class StaleError(GateError):
    """A check found that a build has work to do."""

    def __init__(self, out: Path, reason: object) -> None:
        super().__init__(f"{out} is stale: {reason}")


def stale_reason(out: Path, conflict: AgentmemError | None = None) -> str:
    return str(conflict or (CHANGED if out.exists() else MISSING))


def conflict_in(check: Callable[[], object]) -> ArtifactError | None:
    """Why an output cannot be built on, as `check` raises it. What a newer release wrote is never replaced."""
    try:
        check()
    except TooNewError:
        raise
    except ArtifactError as error:
        return error
    return None


def require_replaceable(conflict: AgentmemError | None, force: bool) -> None:
    """A damaged output, or one made for other models or settings, is replaced only when that is asked for."""
    if conflict and not force:
        raise conflict
