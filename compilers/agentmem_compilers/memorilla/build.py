"""Building a module: train it if it is stale, apply the gate, and write it in one step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agentmem_compilers.documents import KIND as DOCUMENT_STORE
from agentmem_compilers.memorilla.plan import Plan, plan_module
from agentmem_compilers.memorilla.settings import ModuleSettings
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Progress, silent
from agentmem_stores.artifact import Artifact, decode_artifact
from agentmem_stores.atomic import require_writable, write_file
from agentmem_stores.cache import CHECKPOINTS, Cache
from agentmem_stores.collection.reading import Collection
from agentmem_stores.errors import GateError
from agentmem_stores.staleness import StaleError, require_replaceable, stale_reason


@dataclass(frozen=True)
class ModuleResult:
    """`status` is "built", "unchanged", or "unwritten" if the gate failed. `report` has the held-out scores."""

    path: Path
    parameters: int
    bytes: int
    status: str
    report: Mapping[str, Any]
    skipped: list[str]
    read: list[Path]


class GainError(GateError):
    """The module gains less than `min_gain` over its control. Nothing was written; `result` has the scores."""

    def __init__(self, message: str, result: ModuleResult) -> None:
        super().__init__(message)
        self.result = result


def build_module(settings: ModuleSettings, progress: Progress = silent, *, check: bool = False) -> ModuleResult:
    """Bring `settings.out` up to date. If nothing changed, no model is loaded.

    With `check`, nothing is built, and a stale module raises a GateError.
    """
    with Collection(settings.store, DOCUMENT_STORE) as store:
        plan = plan_module(settings, store, progress)
        if plan.current and not plan.is_stale:
            return _checked_result(plan, plan.current.artifact, "unchanged")
        if check:
            raise StaleError(settings.out, stale_reason(settings.out, plan.conflict))
        require_replaceable(plan.conflict, settings.force)
        require_writable(settings.out.parent)
        model = settings.models.model or (plan.current.location("model") if plan.current and not plan.earlier else None)
        with Runtime(
            replace(settings.models, model=model, allow_model_mismatch=False), progress, training=True
        ) as runtime:
            retriever = Retriever(store, runtime)
            if plan.earlier:
                plan.earlier.require_models(runtime)
            runtime.files("encoder")  # a missing model is reported before torch is imported
            runtime.files("model")
            from agentmem_compilers.memorilla.produce import produce

            data, checkpoints = produce(plan, retriever)
    result = _checked_result(plan, decode_artifact(data, settings.out), "unwritten")
    write_file(settings.out, data)
    for key in checkpoints:
        Cache(CHECKPOINTS).remove(key)
    return replace(result, status="built")


def _checked_result(plan: Plan, artifact: Artifact, status: str) -> ModuleResult:
    """The module's result. Raises GainError if it scores too little above the wrong-documents control."""
    report, min_gain = artifact.field("report", dict), plan.settings.min_gain
    parameters = artifact.field("parameters", int)
    result = ModuleResult(plan.settings.out, parameters, artifact.size, status, report, plan.skipped, plan.read)
    soft, wrong = (report["control"][name]["score"] for name in ("soft", "wrong"))
    if min_gain is not None and soft - wrong < min_gain - 1e-9:
        raise GainError(
            f"soft {soft:.3f} is not {min_gain} above wrong {wrong:.3f}; {result.path} was not changed", result
        )
    return result
