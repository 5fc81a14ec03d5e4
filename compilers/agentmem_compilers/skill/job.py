"""One skill to compile: its source and its prompts, from the user's files or from the library's copy."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

from agentmem_compilers.models.llm.calling.lark import checked_tools, require_enforceable
from agentmem_compilers.progress import Note, Progress, report_skipped
from agentmem_compilers.skill.settings import MIN_PROMPTS, CompileSettings
from agentmem_compilers.skill.statements import statements_to_keep
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_file import MAX_BYTES
from agentmem_stores.skill_library import (
    EXAMPLES,
    PROMPTS,
    REFERENCES,
    TEXT,
    TOOLS,
    SkillLibrary,
    source_hash,
    source_path,
)
from agentmem_stores.sources.questions import QUESTION, Question, prompt_lines
from agentmem_stores.sources.records import Records, parse_records, read_records, unscoped
from agentmem_stores.sources.skills import FoundSkills, SkillSource, find_skills, read_system_prompt
from agentmem_stores.sources.text import STDIN
from agentmem_stores.sources.trajectories.outcomes import Outcomes, read_outcomes
from agentmem_stores.tools.definitions import Tool, Toolset, tools_json, tools_of
from agentmem_stores.tools.dialogues import Dialogue, dialogue_lines, parse_dialogue_lines
from agentmem_stores.tools.examples import ExampleReader

_LONG_BYTES = 2000
_COUNTED = {
    "failed_calls": "failed call(s) are not learned",
    "failed_episodes": "failed episode(s) were left out",
    "other_system_prompts": "conversation(s) had another system prompt, which was left out",
    "repeated_conversations": "repeated conversation(s) count once",
    "without_a_reply": "conversation(s) have no reply to learn",
}


@dataclass(frozen=True)
class Job:
    """The inputs of one skill. With no `prompts`, the model writes them.

    `origin` is the source's path relative to the library, if it has one. `example_counts` says what was left out of the
    `examples`, or replaced in them. Only a job that `has_stand_ins` may be trained on or stored. `given_hash` is then
    the hash that its source had before, and `left_over` counts the prompts or turns that it had too many.
    """

    source: SkillSource
    prompts: tuple[Question, ...]
    settings: CompileSettings
    origin: str | None = None
    tools: tuple[Tool, ...] = ()
    examples: tuple[Dialogue, ...] = ()
    example_counts: Mapping[str, int] = field(default_factory=dict)
    given_hash: str | None = None
    left_over: int = 0

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def has_stand_ins(self) -> bool:
        return self.given_hash is not None or not (self.prompts or self.examples)

    @property
    def own_text(self) -> str:
        """What the skill's author wrote. It is shared as it is, so a value in it needs no stand-in."""
        return "\n".join([self.source.description, self.source.full_text, tools_json(self.tools)])

    @property
    def is_imitated(self) -> bool:
        """Whether the skill learns from conversations, instead of being distilled from its text."""
        return bool(self.tools or self.examples or self.settings.teacher)

    @property
    def is_hybrid(self) -> bool:
        """Whether the skill is split into parts to compile and passages to look up."""
        is_long = len(self.source.body.encode()) > _LONG_BYTES or bool(self.source.references)
        return is_long if self.settings.form in ("auto", "lora") else self.settings.form == "hybrid"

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
        """The files that the library keeps in sources/NAME/, which suffice to compile the skill again."""
        references = json.dumps(self.references, ensure_ascii=False) if self.references else ""
        texts = {TEXT: self.source.markdown(), PROMPTS: prompt_lines(self.prompts), REFERENCES: references}
        texts |= {TOOLS: tools_json(self.tools) if self.tools else "", EXAMPLES: dialogue_lines(self.examples)}
        return {name: text.encode() for name, text in texts.items() if text}

    @cached_property
    def inputs_hash(self) -> str:
        settings = self.settings
        # These settings are hashed only when set, so that a skill compiled without them stays current.
        extras = ["hybrid"] * self.is_hybrid + ([asdict(settings.team), settings.team_steps] if settings.team else [])
        newer = {"teacher": settings.teacher, "rounds": settings.rounds, "max_bytes": settings.max_bytes - MAX_BYTES}
        newer |= {"lora": settings.form == "lora", "signatures": settings.signatures}
        extras += [{name: value} for name, value in newer.items() if value]
        extras += [{"held out": settings.held_out_prompts}] if settings.held_out_prompts else []
        # The source is hashed as it was given, so that telling whether it has changed takes no recogniser.
        given = self.given_hash or source_hash(self.files)
        return content_hash(given, settings.chosen(), settings.models.dtype, *extras)


