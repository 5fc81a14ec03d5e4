"""What a build has to do, worked out from the sources and the library alone. No model is loaded here."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from agentmem_compilers.models.locate import find_on_disk, locate
from agentmem_compilers.models.runtime import ROLES
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.skill.clearing import has_private_patterns
from agentmem_compilers.skill.job import Job, given_jobs, stored_job
from agentmem_compilers.skill.settings import CompileSettings
from agentmem_stores.errors import ArtifactError, InputError, TooNewError
from agentmem_stores.hashing import content_hash
from agentmem_stores.mirroring import Mirror, portable
from agentmem_stores.skill_library import READER, SkillLibrary, open_library, source_hash


@dataclass(frozen=True)
class Plan:
    """The work of one build. `stale` are the jobs to compile; with `new_reader`, that is every skill of the library.

    `conflict` is why the library cannot be built on as it is; only `force` overrides it. `unsearched` are the
    given jobs whose skills are current, but are not known to have been searched for names.
    """

    settings: CompileSettings
    library: SkillLibrary
    given: list[Job]
    stale: list[Job]
    pruned: list[str]
    new_reader: bool
    conflict: ArtifactError | None
    read: list[Path] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    unsearched: list[Job] = field(default_factory=list)

    @property
    def uses_encoder(self) -> bool:
        if self.settings.keys:
            return self.settings.keys == "encoder"
        return self.library.reader is None or self.library.identity("encoder") is not None


def plan_build(settings: CompileSettings, progress: Progress = silent) -> Plan:
    """Read and check every input, and compare it by content with the library. Writes nothing."""
    library = open_library(settings.out, missing_ok=True)
    # A folder with no skill is a mistake, unless it is one that all of its skills have left.
    may_be_empty = bool(_dropped(library, settings, Mirror(drop_missing=True), present=()))
    given, read, skipped = given_jobs(settings, progress, may_be_empty=may_be_empty)
    names = {job.name for job in given}
    gone = [name for name in library.names if name not in names and _is_gone(library, name, given)]
    pruned = gone if settings.prune else _dropped(library, settings, settings.mirror, set(library.names) - set(gone))
    others = [name for name in library.names if name not in names and name not in pruned]
    conflict = _conflict(settings, library, names)
    everything = given
    new_reader = READER in library.problems or (conflict is not None and not isinstance(conflict, TooNewError))
    if settings.train_reader or (new_reader and settings.force):
        everything = given + [stored_job(library, name, settings) for name in others]
    if settings.train_reader:
        if all(job.is_imitated for job in everything):
            raise InputError("--train-reader needs a skill without --tools, --examples or --teacher to train it with")
        trained_on = library.reader and library.reader.manifest.get("trained_on")
        outdated = any(not _is_current(library, job) for job in everything)
        new_reader = new_reader or settings.force or outdated or trained_on != joint_hash(everything)
    stale = everything if new_reader else [job for job in given if settings.force or not _is_current(library, job)]
    for name, problem in library.problems.items():
        if name != READER and name not in pruned and not conflict:
            progress(Note(f"{problem}{' (compiling it now)' if name in names else ''}", warning=True))
    for job in stale:
        origin = _source_file(library, job.name)
        if job.origin and origin and origin.exists() and not origin.samefile(job.source.path):
            progress(Note(f"{job.source.path} replaces the skill {job.name} made from {origin}", warning=True))
    current = names - {job.name for job in stale}
    unsearched = [job for job in given if job.name in current and not _was_searched(library, job)]
    return Plan(settings, library, given, stale, pruned, new_reader, conflict, read, skipped, unsearched)


def joint_hash(jobs: list[Job]) -> str:
    """Hash the inputs of all the skills that a reader is trained on."""
    return content_hash(sorted(job.inputs_hash for job in jobs))


def _is_current(library: SkillLibrary, job: Job) -> bool:
    skill = library.skills.get(job.name)
    if skill is None or skill.inputs_hash != job.inputs_hash:
        return False
    if skill.source_hash == source_hash(job.files) and not _was_searched(library, job) and has_private_patterns(job):
        return False
    # A short skill's hash omits --form, so check what was built: `compiled` keeps no text, and `auto` guards values.
    report = library.report(job.name)
    is_unchecked = report.get("lost_values") and not report.get("values_guarded")
    has_text = job.name in library.texts and bool(library.texts[job.name].always)
    return not (has_text if job.settings.form == "compiled" else is_unchecked and not job.is_hybrid)


def _was_searched(library: SkillLibrary, job: Job) -> bool:
    return job.has_stand_ins or library.given_hash(job.name) is not None


def _dropped(library: SkillLibrary, settings: CompileSettings, mirror: Mirror, present: Collection[str]) -> list[str]:
    sources = [*settings.sources, *filter(None, [settings.system_file])]
    origins = {name: portable(library.origin(name)) for name in library.names}
    return mirror.dropped(sources, settings.out, origins, present, "skill")


def _source_file(library: SkillLibrary, name: str) -> Path | None:
    origin = library.origin(name)
    return Path(os.path.normpath(library.path.resolve() / origin)) if origin else None


def _is_gone(library: SkillLibrary, name: str, given: list[Job]) -> bool:
    """Whether the skill's source file no longer exists, or now holds a skill of another name.

    A skill that was copied into the library has no source file, so it is never gone. Nor is one behind a broken link,
    which may lead to a disk that is not mounted.
    """
    if (origin := _source_file(library, name)) is None:
        return False
    if any(path.is_symlink() and not path.exists() for path in (origin, *origin.parents)):
        return False
    return not origin.exists() or any(job.origin and origin.samefile(job.source.path) for job in given)


def _conflict(settings: CompileSettings, library: SkillLibrary, names: set[str]) -> ArtifactError | None:
    if problem := library.problems.get(READER):
        return problem if isinstance(problem, TooNewError) else ArtifactError(f"{problem} with --force")
    if library.reader is not None:
        kind = "encoder" if library.identity("encoder") else "model"
        if settings.keys not in (None, kind):
            return ArtifactError(f"{library.path} has --keys {kind}; rebuild it with --force to change that")
    for role in ROLES:
        if (identity := library.identity(role)) is None:
            continue
        name = getattr(settings.models, role) or library.location(role) or identity.name
        # A fresh CI machine with a cached library need not download a model to learn that nothing changed.
        files = find_on_disk(name) if name == library.location(role) else locate(name)
        try:
            identity.require(files.identity if files else identity, library.path, role)
        except ArtifactError as error:
            return error
    return next((p for name, p in library.problems.items() if name in names and isinstance(p, TooNewError)), None)
