"""The expected failures. Each is an `AgentmemError`, with one line that names the cause and the next step."""

from typing import Any

from agentmem_stores.errors import AgentmemError, ArtifactError, GateError, InputError, ModelError, PartialError
from agentmem_stores.staleness import StaleError

__all__ = [
    "AgentmemError",
    "ArtifactError",
    "GateError",
    "InputError",
    "ModelError",
    "PartialError",
    "ScoreError",
    "StaleError",
    "UnfinishedError",
]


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
