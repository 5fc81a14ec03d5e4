"""The operators' file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.romem.profiles import profile_of
from agentmem_stores.artifact import Artifact, read_artifact
from agentmem_stores.errors import InputError
from agentmem_stores.sources.kinds import PoolModel

if TYPE_CHECKING:
    from agentmem_compilers.romem.operators import Operators

KIND = "romem"


@dataclass(frozen=True)
class OperatorFile:
    """The file holds the weights of round `best_round`. Round 0 means that the operators are untrained."""

    artifact: Artifact

    @property
    def profiles(self) -> Mapping[str, str]:
        """The profiles of the pool that the operators were trained with, by id."""
        return self.artifact.field("profiles", dict)

    @property
    def rounds(self) -> list[dict[str, Any]]:
        return self.artifact.field("rounds", list)

    @property
    def best_round(self) -> int:
        return self.artifact.field("best_round", int)

    def profile(self, model: PoolModel) -> str:
        """A model that is given by its id alone has the profile that it was trained with, if there is one."""
        given = profile_of(model)
        return self.profiles.get(model.id, given) if given == model.id else given

    def load(self, runtime: Runtime) -> Operators:
        runtime.add_needs_of(self.artifact)
        _ = runtime.files("encoder"), runtime.files("model")
        from agentmem_compilers.romem.operators import Operators

        operators = Operators(runtime, [*self.profiles.values()])
        try:
            operators.network.load(self.artifact.tensors)
        except RuntimeError as error:
            raise self.artifact.damaged("its tensors do not fit this model and encoder") from error
        operators.is_trained = self.best_round > 0
        return operators


def read_operators(path: Path) -> OperatorFile:
    if not path.is_file():
        raise InputError(f"{path} is not a file of operators; make one with `agentmem train-romem`")
    return OperatorFile(read_artifact(path, KIND))