def given_jobs(
    settings: CompileSettings, progress: Progress, *, may_be_empty: bool = False
) -> tuple[list[Job], list[Path], list[str]]:
    """Return the jobs for the named sources, every path that was read, and what `skip_bad` left out."""
    inputs = [settings.prompts, settings.system_file, settings.tools, settings.outcomes, *settings.examples]
    if [*settings.sources, *inputs].count(STDIN) > 1:
        raise InputError("only one input can be - (stdin)")
    holds_a_source = any(source.resolve().is_relative_to(settings.out.resolve()) for source in settings.sources)
    exclude = [settings.out / "sources" if holds_a_source else settings.out, *filter(None, inputs)]
    found = _sources(settings, exclude, may_be_empty)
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
                    path, unscoped(QUESTION, "a skill"), encoding=settings.encoding, skip_bad=settings.skip_bad
                )
            prompts = _prompts_of_skill(source.name, prompt_files[path].items, path, progress)
        jobs.append(Job(source, prompts, settings, _origin(source.path, settings)))
        if settings.tools or settings.examples:
            jobs[-1] = _as_agent(jobs[-1], found, progress)
        if left_out := jobs[-1].left_out:
            progress(Note(f"{source.name}: bundled files not compiled: {_listing(left_out)}", warning=True))
    skipped = found.skipped + [line for records in prompt_files.values() for line in records.skipped]
    notes = [note for records in prompt_files.values() for note in records.notes]
    report_skipped(Records(skipped=skipped, notes=notes), progress)
    # A folder that also receives the build's own files would be newer than every stamp.
    busy = (Path.cwd(), settings.out.resolve().parent)
    searched = [folder for folder in dict.fromkeys(found.searched) if folder.resolve() not in busy]
    return jobs, [path for path in dict.fromkeys([*found.read, *searched, *prompt_files]) if path != STDIN], skipped


def stored_job(library: SkillLibrary, name: str, settings: CompileSettings) -> Job:
    """Make a job from the library's copy of a skill's source."""
    if (source := library.source(name)) is None:
        raise ArtifactError(
            f"a new reader means compiling every skill again, but {library.path} has no source for {name}; "
            f"name its source too, or remove skills/{name}.safetensors"
        )
    stored, path = library.source_file(name, PROMPTS), library.path / source_path(name, PROMPTS)
    prompts = tuple(parse_records(stored.decode(), path, QUESTION).items) if stored else ()
    tools = tools_of(json.loads(library.source_file(name, TOOLS) or b"[]"))
    examples = parse_dialogue_lines((library.source_file(name, EXAMPLES) or b"").decode())
    return Job(source, prompts, settings, tools=tools, examples=tuple(examples), given_hash=library.given_hash(name))


def _origin(path: Path, settings: CompileSettings) -> str | None:
    """A link inside a given folder is not followed, so that a linked skill leaves the folder with its link."""
    if path == STDIN:
        return None
    given = next((source for source in settings.sources if path.is_relative_to(source)), path)
    return Path(os.path.relpath(given.resolve() / path.relative_to(given), settings.out.resolve())).as_posix()


