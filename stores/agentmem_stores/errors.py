"""The errors that are a user's to fix. Each is one line that names the cause and the next step."""

from typing import Any


class AgentmemError(Exception):
    """Base of every expected failure."""


class InputError(AgentmemError):
    """A bad flag, setting or source file."""


class ArtifactError(AgentmemError):
    """An artifact that is damaged, too new, or made for another model."""


class TooNewError(ArtifactError):
    """An artifact from a later release."""


class GateError(AgentmemError):
    """A quality gate failed, or an output is stale."""


class ModelError(AgentmemError):
    """A model or endpoint is missing, unreachable or out of memory."""


class PartialError(AgentmemError):
    """Some of the work is done and kept; running the command again goes on with the rest."""


def first_line(error: BaseException) -> str:
    """Return the first line of another library's exception, short enough to quote in one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


class UnfinishedError(PartialError):
    """A build did part of its work, which `result` describes. Calling it again goes on with the rest."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class ScoreError(GateError):
    """An evaluation failed `min_gain`, `max_loss` or its `baseline`. `result` has the scores."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result
