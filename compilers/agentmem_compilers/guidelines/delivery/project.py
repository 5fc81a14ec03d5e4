"""Narrowing a playbook to the guidelines that one project needs.

A guideline fits a repository if it was learned there, or if the repository's files show that it applies. It is left out
if the project's AGENTS.md or CLAUDE.md already states or contradicts it, judged by words and commands alone.
"""

import configparser
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from agentmem_compilers.guidelines.mining.calls import is_editing_tool
from agentmem_compilers.guidelines.tooling import (
    MARKERS,
    are_rivals,
    is_only_a_choice,
    programs_in,
    rivals_in,
    sides_of,
    substance_of,
)
from agentmem_compilers.progress import Note
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.playbook import Playbook
from agentmem_stores.guidelines.records import MINED, PLAYBOOK, REVIEW, Guideline
from agentmem_stores.guidelines.wording import is_opposite, takes_other_side
from agentmem_stores.sources.text import read_text
from agentmem_stores.sources.trajectories.logs import repo_name

_INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md")

# The marks around the section of an instruction file that an export writes.
BEGIN = "<!-- agentmem:guidelines:begin -->"
END = "<!-- agentmem:guidelines:end -->"

# The reasons for which a guideline is left out.
_OTHER_REPO = "repo"
_ALREADY_SAID = "said"
_CONTRADICTED = "contradicted"

_MAX_BYTES = 2**20  # of an instruction file
_SAID_SHARE = 0.8  # a sentence with this share of a guideline's stems says the same
NOT_IN_A_LESSON = r"(?m:^)(?!- )[^\n]*?"
"""Matches the start of a line that is no list item. A lesson is one, so a mark that it quotes closes no section."""
_NOT_ADVICE = re.compile(rf"(?s){BEGIN}.*?(?:{NOT_IN_A_LESSON}{END}|\Z)|<!--.*?(?:-->|\Z)")
_NEW_BLOCK = re.compile(r"\s*(?:[-*+]\s|\d+[.)]\s|#|\||```|~~~|$)")
_CHOOSES = re.compile(r"(?i)\b(?:use[sd]?|using|prefer|only|indent\w*|with)\b")
_PRESCRIBES = re.compile(rf"{_CHOOSES.pattern}|\b(?:always|must|run)\b|`")


@dataclass(frozen=True)
class Repository:
    """The repository that `--repo` names.

    `names` has the names of its folder, its worktrees and its remotes, since logs record any of them. `folder` is None
    if only a name is known.
    """

    names: frozenset[str]
    folder: Path | None = None

    @classmethod
    def at(cls, place: str | Path) -> "Repository":
        """Identify a repository from a folder in its working tree, a URL, `owner/name` or a name."""
        if not (given := Path(place).resolve()).is_dir():
            if isinstance(place, Path) or place.startswith((".", "/", "~")) or not repo_name(place):
                raise InputError(f"--repo {place}: there is no such folder; give a working tree, a URL or a name")
            return cls(frozenset([repo_name(place)]))
        folder = next((parent for parent in (given, *given.parents) if (parent / ".git").exists()), given)
        git = configparser.ConfigParser(strict=False, interpolation=None, allow_no_value=True)
        try:
            common = _common_folder(folder / ".git")
            git.read(common / "config", encoding="utf-8")
            trees = [common.parent] if common.name == ".git" else []
            trees += [Path(read_text(pointer).strip()).parent for pointer in common.glob("worktrees/*/gitdir")]
        except (configparser.Error, UnicodeError, InputError) as error:
            raise InputError(f"--repo {place}: its git configuration cannot be read; give its name instead") from error
        urls = [git[section].get("url") or "" for section in git.sections() if section.startswith("remote ")]
        return cls(frozenset(filter(None, map(repo_name, [*map(str, (given, folder, *trees)), *urls]))), folder)

    def fits(self, guideline: Guideline) -> bool:
        """Return whether a guideline applies here.

        One that was learned in a single other repository is taken to be that repository's convention.
        """
        if guideline.pinned or guideline.origin in (REVIEW, PLAYBOOK) or self.names.intersection(guideline.repos):
            return True
        # An agent has the same editing tools in every repository.
        if guideline.origin == MINED and is_editing_tool(guideline.topic):
            return True
        programs = programs_in(sides_of(guideline.line)[0])
        if len(guideline.repos) == 1 or (self.folder and not all(map(self._uses, programs))):
            return False
        return bool(guideline.repos or (programs and self.folder))

    def narrowed(self, playbook: Playbook) -> Playbook:
        """Drop the guidelines that do not fit.

        Conflicts are settled afterwards, so each repository keeps its own side.
        """
        return replace(playbook, guidelines=[*filter(self.fits, playbook.guidelines)])

    @property
    def instruction_files(self) -> list[Path]:
        return [self.folder / name for name in _INSTRUCTION_FILES] if self.folder else []

    def _uses(self, program: str) -> bool:
        """Look for the program's marker files at the root and one folder down, as with `web/package.json`."""
        patterns = (prefix + marker for marker in MARKERS[program] for prefix in ("", "*/"))
        return self.folder is not None and any(any(self.folder.glob(pattern)) for pattern in patterns)


