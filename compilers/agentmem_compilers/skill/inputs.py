"""A skill's inputs, from the user's files or from the library's copy, with stand-ins for their private values."""

import itertools
import json
import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from agentmem_compilers.jobs.flags import as_name, as_path, as_paths, as_texts
from agentmem_compilers.models.llm.calling.lark import checked_tools, require_enforceable
from agentmem_compilers.models.request import DEFAULT_SYSTEM
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress, report_skipped
from agentmem_compilers.skill.options import MAX_BYTES, MIN_PROMPTS, CompileOptions
from agentmem_compilers.skill.text.statements import statements_to_keep
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.privacy.clearing import Clearer
from agentmem_stores.recorded_agents import FEWEST_CONVERSATIONS, Recorded, RecordedAgent, agents_in
from agentmem_stores.skill_guard import Promise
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
from agentmem_stores.sources.findings import Findings
from agentmem_stores.sources.folders import excluded_note
from agentmem_stores.sources.messages import WITH_MEDIA
from agentmem_stores.sources.questions import QUESTION, Question, prompt_lines
from agentmem_stores.sources.records import Records, parse_records, read_records, unscoped
from agentmem_stores.sources.skills import (
    FoundSkills,
    SkillSource,
    added_lines,
    find_skills,
    read_system_prompt,
    system_prompt_source,
)
from agentmem_stores.sources.text import STDIN
from agentmem_stores.sources.tools.definitions import Tool, Toolset, tools_json, tools_of
from agentmem_stores.sources.tools.dialogues import Dialogue, dialogue_lines, parse_dialogue_lines
from agentmem_stores.sources.tools.examples import ExampleReader
from agentmem_stores.sources.trajectories.outcomes import Outcomes, read_outcomes
from agentmem_stores.traffic import CONVERSATIONS, Traffic, is_traffic

T = TypeVar("T")
_LONG_BYTES = 2000
_MOST_LISTED = 12
_PRIVATE_KINDS = {"personal_values": "personal value(s)", "secrets": "secret(s)"}
_LEFT_OUT_CAUSES = {
    "failed_calls": "failed call(s) are not learned",
    "failed_episodes": "failed episode(s) were left out",
    "other_system_prompts": "conversation(s) had another system prompt, which was left out",
    "repeated_conversations": "repeated conversation(s) count once",
    "with_media": f"{WITH_MEDIA}, were left out",
    "without_a_reply": "conversation(s) have no reply to learn",
}


@dataclass(frozen=True)
class SkillInputs:
    """The inputs of one skill. With no `prompts`, the model writes them.

    `origin` is the source's path relative to the library, if it has one. `example_counts` says what was left out of the
    `examples`, or replaced in them. Only inputs that have stand-ins may be trained on or stored. `given_hash` is then
    the hash that the source had before, and `left_over` counts the prompts or turns that it had too many.
    A skill that is compiled again from the library's copy keeps its guard's `stored_promise`.
    """

    source: SkillSource
    prompts: tuple[Question, ...]
    job: CompileOptions
    origin: str | None = None
    tools: tuple[Tool, ...] = ()
    examples: tuple[Dialogue, ...] = ()
    example_counts: Mapping[str, int] = field(default_factory=dict)
    given_hash: str | None = None
    left_over: int = 0
    stored_promise: Promise | None = None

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
        return bool(self.tools or self.examples or self.job.teacher)

    @property
    def promise(self) -> Promise:
        named = _read_only_names(self.job)
        read_only = sorted(tool.name for tool in self.tools if tool.only_reads or tool.name in named)
        return self.stored_promise or Promise(float(self.job.max_error), tuple(read_only))

    @property
    def is_hybrid(self) -> bool:
        """Whether the skill is split into parts to compile and passages to look up."""
        is_long = len(self.source.body.encode()) > _LONG_BYTES or bool(self.source.references)
        return is_long if self.job.form in ("auto", "lora") else self.job.form == "hybrid"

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
        """Every skill's file stores this hash, so what goes into it must keep its names, values and order."""
        job = self.job
        # These options are hashed only when set, so that a skill compiled without them stays current.
        extras: list[object] = ["hybrid"] if self.is_hybrid else []
        if team := job.latent_team:
            names = ("kind", "latent_steps", "role_tokens", "realign", "system_once", "framing")
            extras += [{name: getattr(team, name) for name in names} | {"roles": asdict(team.roles)}, job.team_steps]
        optional = {
            "teacher": as_name(job.teacher),
            "max_bytes": job.max_bytes - MAX_BYTES,
            "lora": job.form == "lora",
            "signatures": job.signatures,
            "held out": job.held_out_prompts,
            "slots": job.slots,
        }
        extras += [{name: value} for name, value in optional.items() if value]
        # The source is hashed as it was given, so that telling whether it has changed takes no recogniser.
        return content_hash(self.given_hash or source_hash(self.files), job.chosen(), job.dtype, *extras)