def _sources(settings: CompileSettings, exclude: Sequence[Path], may_be_empty: bool) -> FoundSkills:
    """Find the skills and add the --pin flags to them. Files that other flags name are not part of a skill's bundle."""
    found, options = FoundSkills(), {"encoding": settings.encoding, "skip_bad": settings.skip_bad, "exclude": exclude}
    if settings.sources:
        found = find_skills(settings.sources, may_be_empty=may_be_empty, **options)  # type: ignore[arg-type]
    if settings.system_file:
        prompt = read_system_prompt(settings.system_file, settings.encoding)
        if any(skill.name == prompt.name for skill in found.skills):
            raise InputError(f"{settings.system_file} and a SOURCE are both named {prompt.name}; rename one")
        found.skills.append(prompt)
        found.read.append(settings.system_file)
    if (settings.tools or settings.examples) and len(found.skills) > 1:
        names = _listing([skill.name for skill in found.skills])
        raise InputError(f"--tools and --examples belong to one skill, but the sources hold {names}")
    unmatched = set(settings.pin)
    inputs = [path.resolve() for path in (settings.tools, settings.outcomes, *settings.examples) if path]
    for index, skill in enumerate(found.skills):
        if stray := [pin for pin in skill.pinned if not statements_to_keep(skill.body, [pin], ())]:
            raise InputError(f"{skill.path}: the pin {stray[0][:80]!r} is neither a heading nor words of the skill")
        pins = [pin for pin in settings.pin if pin.strip() and statements_to_keep(skill.body, [pin], ())]
        unmatched -= set(pins)
        bundled = [
            name
            for name in skill.uncompiled
            if not any(map((skill.path.parent / name).resolve().is_relative_to, inputs))
        ]
        references = tuple((name, text) for name, text in skill.references if name in bundled)
        pinned = tuple(dict.fromkeys([*skill.pinned, *pins]))
        found.skills[index] = replace(skill, pinned=pinned, uncompiled=tuple(bundled), references=references)
    if unmatched:
        raise InputError(f"--pin {min(unmatched)[:80]!r} is neither a heading nor words of a skill")
    return found


def _as_agent(job: Job, found: FoundSkills, progress: Progress) -> Job:
    """Add the tools and examples to the job, and record in `found` what was read and skipped."""
    settings, outcomes = job.settings, Outcomes()
    found.read.extend(filter(None, [settings.tools, settings.outcomes]))
    tools = checked_tools(settings.tools, settings.encoding, progress).tools if settings.tools else ()
    job = replace(
        job, tools=tools, source=replace(job.source, is_default=job.source.pickable and not job.source.always_on)
    )
    if not settings.examples:
        return job
    if settings.outcomes:
        outcomes = read_outcomes(settings.outcomes, encoding=settings.encoding, skip_bad=settings.skip_bad)
    reader = ExampleReader(job.source.body, tools, outcomes, settings.encoding, settings.skip_bad)
    excluded = [job.source.path, settings.out, settings.tools, settings.outcomes, settings.prompts]
    examples = reader.read(settings.examples, [path for path in excluded if path and path != STDIN])
    found.read.extend(examples.read)
    found.skipped.extend([*outcomes.skipped, *examples.skipped])
    require_enforceable(Toolset(examples.tools))
    counts = {cause: count for cause, count in sorted(examples.counts.items()) if count}
    summary = "; ".join(f"{count:,} {_COUNTED[cause]}" for cause, count in counts.items())
    if len(examples.dialogues) < MIN_PROMPTS:
        usable = f"{len(examples.dialogues)} usable conversation(s){f' ({summary})' if summary else ''}"
        raise InputError(f"--examples hold {usable}; give at least two, and best some hundreds")
    if summary:
        progress(Note(f"{job.name}: in the examples, {summary}"))
    return replace(job, tools=examples.tools, examples=tuple(examples.dialogues), example_counts=counts)


def _prompts_of_skill(name: str, questions: list[Question], path: Path, progress: Progress) -> tuple[Question, ...]:
    """Select this skill's prompts; a record's `skill` field reserves it for that skill.

    Duplicates are dropped, since one could otherwise land on both sides of the split.
    """
    selected = [question for question in questions if question.skill in (None, name)]
    distinct = tuple({question.messages: question for question in selected}.values())
    if len(distinct) < MIN_PROMPTS:
        raise InputError(f"{path} has {len(distinct)} distinct prompt(s) for {name}; give at least two, and best 100")
    if len(distinct) < len(selected):
        progress(Note(f"{name}: {len(selected) - len(distinct)} repeated prompt(s) in {path} count once"))
    return distinct


def _listing(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