def _common_folder(git: Path) -> Path:
    """In a worktree, `.git` is a file that points to a folder, which points to the one that all worktrees share."""
    if git.is_file():
        git = git.parent / read_text(git).removeprefix("gitdir:").strip()
    return (git / read_text(git / "commondir").strip()).resolve() if (git / "commondir").is_file() else git


@dataclass(frozen=True)
class Directive:
    """A sentence or a line of code from an instruction file, or a guideline to compare with one.

    `place` is `file:line`.
    """

    text: str
    place: str = ""

    @cached_property
    def _plain(self) -> str:
        return re.sub(r"python[\d.]* -m ", "", self.text)

    @cached_property
    def _sides(self) -> tuple[str, str]:
        return sides_of(self._plain)

    @cached_property
    def _stems(self) -> frozenset[str]:
        return substance_of(self._plain)

    @cached_property
    def _is_only_a_choice(self) -> bool:
        return is_only_a_choice(self._plain)

    @cached_property
    def _terms(self) -> list[set[str]]:
        """Two sets of programs, commands and flags: those that it recommends, and those that it warns against.

        "Use pnpm, not npm" gives {"pnpm"} and {"npm"}.
        """
        return [rivals_in(side) | set(re.findall(r"`(-[^`]+|\w[^` ]* [^`]+)`", side)) for side in self._sides]

    def says(self, advice: "Directive") -> bool:
        """Whether it makes the same choice of tool as the advice, names the same cure, or has most of its words."""
        wanted, stems = advice._sides[0], advice._stems
        if advice._is_only_a_choice:  # a file that merely runs the tool somewhere has not said to use it
            is_a_choice = self._is_only_a_choice or _CHOOSES.search(self.text)
            return bool(is_a_choice) and rivals_in(wanted) <= rivals_in(self._sides[0])
        cure = re.search(r"first run `([^`]+ [^`]+)`", wanted)
        if cure and cure[1] in self._sides[0]:
            return True
        is_covered = bool(stems) and len(stems & self._stems) >= _SAID_SHARE * len(stems)
        return is_covered and not takes_other_side(" not ".join(filter(None, advice._sides)), self.text)

    def contradicts(self, advice: "Directive") -> bool:
        """Whether one forbids what the other asks for, or the two ask for rival programs."""
        (advice_for, advice_against), (file_for, file_against) = advice._terms, self._terms
        only_the_advice_wants = (advice_for - advice_against) & (file_against - file_for)
        only_the_file_wants = (advice_against - advice_for) & (file_for - file_against)
        if only_the_advice_wants or only_the_file_wants:
            return True
        is_rival = any(
            are_rivals(advised, stated) for advised in advice_for - file_for for stated in file_for - advice_for
        )
        return bool(is_rival and _PRESCRIBES.search(self.text)) or is_opposite(advice.text, self.text)


@dataclass(frozen=True)
class Overlap:
    """A guideline and a directive that repeats or contradicts it. `kind` is `said` or `contradicted`."""

    guideline: Guideline
    kind: str
    directive: Directive

    @property
    def leaves_out(self) -> bool:
        """Whether the guideline is dropped. A file's directive wins a contradiction, unless the guideline is pinned."""
        return self.kind == _ALREADY_SAID or not self.guideline.pinned

    def record(self) -> dict[str, str]:
        guideline, directive = self.guideline, self.directive
        return {
            "id": guideline.id,
            "text": guideline.line,
            "reason": self.kind,
            "place": directive.place,
            "statement": directive.text,
        }