class InputReader:
    """Reads the files that a job names. Afterwards `read` has their paths, and `skipped` what `skip_bad` left out."""

    def __init__(self, job: CompileOptions, progress: Progress) -> None:
        self._job, self._progress = job, progress
        self._sources, self._traffic = as_paths(job.sources), [*filter(is_traffic, as_paths(job.examples))]
        self._examples = [path for path in as_paths(job.examples) if path not in self._traffic]
        self._agents: dict[str, RecordedAgent] = {}
        self._prompts, self._system_file = as_path(job.prompts), as_path(job.system_file)
        self._tools, self._outcomes = as_path(job.tools), as_path(job.outcomes)
        self.read: list[Path] = []
        self.skipped: list[str] = []

    @cached_property
    def _recorded(self) -> list[Recorded]:
        """A damaged file is left out, since a power cut may leave one."""
        damaged = list[str]()
        recorded = [item for path in self._traffic for item in Traffic(path).conversations(damaged)]
        for problem in damaged[:_MOST_LISTED]:
            self._progress(Note(problem, warning=True))
        return recorded

    def skills(self, *, may_be_empty: bool = False) -> list[SkillInputs]:
        job, progress = self._job, self._progress
        found = self._found(may_be_empty)
        self.read, self.skipped = [*found.read], [*found.skipped]
        sources = self._with_pins(found.skills)
        if found.ignored:
            progress(Note(f"not skills, so not compiled: {_listing([str(path) for path in found.ignored])}"))
        for problem in found.unread:
            progress(Note(problem, warning=True))
        prompt_files: dict[Path, Records[Question]] = {}
        skills = []
        for source in map(self._without_inputs, sources):
            prompts: tuple[Question, ...] = ()
            if path := self._prompts or source.prompts_file:
                if path not in prompt_files:
                    kind = unscoped(QUESTION, "a skill")
                    prompt_files[path] = read_records(path, kind, encoding=job.encoding, skip_bad=job.skip_bad)
                prompts = _prompts_of_skill(source.name, prompt_files[path].items, path, progress)
            inputs = SkillInputs(source, prompts, job, self._origin(source.path))
            skills.append(self._as_agent(inputs) if job.tools or job.examples else inputs)
            if left_out := inputs.left_out:
                progress(Note(f"{source.name}: bundled files not compiled: {_listing(left_out)}", warning=True))
        _require_tools(_read_only_names(job), skills)
        self.skipped += [line for records in prompt_files.values() for line in records.skipped]
        notes = [note for records in prompt_files.values() for note in records.notes]
        warnings = [warning for records in prompt_files.values() for warning in records.warnings]
        report_skipped(
            Findings(skipped=self.skipped, warnings=warnings, notes=notes + excluded_note(found.excluded)), progress
        )
        # A folder that also receives the build's own files would be newer than every stamp.
        busy = (Path.cwd(), job.target.resolve().parent)
        searched = [folder for folder in dict.fromkeys(found.searched) if folder.resolve() not in busy]
        self.read = [path for path in dict.fromkeys([*self.read, *searched, *prompt_files]) if path != STDIN]
        return skills

    def _found(self, may_be_empty: bool) -> FoundSkills:
        job, out = self._job, self._job.target
        others = [*filter(None, [self._prompts, self._system_file, self._tools, self._outcomes]), *self._examples]
        if [*self._sources, *others].count(STDIN) > 1:
            raise InputError("only one input can be - (stdin)")
        found = FoundSkills()
        if self._sources:
            holds_a_source = any(source.resolve().is_relative_to(out.resolve()) for source in self._sources)
            exclude = [out / "sources" if holds_a_source else out, *others]
            found = find_skills(
                self._sources,
                encoding=job.encoding,
                skip_bad=job.skip_bad,
                exclude=exclude,
                patterns=job.exclusions,
                may_be_empty=may_be_empty,
            )
        if self._system_file:
            prompt = read_system_prompt(self._system_file, job.encoding)
            if any(skill.name == prompt.name for skill in found.skills):
                raise InputError(f"{self._system_file} and a SOURCE are both named {prompt.name}; rename one")
            found.skills.append(prompt)
            found.read.append(self._system_file)
        if (job.tools or job.examples) and len(found.skills) > 1:
            names = _listing([skill.name for skill in found.skills])
            raise InputError(f"--tools and --examples belong to one skill, but the sources hold {names}")
        if not (self._sources or self._system_file):
            found.skills.extend(self._recorded_sources())
        return found

    def _recorded_sources(self) -> list[SkillSource]:
        """Make a skill of each agent in the traffic."""
        if self._examples or self._tools or self._prompts:
            raise InputError("give a SOURCE or --system-file; without one, only traffic from `serve --record` compiles")
        for agent in agents_in(self._recorded):
            names = itertools.chain([agent.name], (f"{agent.name}-{number}" for number in itertools.count(2)))
            self._agents[next(name for name in names if name not in self._agents)] = agent
        rule = f"a prompt needs {FEWEST_CONVERSATIONS} conversations, and not all of one owner; or give --system-file"
        if not self._agents:
            raise InputError(f"no agent is found in {len(self._recorded):,} recorded conversation(s): {rule}")
        if left_out := len(self._recorded) - sum(len(agent.conversations) for agent in self._agents.values()):
            self._progress(Note(f"{left_out:,} recorded conversation(s) were left out: {rule}", warning=True))
        path = self._traffic[0]
        return [
            system_prompt_source(name, agent.prompt or DEFAULT_SYSTEM, path) for name, agent in self._agents.items()
        ]

    def _recorded_of(self, source: SkillSource) -> list[Recorded]:
        if agent := self._agents.get(source.name):
            return agent.conversations
        own = [item for item in self._recorded if added_lines(source.body, item[1].system) is not None]
        if others := len(self._recorded) - len(own):
            self._progress(Note(f"{source.name}: {others:,} recorded conversation(s) of other prompts were left out"))
        return own

    def _with_pins(self, skills: Sequence[SkillSource]) -> list[SkillSource]:
        """Add each --pin to the skills that it matches. Every pin must match something."""
        given, pinned = as_texts(self._job.pin), []
        unmatched = set(given)
        for skill in skills:
            if stray := [pin for pin in skill.pinned if not statements_to_keep(skill.body, [pin], ())]:
                raise InputError(f"{skill.path}: the pin {stray[0][:80]!r} is neither a heading nor words of the skill")
            pins = [pin for pin in given if pin.strip() and statements_to_keep(skill.body, [pin], ())]
            unmatched -= set(pins)
            pinned.append(replace(skill, pinned=tuple(dict.fromkeys([*skill.pinned, *pins]))))
        if unmatched:
            raise InputError(f"--pin {min(unmatched)[:80]!r} is neither a heading nor words of a skill")
        return pinned

    def _without_inputs(self, skill: SkillSource) -> SkillSource:
        """Files that other flags name are not part of a skill's bundle."""
        named = [path.resolve() for path in (self._tools, self._outcomes, *self._examples) if path]
        folder = skill.path.parent
        bundled = [name for name in skill.uncompiled if not any(map((folder / name).resolve().is_relative_to, named))]
        references = tuple((name, text) for name, text in skill.references if name in bundled)
        return replace(skill, uncompiled=tuple(bundled), references=references)

    def _origin(self, path: Path) -> str | None:
        """A link inside a given folder is not followed, so that a linked skill leaves the folder with its link."""
        if path == STDIN:
            return None
        given = next((source for source in self._sources if path.is_relative_to(source)), path)
        return Path(os.path.relpath(given.resolve() / path.relative_to(given), self._job.target.resolve())).as_posix()

    def _as_agent(self, inputs: SkillInputs) -> SkillInputs:
        """Add the tools and the examples."""
        job, source, outcomes = self._job, inputs.source, Outcomes()
        self.read += filter(None, [self._tools, self._outcomes])
        tools = checked_tools(self._tools, job.encoding, self._progress).tools if self._tools else ()
        inputs = replace(
            inputs, tools=tools, source=replace(source, is_default=source.pickable and not source.always_on)
        )
        if not job.examples:
            return inputs
        if self._outcomes:
            outcomes = read_outcomes(self._outcomes, encoding=job.encoding, skip_bad=job.skip_bad)
        reader = ExampleReader(source.body, tools, outcomes, job.encoding, job.skip_bad, job.exclusions)
        excluded = [source.path, job.target, self._tools, self._outcomes, self._prompts]
        recorded = ((path, conversation.record()) for path, conversation in self._recorded_of(source))
        examples = reader.read(self._examples, [path for path in excluded if path and path != STDIN], recorded)
        self.read += [*examples.read, *(path / CONVERSATIONS for path in self._traffic)]
        self.skipped += [*outcomes.skipped, *examples.findings.skipped]
        report_skipped(replace(examples.findings, skipped=[]), self._progress)
        require_enforceable(Toolset(examples.tools))
        counts = {cause: count for cause, count in sorted(examples.counts.items()) if count}
        summary = "; ".join(f"{count:,} {_LEFT_OUT_CAUSES[cause]}" for cause, count in counts.items())
        if len(examples.dialogues) < MIN_PROMPTS:
            usable = f"{len(examples.dialogues)} usable conversation(s){f' ({summary})' if summary else ''}"
            raise InputError(f"--examples hold {usable}; give at least two, and best some hundreds")
        if summary:
            self._progress(Note(f"{source.name}: in the examples, {summary}", warning="with_media" in counts))
        return replace(inputs, tools=examples.tools, examples=tuple(examples.dialogues), example_counts=counts)


