"""A build's finished files, and putting them into a library that other builds may have changed meanwhile."""

import json
from dataclasses import dataclass, field
from typing import Any

from agentmem_compilers.skill.plan import Plan
from agentmem_stores.artifact import Artifact
from agentmem_stores.cache import CHECKPOINTS, Cache
from agentmem_stores.errors import ArtifactError
from agentmem_stores.skill_file import CompiledSkill, reader_id
from agentmem_stores.skill_library import (
    CLEARED,
    EXAMPLES,
    LOCATIONS,
    ORIGIN,
    PROMPTS,
    READER,
    REFERENCES,
    REPORT,
    TOOLS,
    SkillLibrary,
    changing,
    source_hash,
    source_path,
    text_path,
)


@dataclass
class BuildOutput:
    """What a build made. `files` are keyed by their path in the library; `skills` were compiled against `reader`."""

    files: dict[str, bytes] = field(default_factory=dict)
    reader: Artifact | None = None
    skills: dict[str, CompiledSkill] = field(default_factory=dict)
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    locations: dict[str, str] = field(default_factory=dict)
    checkpoints: set[str] = field(default_factory=set)


def commit_output(plan: Plan, output: BuildOutput) -> None:
    """Write the output into the library in one atomic change. Nothing is written if there is nothing to change."""
    files = output.files | _source_files(plan, output)
    if output.locations:
        files[LOCATIONS] = _json(output.locations)
    if not files and not plan.pruned:
        return
    with changing(plan.settings.out) as change:
        if output.reader:
            _require_compatible(plan, output.reader, change.current)
            if change.current.reader and not plan.new_reader:
                files.pop(READER, None)  # a parallel build wrote the same one first
        for name in plan.pruned:
            change.remove_skill(name)
        for job in plan.stale:  # these files are removed unless the build writes them again
            change.removed += [
                text_path(job.name),
                *(source_path(job.name, file) for file in (PROMPTS, REFERENCES, TOOLS, EXAMPLES, CLEARED)),
            ]
        change.removed += [source_path(job.name, ORIGIN) for job in plan.given if job.origin is None]
        change.files = files
    for key in output.checkpoints:
        Cache(CHECKPOINTS).remove(key)


def _source_files(plan: Plan, output: BuildOutput) -> dict[str, bytes]:
    """Return the files to write under sources/.

    Unchanged skills count too: one that was copied in gains its source, and one that moved gains its new origin.
    """
    files: dict[str, bytes] = {}
    for job in plan.given + plan.stale:
        wanted = dict(job.files) if job.has_stand_ins else {}  # the library has the others, with their stand-ins
        if job.given_hash:
            wanted[CLEARED] = _json({"given": job.given_hash, "kept": source_hash(job.files)})
        if job.origin:
            wanted[ORIGIN] = _json({"path": job.origin})
        if job.name in output.skills:
            wanted[REPORT] = _json(output.reports[job.name] | {"checksum": output.skills[job.name].checksum})
        stored = {} if job.name in output.skills else plan.library.sources.get(job.name, {})
        files |= {source_path(job.name, name): data for name, data in wanted.items() if stored.get(name) != data}
    return files


def _require_compatible(plan: Plan, reader: Artifact, current: SkillLibrary) -> None:
    """Refuse to commit if a parallel build changed the library so that some skills would not match its reader."""
    if plan.new_reader:
        compatible = _checksums(current) == _checksums(plan.library)
    else:
        compatible = reader_id(current.reader) == reader_id(reader) if current.reader else plan.library.reader is None
    if not compatible:
        raise ArtifactError(f"another build changed the reader or skills of {current.path} meanwhile; run this again")


def _checksums(library: SkillLibrary) -> dict[str, str | None]:
    return {name: library.skills[name].checksum if name in library.skills else None for name in library.names}


def _json(value: object) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
