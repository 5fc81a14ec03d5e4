"""Building a module by reward if it is stale, and playing with one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from agentmem_compilers.memorilla.build import GainError, ModuleResult
from agentmem_compilers.memorilla.reward.loading import open_environment
from agentmem_compilers.memorilla.reward.settings import RewardSettings
from agentmem_compilers.memorilla.shape import ModuleFile, read_module
from agentmem_compilers.models.locate import find_on_disk, locate
from agentmem_compilers.models.runtime import ROLES, Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Progress, silent
from agentmem_stores.artifact import Artifact, decode_artifact
from agentmem_stores.atomic import require_writable, write_file
from agentmem_stores.cache import CHECKPOINTS, Cache
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.staleness import StaleError, stale_reason

if TYPE_CHECKING:
    from agentmem_compilers.memorilla.reward.policy import Policy

_HELD_OUT_SHARE = 4


def build_by_reward(settings: RewardSettings, progress: Progress = silent, *, check: bool = False) -> ModuleResult:
    """Like `build_module`, but the module learns from the rewards of an environment."""
    environment, files = open_environment(settings.env)
    tasks, read = _split(environment.tasks, settings.recipe.held_out), [settings.env, *files]
    inputs = content_hash([content_hash(path.read_bytes()) for path in files], tasks, asdict(settings.recipe))
    current = read_module(settings.out) if settings.out.exists() and not settings.force else None
    if current and current.artifact.manifest.get("inputs") == inputs and _has_models(current, settings.models):
        return _checked_result(settings, current.artifact, "unchanged", read)
    if check:
        raise StaleError(settings.out, stale_reason(settings.out))
    require_writable(settings.out.parent)
    with Runtime(settings.models, progress, training=True) as runtime:
        if current:
            current.require_models(runtime)
        for role in ROLES:
            runtime.files(role)
        from agentmem_compilers.memorilla.reward.produce import produce

        data, checkpoint = produce(settings, environment, tasks, inputs, runtime)
    result = _checked_result(settings, decode_artifact(data, settings.out), "unwritten", read)
    write_file(settings.out, data)
    Cache(CHECKPOINTS).remove(checkpoint)
    return replace(result, status="built")


@contextmanager
def open_policy(module: Path, models: ModelSettings | None = None, progress: Progress = silent) -> Iterator[Policy]:
    """Load a module and the model that it was trained for, as a policy that chooses actions."""
    file = read_module(module)
    if file.selector:
        raise InputError(f"{module} selects tokens of documents, and cannot play; build one with --env")
    with Runtime(models or ModelSettings(), progress) as runtime:
        file.require_models(runtime)
        from agentmem_compilers.memorilla.module import Memorilla
        from agentmem_compilers.memorilla.reward.policy import Policy
        from agentmem_compilers.memorilla.weights import load_module

        network = load_module(file).to(runtime.decoder.device)
        assert isinstance(network, Memorilla)
        yield Policy(runtime.decoder, runtime.encoder, network)


def _split(tasks: Sequence[str], max_held_out: int) -> tuple[list[str], list[str]]:
    """The tasks to train on, and those held out."""
    shuffled = sorted(set(tasks), key=content_hash)
    if len(shuffled) < _HELD_OUT_SHARE:
        raise InputError(
            f"--env has {len(shuffled)} task(s), but at least {_HELD_OUT_SHARE} are needed to hold one out"
        )
    count = min(max_held_out, len(shuffled) // _HELD_OUT_SHARE)
    return shuffled[count:], shuffled[:count]


def _has_models(file: ModuleFile, models: ModelSettings) -> bool:
    """False if a model that is named, or found on disk, has other weights than the module was trained for."""
    for role in ROLES:
        files = locate(given) if (given := getattr(models, role)) else find_on_disk(file.location(role))
        if files and files.identity.fingerprint != file.artifact.identity(role).fingerprint:
            return False
    return True


def _checked_result(settings: RewardSettings, artifact: Artifact, status: str, read: list[Path]) -> ModuleResult:
    report = artifact.field("report", dict)
    result = ModuleResult(settings.out, artifact.field("parameters", int), artifact.size, status, report, [], read)
    scores = {name: figures["score"] for name, figures in report["control"].items()}
    for control in ("history", "untrained") if settings.min_gain is not None else ():
        if scores["trained"] - scores[control] < (settings.min_gain or 0) - 1e-9:
            failed = f"trained {scores['trained']:.3f} is not {settings.min_gain} above {control} {scores[control]:.3f}"
            raise GainError(f"{failed}; {settings.out} was not changed", result)
    return result
