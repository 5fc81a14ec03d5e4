"""The expected failures. Each is an `AgentmemError`, with one line that names the cause and the next step."""

from agentmem_stores.errors import (
    AgentmemError,
    ArtifactError,
    GateError,
    InputError,
    ModelError,
    PartialError,
    ScoreError,
    UnfinishedError,
)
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