def _read_only_names(job: CompileOptions) -> list[str]:
    return [name for listed in as_texts(job.read_only) for name in listed.replace(",", " ").split()]


def _require_tools(names: Sequence[str], skills: Sequence[SkillInputs]) -> None:
    """With no tools at all, --read-only may come from a config file that other builds share."""
    toolset = Toolset(tuple(tool for inputs in skills for tool in inputs.tools))
    try:
        for name in names if toolset.tools else ():
            toolset.named(name)
    except ValueError as error:
        raise InputError(f"--read-only: {error}") from error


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


def _listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def stored_inputs(library: SkillLibrary, name: str, job: CompileOptions) -> SkillInputs:
    """Take a skill's inputs from the library's copy of its source."""
    if (source := library.source(name)) is None:
        raise ArtifactError(
            f"a new reader means compiling every skill again, but {library.path} has no source for {name}; "
            f"name its source too, or remove skills/{name}.safetensors"
        )
    stored, path = library.source_file(name, PROMPTS), library.path / source_path(name, PROMPTS)
    prompts = tuple(parse_records(stored.decode(), path, QUESTION).items) if stored else ()
    tools = tools_of(json.loads(library.source_file(name, TOOLS) or b"[]"))
    examples = parse_dialogue_lines((library.source_file(name, EXAMPLES) or b"").decode())
    inputs = SkillInputs(source, prompts, job, tools=tools, examples=tuple(examples))
    promise = library.guards[name].promise if name in library.guards else None
    return replace(inputs, given_hash=library.given_hash(name), stored_promise=promise)


