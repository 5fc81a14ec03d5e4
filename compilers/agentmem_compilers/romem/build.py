"""Training the operators: whether they are stale, what it would cost, and the run."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from agentmem_compilers.models.locate import find_on_disk, has_other_weights, require_same_model
from agentmem_compilers.models.runtime import ROLES, Runtime
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.romem.episodes import split, steps_of
from agentmem_compilers.romem.forms import FIXED, LAYOUTS
from agentmem_compilers.romem.pool import OutOfTimeError, Pool, location_of
from agentmem_compilers.romem.profiles import profile_of, require_pool
from agentmem_compilers.romem.settings import LAYOUT_TABLE, LORA, RomemSettings
from agentmem_compilers.romem.stored import (
    FORMAT_OF,
    KIND,
    ROLES_OF,
    OperatorFile,
    any_shrunk,
    new_operators,
    read_operators,
)
from agentmem_stores.artifact import encode_artifact, is_safetensors
from agentmem_stores.atomic import require_writable, write_file
from agentmem_stores.errors import ArtifactError, InputError, TooNewError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import PoolModel, Task
from agentmem_stores.staleness import conflict_in, require_replaceable

if TYPE_CHECKING:
    from agentmem_compilers.romem.rounds import TrainerState


@dataclass(frozen=True)
class RomemResult:
    """`status` is "trained", "unchanged", or "stopped" by `max_minutes`. `gain` is in F1, on the held-out tasks."""

    path: Path
    status: str
    gain: dict[str, float]
    best_round: int
    rounds: list[dict[str, Any]]
    held_out: int
    model_calls: int = 0


def estimated_calls(tasks: Sequence[Task], pool: Sequence[PoolModel], settings: RomemSettings) -> int:
    """An estimate of the most calls that a run makes from an empty cache. Repeated prompts often make it fewer."""
    require_pool(pool)
    recipe = settings.recipe
    training, held_out = split(tasks, recipe.held_out, recipe.seed)
    steps, later_rollouts = fmean(len(steps_of(task)) for task in training), min(recipe.rollouts + 2, len(LAYOUTS) + 1)
    calls_per_episode = settings.rounds * steps + len(FIXED) + (settings.rounds - 1) * later_rollouts
    held_out_calls = sum(len(steps_of(task)) + (settings.rounds + 1) * len(pool) for task in held_out)
    server_checks = sum(bool(model.base_url) for model in pool)
    return round(min(recipe.episodes, len(training)) * calls_per_episode) + held_out_calls + server_checks


def current_result(tasks: Sequence[Task], pool: Sequence[PoolModel], settings: RomemSettings) -> RomemResult | None:
    """The result stored at `out`, if its training finished on these inputs. This loads no model."""
    require_pool(pool)
    if not (stored := _existing_file(settings)) or len(stored.rounds) != settings.rounds:
        return None
    if stored.variant != _variant(settings, stored) or (settings.max_minutes is None and any_shrunk(stored.rounds)):
        return None
    for role in ROLES_OF[stored.variant]:
        given, identity = getattr(settings.models, role), stored.artifact.identity(role)
        is_unknown = given not in (None, identity.name) and not find_on_disk(given)
        if is_unknown or has_other_weights(given or stored.artifact.location(role), identity.fingerprint):
            return None
    weights, local = stored.artifact.field("pool_weights", dict), [model for model in pool if not model.base_url]
    if any(has_other_weights(location_of(model, settings.pool), weights.get(model.id)) for model in local):
        return None
    is_current = stored.artifact.manifest.get("inputs") == _inputs_hash(tasks, pool, settings)
    return _result(stored, "unchanged") if is_current else None


def train_romem(
    tasks: Sequence[Task], pool: Sequence[PoolModel], settings: RomemSettings, progress: Progress = silent
) -> RomemResult:
    """After each round, `out` holds the best round so far. After any stop, the same call resumes the run."""
    if (current := current_result(tasks, pool, settings)) and not settings.force:
        return current
    recipe, existing, status = settings.recipe, _existing_file(settings), "trained"
    variant, minutes = _variant(settings, existing), settings.max_minutes
    if existing:
        require_replaceable(conflict_in(partial(_require_same_models, existing, settings)), settings.force)
    training, held_out = split(tasks, recipe.held_out, recipe.seed)
    require_writable(settings.out.parent)
    earlier = {role: existing.artifact.location(role) for role in ROLES_OF[existing.variant]} if existing else {}
    model, encoder = (getattr(settings.models, role) or earlier.get(role) for role in ROLES)
    if minutes is not None and settings.started is not None:
        minutes -= (time.monotonic() - settings.started) / 60
    with (
        Pool(pool, settings.pool, settings.models, progress, minutes) as models,
        Runtime(replace(settings.models, model=model, encoder=encoder), progress, training=True) as runtime,
    ):
        files = {role: runtime.files(role) for role in ROLES_OF[variant]}
        profiles = {member.id: profile_of(member) for member in pool}
        models.reach_servers()
        fields: dict[str, Any] = {role: vars(found.identity) for role, found in files.items()} | {
            "locations": {role: found.location_from(settings.out.resolve().parent) for role, found in files.items()},
            "profiles": profiles,
            "pool_weights": models.fingerprints,
            "inputs": _inputs_hash(tasks, pool, settings),
            "held_out": len(held_out),
        }
        from agentmem_compilers.romem.rounds import Trainer

        operators = new_operators(variant, runtime, [*profiles.values()], recipe.seed)
        trained_model = runtime.decoder.cache_key if variant == LORA else variant
        key = content_hash(fields["inputs"], models.fingerprints, trained_model, fields["encoder"])
        trainer = Trainer(operators, models, profiles, recipe, key)
        trainer.resume(0 if settings.force else settings.rounds)
        if done := len(trainer.state.rounds):
            progress(Note(f"resuming after round {done} of {settings.rounds}"))
            _store(settings.out, variant, fields, trainer.state)
        try:
            for rounds_left in range(settings.rounds - done, 0, -1):
                record = trainer.run_round(training, held_out, rounds_left, progress)
                _store(settings.out, variant, fields, trainer.state)
                figures = (
                    f"{id} {gain:+.3f} (drawn {record['draw_rate'][id]:.0%})" for id, gain in record["gain"].items()
                )
                progress(Note(f"round {record['round']} of {settings.rounds}, gain in F1: {', '.join(figures)}"))
        except OutOfTimeError as error:
            if existing and not trainer.state.rounds:
                raise OutOfTimeError(f"{error} in the first round, so {settings.out} is left as it was") from error
            _store(settings.out, variant, fields, trainer.state)
            status = "stopped"
        return replace(_result(read_operators(settings.out), status), model_calls=models.calls)


def _variant(settings: RomemSettings, existing: OperatorFile | None) -> str:
    return settings.variant or (LORA if settings.models.model else existing.variant if existing else LAYOUT_TABLE)


def _store(path: Path, variant: str, fields: dict[str, Any], state: TrainerState) -> None:
    trained = {"rounds": state.rounds, "best_round": state.best_round}
    if state.rounds and (size := state.rounds[-1].get("shrunk_to")):
        trained["held_out"] = size["held_out"]
    write_file(path, encode_artifact(KIND, fields | trained, state.best, FORMAT_OF[variant]))


def _existing_file(settings: RomemSettings) -> OperatorFile | None:
    out = settings.out
    if not out.exists():
        return None
    if not out.is_file() or (out.stat().st_size and not is_safetensors(out)):
        raise InputError(f"--out {out} exists and holds no operators; name a file, such as operators.safetensors")
    try:
        return read_operators(out)
    except ArtifactError as error:
        if isinstance(error, TooNewError) or not settings.force:
            raise
        return None


def _require_same_models(stored: OperatorFile, settings: RomemSettings) -> None:
    artifact = stored.artifact
    if (variant := _variant(settings, stored)) != stored.variant:
        advice = "give that --variant, or --force to replace it"
        raise ArtifactError(f"{settings.out} holds the variant {stored.variant}, not {variant}; {advice}")
    for role in ROLES_OF[stored.variant]:
        given = getattr(settings.models, role)
        require_same_model(settings.out, role, artifact.identity(role), given, artifact.location(role))


def _inputs_hash(tasks: Sequence[Task], pool: Sequence[PoolModel], settings: RomemSettings) -> str:
    task_hashes = sorted(content_hash(task.question, task.answers, steps_of(task)) for task in tasks)
    models = [(profile_of(model), model.base_url) for model in pool]
    return content_hash(
        task_hashes, models, asdict(settings.recipe), settings.pool.answer_tokens, settings.models.dtype
    )


def _result(stored: OperatorFile, status: str) -> RomemResult:
    best, rounds = stored.best_round, stored.rounds
    gain = rounds[best - 1]["gain"] if best else dict.fromkeys(stored.profiles, 0.0)
    return RomemResult(stored.artifact.path, status, gain, best, rounds, stored.artifact.field("held_out", int))