def _read_directives(path: Path) -> list[Directive]:
    """Split a file into directives, skipping our own marked section. A wrapped sentence is one directive."""
    text = _NOT_ADVICE.sub(lambda match: "\n" * match[0].count("\n"), read_text(path, limit=_MAX_BYTES))
    blocks, is_code, is_open = list[tuple[int, list[str]]](), False, False
    for number, line in enumerate(text.splitlines(), 1):
        if line.lstrip().startswith(("```", "~~~")):
            is_code = not is_code
        elif is_code:
            blocks.append((number, [f"`{line.strip().removeprefix('$ ').partition(' #')[0].strip()}`"]))
        elif is_open and not _NEW_BLOCK.match(line):
            blocks[-1][1].append(line.strip())
        else:
            blocks.append((number, [_NEW_BLOCK.sub("", line, count=1).strip("# ")]))
        is_open = not is_code and bool(line.strip()) and not line.lstrip().startswith(("#", "```", "~~~"))
    return [
        Directive(sentence, f"{path}:{number}")
        for number, lines in blocks
        for sentence in re.split(r"(?<=[^\s.][.!])\s+(?=[A-Z`])", " ".join(lines).replace("**", ""))
        if re.search(r"\w", sentence)
    ]


def _overlaps(guidelines: Sequence[Guideline], directives: Sequence[Directive]) -> Iterator[Overlap]:
    """Yield at most one overlap for each guideline. If a file both states and contradicts it, it counts as stated."""
    if not directives:
        return
    for guideline in guidelines:
        advice = Directive(guideline.line)
        if saying := next((directive for directive in directives if directive.says(advice)), None):
            yield Overlap(guideline, _ALREADY_SAID, saying)
        elif denying := next((directive for directive in directives if directive.contradicts(advice)), None):
            yield Overlap(guideline, _CONTRADICTED, denying)


def _notes_on(found: Sequence[Overlap]) -> Iterator[Note]:
    if repeated := [overlap for overlap in found if overlap.kind == _ALREADY_SAID]:
        place = repeated[0].directive.place
        yield Note(f"{len(repeated):,} guideline(s) were left out as said already, such as at {place}")
    for overlap in (overlap for overlap in found if overlap.kind == _CONTRADICTED):
        directive, guideline = overlap.directive, overlap.guideline
        fate = "left out; pin it to keep it" if overlap.leaves_out else "kept, since it is pinned"
        clash = f'{directive.place} says "{directive.text}", against {guideline.id}, "{guideline.line}"'
        yield Note(f"{clash}, which is {fate}", warning=True)


@dataclass(frozen=True)
class FittedPlaybook:
    """A playbook narrowed to one project.

    `foreign` has the guidelines that do not fit the repository. `overlaps` has those that the project's instruction
    files already state or contradict. `playbook` has what remains.
    """

    playbook: Playbook
    foreign: Sequence[Guideline] = ()
    overlaps: Sequence[Overlap] = ()

    def reasons(self) -> dict[str, str]:
        """Return why each guideline was left out, by id."""
        settled = {overlap.guideline.id: overlap.kind for overlap in self.overlaps if overlap.leaves_out}
        return {guideline.id: _OTHER_REPO for guideline in self.foreign} | settled

    def records(self) -> list[dict[str, str]]:
        foreign = [{"id": guideline.id, "text": guideline.line, "reason": _OTHER_REPO} for guideline in self.foreign]
        return foreign + [overlap.record() for overlap in self.overlaps]

    def notes(self) -> list[Note]:
        foreign = [Note(f"{len(self.foreign):,} guideline(s) do not fit --repo")] if self.foreign else []
        return [*foreign, *_notes_on(self.overlaps)]


def fit_to_project(playbook: Playbook, repo: str | Path | None = None, file: Path | None = None) -> FittedPlaybook:
    """Narrow a playbook to a repository, and compare it with the instructions that agents read there.

    `file` is the file that the guidelines will go into. Without it, the instruction files of `repo` are compared.
    """
    repository = None if repo is None else Repository.at(repo)
    narrowed = repository.narrowed(playbook) if repository else playbook
    fitting = {guideline.id for guideline in narrowed.guidelines}
    foreign = [guideline for guideline in playbook.active if guideline.id not in fitting]
    paths = [file] if file else repository.instruction_files if repository else []
    directives = [directive for path in paths if path.is_file() for directive in _read_directives(path)]
    fitted = FittedPlaybook(narrowed, foreign, [*_overlaps(narrowed.active, directives)])
    left_out = fitted.reasons()
    kept = [guideline for guideline in narrowed.guidelines if guideline.id not in left_out]
    return replace(fitted, playbook=replace(narrowed, guidelines=kept))
