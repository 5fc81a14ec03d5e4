"""Training the operators: reading the inputs, telling whether the file is stale, what a run would cost, and the run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.jobs.flags import as_paths
from agentmem_compilers.models.hub import find_on_disk, has_other_weights, require_same_model
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress, report_skipped
from agentmem_compilers.romem.episodes import split, steps_of, with_distractors
from agentmem_compilers.romem.layouts import FIXED, LAYOUTS
from agentmem_compilers.romem.operator_file import (
    FORMAT_OF,
    KIND,
    ROLES_OF,
    OperatorFile,
    any_shrunk,
    new_operators,
    read_operators,
)
from agentmem_compilers.romem.options import LAYOUT_TABLE, LORA, SELECTOR_SAMPLES, RomemOptions, TrainedOperators
from agentmem_compilers.romem.pool import (
    OutOfTimeError,
    Pool,
    deadline_after,
    location_of,
    profile_of,
    read_pool,
    require_pool,
)
from agentmem_stores.artifact import encode_artifact, is_safetensors
from agentmem_stores.atomic import require_writable, write_file
from agentmem_stores.errors import ArtifactError, InputError, TooNewError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import TASK, PoolModel, Task
from agentmem_stores.sources.records import sample_records, unscoped
from agentmem_stores.staleness import conflict_in, require_replaceable, stale_reason

if TYPE_CHECKING:
    from agentmem_compilers.romem.rounds import RoundTrainer

_SAMPLED_TASKS = 10_000  # of a very large file, unless the rounds need more


def plan_training(job: RomemOptions, context: BuildContext) -> "RomemPlan":
    deadline = deadline_after(job.max_minutes)  # reading a large file counts towards the limit
    members = read_pool(job, context.progress)
    path = Path(job.tasks)
    most = max(_SAMPLED_TASKS, job.rounds * job.episodes + job.held_out_tasks)
    kind = unscoped(TASK, "a file of operators")
    tasks = sample_records(path, kind, most, encoding=job.encoding, skip_bad=job.skip_bad)
    report_skipped(tasks, context.progress)
    context.read.extend(filter(Path.is_file, [path, *as_paths(job.pool)]))
    require_pool(members)
    return RomemPlan(job, members, tasks.items, tasks.skipped, deadline)


@dataclass(frozen=True)
class RomemPlan:
    job: RomemOptions
    members: list[PoolModel]
    tasks: list[Task]
    skipped: list[str]
    deadline: float | None

    def staleness(self) -> Staleness:
        if current := self._current():
            return Staleness(None, current.record())
        return Staleness(stale_reason(self.job.target), {})

    def estimate(self) -> TrainedOperators:
        """The most calls that a run makes from an empty cache. Repeated prompts often make it fewer."""
        job = self.job
        training, held_out = split(self.tasks, job.held_out_tasks, job.seed)
        steps = fmean(len(steps_of(task)) for task in training)
        later_rollouts = min(job.rollouts + 2, len(LAYOUTS) + 1)  # the raw steps and sampled notes are tried too
        selected = 1 + SELECTOR_SAMPLES if self._variant == LAYOUT_TABLE else 0
        calls_per_episode = job.rounds * (steps + selected) + len(FIXED) + (job.rounds - 1) * later_rollouts
        held_out_calls = sum(len(steps_of(task)) + (job.rounds + 1) * len(self.members) for task in held_out)
        server_checks = sum(bool(member.base_url) for member in self.members)
        calls = round(min(job.episodes, len(training)) * calls_per_episode) + held_out_calls + server_checks
        return self._result("estimated", estimated_calls=calls)

    def train(self, progress: Progress) -> TrainedOperators:
        """After each round, the file holds the best round so far. After any stop, the same call resumes the run."""
        job = self.job
        result = (None if job.force else self._current()) or self._train_anew(progress)
        if result.status == "stopped":
            progress(Note(f"stopped after {len(result.rounds)} of {job.rounds} rounds; run this again to go on", True))
        if not result.best_round:
            progress(Note("no round beat raw concatenation, so these operators pass the raw steps through", True))
        return result

    def _train_anew(self, progress: Progress) -> TrainedOperators:
        job, existing = self.job, self._existing
        require_replaceable(conflict_in(self._require_same_models), job.force)
        parts = split(self.tasks, job.held_out_tasks, job.seed)
        training, held_out = (with_distractors(part, job.distractors) for part in parts)
        require_writable(job.target.parent)
        earlier = {role: existing.artifact.location(role) for role in existing.roles} if existing else {}
        model = job.models.model or earlier.get("model")
        encoder = job.models.encoder or earlier.get("encoder")
        with (
            Pool(self.members, job, progress, self.deadline) as pool,
            Runtime(replace(job.models, model=model, encoder=encoder), progress, training=True) as runtime,
        ):
            manifest = self._manifest(runtime, pool) | {"held_out": len(held_out)}
            pool.reach_servers()
            trainer = self._trainer(runtime, pool, manifest)
            if done := len(trainer.state.rounds):
                progress(Note(f"resuming after round {done} of {job.rounds}"))
                self._store(manifest, trainer)
            status = "trained"
            try:
                for _ in range(done, job.rounds):
                    record = trainer.run_round(training, held_out, progress)
                    self._store(manifest, trainer)
                    progress(Note(f"round {record['round']} of {job.rounds}, gain in F1: {_gains_and_draws(record)}"))
            except OutOfTimeError as error:
                if existing and not trainer.state.rounds:
                    raise OutOfTimeError(f"{error} in the first round, so {job.target} is left as it was") from error
                self._store(manifest, trainer)
                status = "stopped"
        return replace(self._stored_result(read_operators(job.target), status), model_calls=pool.calls)

    def _manifest(self, runtime: Runtime, pool: Pool) -> dict[str, Any]:
        files = {role: runtime.files(role) for role in ROLES_OF[self._variant]}
        folder = self.job.target.resolve().parent
        return {role: vars(found.identity) for role, found in files.items()} | {
            "locations": {role: found.location_from(folder) for role, found in files.items()},
            "profiles": {member.id: profile_of(member) for member in self.members},
            "pool_weights": pool.fingerprints,
            "inputs": self._inputs_hash(),
        }

    def _trainer(self, runtime: Runtime, pool: Pool, manifest: Mapping[str, Any]) -> "RoundTrainer":
        from agentmem_compilers.romem.rounds import RoundTrainer

        job, profiles = self.job, manifest["profiles"]
        operators = new_operators(self._variant, runtime, [*profiles.values()], job.seed)
        trained_model = runtime.decoder.cache_key if self._variant == LORA else FORMAT_OF[LAYOUT_TABLE]
        key = content_hash(manifest["inputs"], pool.fingerprints, trained_model, manifest["encoder"])
        trainer = RoundTrainer(operators, pool, profiles, job, key)
        trainer.resume(0 if job.force else job.rounds)
        return trainer

    def _store(self, manifest: dict[str, Any], trainer: "RoundTrainer") -> None:
        state = trainer.state
        trained = {"rounds": state.rounds, "best_round": state.best_round}
        if state.rounds and (size := state.rounds[-1].get("shrunk_to")):
            trained["held_out"] = size["held_out"]
        write_file(self.job.target, encode_artifact(KIND, manifest | trained, state.best, FORMAT_OF[self._variant]))

    def _current(self) -> TrainedOperators | None:
        """The stored result, if its training finished on these inputs and these weights."""
        job, stored = self.job, self._existing
        if not stored or len(stored.rounds) != job.rounds or stored.variant != self._variant:
            return None
        if job.max_minutes is None and any_shrunk(stored.rounds):
            return None
        if self._has_other_models(stored) or stored.artifact.manifest.get("inputs") != self._inputs_hash():
            return None
        return self._stored_result(stored, "unchanged")

    def _has_other_models(self, stored: OperatorFile) -> bool:
        for role in stored.roles:
            given, identity = getattr(self.job.models, role), stored.artifact.identity(role)
            is_unknown = given not in (None, identity.name) and not find_on_disk(given)
            if is_unknown or has_other_weights(given or stored.artifact.location(role), identity.fingerprint):
                return True
        weights = stored.artifact.field("pool_weights", dict)
        local = (member for member in self.members if not member.base_url)
        return any(has_other_weights(location_of(member, self.job), weights.get(member.id)) for member in local)

    def _require_same_models(self) -> None:
        if not (stored := self._existing):
            return
        out, artifact = self.job.target, stored.artifact
        if self._variant != stored.variant:
            advice = "give that --variant, or --force to replace it"
            raise ArtifactError(f"{out} holds the variant {stored.variant}, not {self._variant}; {advice}")
        for role in stored.roles:
            given = getattr(self.job.models, role)
            require_same_model(out, role, artifact.identity(role), given, artifact.location(role))

    def _inputs_hash(self) -> str:
        """Files of operators store this hash, so renaming a key of `recipe` would make them all stale."""
        job = self.job
        tasks = sorted(content_hash(task.question, task.answers, steps_of(task)) for task in self.tasks)
        members = [(profile_of(member), member.base_url) for member in self.members]
        recipe = {
            "episodes": job.episodes,
            "rollouts": job.rollouts,
            "strength": job.strength,
            "held_out": job.held_out_tasks,
            "epochs": job.epochs,
            "learning_rate": job.learning_rate,
            "seed": job.seed,
            **({"distractors": job.distractors} if job.distractors else {}),
        }
        return content_hash(tasks, members, recipe, job.answer_tokens, job.dtype)

    @cached_property
    def _existing(self) -> OperatorFile | None:
        out = self.job.target
        if not out.exists():
            return None
        if not out.is_file() or (out.stat().st_size and not is_safetensors(out)):
            raise InputError(f"--out {out} exists and holds no operators; name a file, such as operators.safetensors")
        try:
            return read_operators(out)
        except ArtifactError as error:
            if isinstance(error, TooNewError) or not self.job.force:
                raise
            return None

    @property
    def _variant(self) -> str:
        if self.job.variant or self.job.model:
            return self.job.variant or LORA
        return self._existing.variant if self._existing else LAYOUT_TABLE

    def _stored_result(self, stored: OperatorFile, status: str) -> TrainedOperators:
        best, rounds = stored.best_round, stored.rounds
        gain = rounds[best - 1]["gain"] if best else dict.fromkeys(stored.profiles, 0.0)
        held_out = stored.artifact.field("held_out", int)
        return self._result(status, gain=gain, best_round=best, rounds=rounds, held_out=held_out)

    def _result(self, status: str, **figures: Any) -> TrainedOperators:
        return TrainedOperators(
            path=self.job.target, status=status, skipped=self.skipped, tasks=len(self.tasks), **figures
        )


def _gains_and_draws(record: Mapping[str, Any]) -> str:
    return ", ".join(f"{id} {gain:+.3f} (drawn {record['draw_rate'][id]:.0%})" for id, gain in record["gain"].items())
