"""One skill to compile: its source and its prompts, from the user's files or from the library's copy."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from agentmem_compilers.progress import Note, Progress, tell_left_out
from agentmem_compilers.skill.settings import MIN_PROMPTS, CompileSettings
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_library import PROMPTS, REFERENCES, TEXT, SkillLibrary, source_hash, source_path
from agentmem_stores.sources.questions import QUESTION, Question, prompt_lines
from agentmem_stores.sources.records import Records, parse_records, read_records
from agentmem_stores.sources.skills import SkillSource, find_skills
from agentmem_stores.sources.text import STDIN

_LONG_BYTES = 2000


@dataclass(frozen=True)
class Job:
    """With no `prompts`, the model writes them. `origin` is the source's path from the library, if it has one."""

    source: SkillSource
    prompts: tuple[Question, ...]
    settings: CompileSettings
    origin: str | None = None

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def is_hybrid(self) -> bool:
        """Whether parts of it may stay text."""
        is_long = len(self.source.body.encode()) > _LONG_BYTES or bool(self.source.references)
        return is_long if self.settings.form == "auto" else self.settings.form == "hybrid"

    @property
    def references(self) -> dict[str, str]:
        return dict(self.source.references) if self.is_hybrid else {}

    @property
    def left_out(self) -> tuple[str, ...]:
        """The bundled files that are neither compiled nor looked up."""
        references = self.references
        return tuple(name for name in self.source.uncompiled if name not in references)

    @cached_property
    def files(self) -> dict[str, bytes]:
        """What the library keeps in sources/NAME/: all that it needs to compile the skill again."""
        references = json.dumps(self.references, ensure_ascii=False) if self.references else ""
        texts = {TEXT: self.source.markdown(), PROMPTS: prompt_lines(self.prompts), REFERENCES: references}
        return {name: text.encode() for name, text in texts.items() if text}

    @cached_property
    def inputs_hash(self) -> str:
        settings = self.settings
        # Only where they apply, so that a skill compiled without them stays current.
        extras = ["hybrid"] * self.is_hybrid + ([asdict(settings.team), settings.team_steps] if settings.team else [])
        return content_hash(source_hash(self.files), settings.chosen(), settings.models.dtype, *extras)


def given_jobs(settings: CompileSettings, progress: Progress) -> tuple[list[Job], list[Path], list[str]]:
    """The jobs for the sources named, every path that was read, and what `skip_bad` left out."""
    if [*settings.sources, settings.prompts].count(STDIN) > 1:
        raise InputError("only one input can be - (stdin)")
    holds_a_source = any(source.resolve().is_relative_to(settings.out.resolve()) for source in settings.sources)
    exclude = [settings.out / "sources" if holds_a_source else settings.out, *filter(None, [settings.prompts])]
    found = find_skills(settings.sources, encoding=settings.encoding, skip_bad=settings.skip_bad, exclude=exclude)
    if found.ignored:
        progress(Note(f"not skills, so not compiled: {_listing([str(path) for path in found.ignored])}"))
    for problem in found.unread:
        progress(Note(problem, warning=True))
    prompt_files: dict[Path, Records[Question]] = {}
    jobs = []
    for source in found.skills:
        prompts: tuple[Question, ...] = ()
        if path := settings.prompts or source.prompts_file:
            if path not in prompt_files:
                prompt_files[path] = read_records(
                    path, QUESTION, encoding=settings.encoding, skip_bad=settings.skip_bad
                )
            prompts = _own_prompts(source.name, prompt_files[path].items, path, progress)
        origin = None if source.path == STDIN else os.path.relpath(source.path.resolve(), settings.out.resolve())
        jobs.append(Job(source, prompts, settings, origin))
        if left_out := jobs[-1].left_out:
            progress(Note(f"{source.name}: bundled files not compiled: {_listing(left_out)}", warning=True))
    skipped = found.skipped + [line for records in prompt_files.values() for line in records.skipped]
    notes = [note for records in prompt_files.values() for note in records.notes]
    tell_left_out(Records(skipped=skipped, notes=notes), progress)
    # A folder that also receives the build's own files would be newer than every stamp.
    busy = (Path.cwd(), settings.out.resolve().parent)
    searched = [folder for folder in dict.fromkeys(found.searched) if folder.resolve() not in busy]
    return jobs, [path for path in dict.fromkeys([*found.read, *searched, *prompt_files]) if path != STDIN], skipped


def stored_job(library: SkillLibrary, name: str, settings: CompileSettings) -> Job:
    """The job for a skill that is in the library but was not named."""
    if (source := library.source(name)) is None:
        raise ArtifactError(
            f"a new reader means compiling every skill again, but {library.path} has no source for {name}; "
            f"name its source too, or remove skills/{name}.safetensors"
        )
    stored, path = library.source_file(name, PROMPTS), library.path / source_path(name, PROMPTS)
    return Job(source, tuple(parse_records(stored.decode(), path, QUESTION).items) if stored else (), settings)


def _own_prompts(name: str, questions: list[Question], path: Path, progress: Progress) -> tuple[Question, ...]:
    """A record's `skill` field reserves it for that skill. Repeats go, or one could land on both sides of the split."""
    own = [question for question in questions if question.skill in (None, name)]
    distinct = tuple({question.messages: question for question in own}.values())
    if len(distinct) < MIN_PROMPTS:
        raise InputError(f"{path} has {len(distinct)} distinct prompt(s) for {name}; give at least two, and best 100")
    if len(distinct) < len(own):
        progress(Note(f"{name}: {len(own) - len(distinct)} repeated prompt(s) in {path} count once"))
    return distinct


def _listing(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
