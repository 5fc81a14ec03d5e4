"""The file of trained operators: what it records, and loading it with the models that it was made for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentmem_compilers.models.runtime import ROLES, Need, Runtime
from agentmem_compilers.romem.operators import Operators
from agentmem_compilers.romem.options import LAYOUT_TABLE, LORA
from agentmem_compilers.romem.pool import profile_of
from agentmem_compilers.romem.table import LayoutTable
from agentmem_stores.artifact import Artifact, read_artifact
from agentmem_stores.errors import InputError
from agentmem_stores.sources.kinds import PoolModel

if TYPE_CHECKING:
    from agentmem_compilers.romem.lora_operators import LoraOperators

KIND = "romem"
FORMAT_OF = {LORA: 1, LAYOUT_TABLE: 3}
ROLES_OF = {LORA: ROLES, LAYOUT_TABLE: ("encoder",)}


@dataclass(frozen=True)
class OperatorFile:
    """The file holds the weights of round `best_round`. Round 0 means that the operators are untrained."""

    artifact: Artifact

    @property
    def profiles(self) -> Mapping[str, str]:
        """The profiles of the pool that the operators were trained with, by id."""
        return self.artifact.field("profiles", dict)

    @property
    def variant(self) -> str:
        return LORA if self.artifact.field("format", int) == FORMAT_OF[LORA] else LAYOUT_TABLE

    @property
    def roles(self) -> Sequence[str]:
        return ROLES_OF[self.variant]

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

    def add_needs_to(self, runtime: Runtime) -> None:
        for role in self.roles:
            runtime.add_need(Need(role, self.artifact.identity(role), self.artifact.location(role), self.artifact.path))

    def find_models(self, runtime: Runtime) -> None:
        """Refuse a missing or a wrong model, before any is loaded."""
        self.add_needs_to(runtime)
        for role in reversed(self.roles):
            runtime.files(role)

    def load(self, runtime: Runtime) -> Operators:
        self.find_models(runtime)
        operators = new_operators(self.variant, runtime, [*self.profiles.values()])
        try:
            operators.load(self.artifact.tensors)
        except RuntimeError as error:
            raise self.artifact.damaged("its tensors do not fit this model and encoder") from error
        operators.is_trained = self.best_round > 0
        return operators


def new_operators(
    variant: str, runtime: Runtime, profiles: Sequence[str], seed: int = 0
) -> LayoutTable | LoraOperators:
    if variant == LAYOUT_TABLE:
        return LayoutTable(runtime, profiles)
    from agentmem_compilers.romem.lora_operators import LoraOperators

    return LoraOperators(runtime, profiles, seed)


def any_shrunk(rounds: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a time limit made any of these rounds smaller."""
    return any("shrunk_to" in record for record in rounds)


def read_operators(path: Path) -> OperatorFile:
    if not path.is_file():
        raise InputError(f"{path} is not a file of operators; make one with `agentmem train-romem`")
    return OperatorFile(read_artifact(path, KIND))