def usable_part(inputs: SkillInputs) -> SkillInputs:
    """Leave out the prompts and examples that no build would use."""
    if inputs.has_stand_ins:
        return inputs
    most, seed = inputs.job.most_prompts(inputs.is_imitated), inputs.job.seed
    prompts, unused_prompts = _within(inputs.prompts, lambda _: 1, most, seed)
    examples, unused_turns = _within(inputs.examples, lambda dialogue: len(dialogue.learned), most, seed)
    return replace(inputs, prompts=tuple(prompts), examples=tuple(examples), left_over=unused_prompts + unused_turns)


def with_stand_ins(inputs: SkillInputs, runtime: Runtime) -> SkillInputs:
    """Replace private values, since a library and its weights are meant to be shared.

    Looking for names takes time, so what no build would train on is left out first.
    """
    if inputs.has_stand_ins:
        return inputs
    usable, clearer = usable_part(inputs), Clearer(inputs.own_text, runtime.recogniser.names)
    inputs = replace(
        usable,
        prompts=tuple(clearer.questions(usable.prompts)),
        examples=tuple(clearer.dialogues(usable.examples)),
        given_hash=source_hash(inputs.files),
    )
    counts = {kind: clearer.counts[kind] for kind in _PRIVATE_KINDS if clearer.counts[kind]}
    if counts:
        replaced = " and ".join(f"{count:,} {_PRIVATE_KINDS[kind]}" for kind, count in counts.items())
        runtime.progress(Note(f"{inputs.name}: {replaced} got stand-ins"))
    return replace(inputs, example_counts={**inputs.example_counts, **counts})


def has_private_patterns(inputs: SkillInputs) -> bool:
    """Whether the inputs have a private value that shows without a recogniser."""
    clearer = Clearer(inputs.own_text)
    clearer.questions(inputs.prompts)
    clearer.dialogues(inputs.examples)
    return clearer.counts.total() > 0


def _within(items: Sequence[T], size_of: Callable[[T], int], most: int, seed: int) -> tuple[list[T], int]:
    """Draw items until their sizes reach `most`. Return them in their order, and the size of the rest."""
    drawn, size = set[int](), 0
    for index in random.Random(seed).sample(range(len(items)), len(items)):
        if size >= most:
            break
        drawn.add(index)
        size += size_of(items[index])
    return [items[index] for index in sorted(drawn)], sum(map(size_of, items)) - size
