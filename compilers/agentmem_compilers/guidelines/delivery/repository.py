"""Which guidelines fit a repository: those learned in it, and those that its files show to apply."""

import configparser
from dataclasses import dataclass, replace
from pathlib import Path

from agentmem_compilers.guidelines.mining.calls import is_editing_tool
from agentmem_compilers.guidelines.tooling import MARKERS, programs_in, sides_of
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.playbook import Playbook
from agentmem_stores.guidelines.records import MINED, PLAYBOOK, REVIEW, Guideline
from agentmem_stores.sources.trajectories.repos import repo_name

_INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md")
OTHER_REPO = "repo"
"""The reason given for a guideline that does not fit."""


@dataclass(frozen=True)
class Repository:
    """`names` are its folder's and its remotes', since logs record either. With no `folder`, only a name is known."""

    names: frozenset[str]
    folder: Path | None = None

    @classmethod
    def at(cls, place: str | Path) -> "Repository":
        """From a folder in a working tree, a URL, `owner/name` or a name."""
        if not (given := Path(place).resolve()).is_dir():
            if isinstance(place, Path) or place.startswith((".", "/", "~")) or not repo_name(place):
                raise InputError(f"--repo {place}: there is no such folder; give a working tree, a URL or a name")
            return cls(frozenset([repo_name(place)]))
        folder = next((parent for parent in (given, *given.parents) if (parent / ".git").exists()), given)
        git = configparser.ConfigParser(strict=False, interpolation=None, allow_no_value=True)
        try:
            git.read(folder / ".git" / "config", encoding="utf-8")
        except (configparser.Error, UnicodeError) as error:
            raise InputError(f"--repo {place}: its git configuration cannot be read; give its name instead") from error
        urls = [git[section].get("url") or "" for section in git.sections() if section.startswith("remote ")]
        return cls(frozenset(filter(None, map(repo_name, [str(given), str(folder), *urls]))), folder)

    def fits(self, guideline: Guideline) -> bool:
        """What one other repository taught is taken to be that one's custom."""
        if guideline.pinned or guideline.origin in (REVIEW, PLAYBOOK) or self.names.intersection(guideline.repos):
            return True
        if guideline.origin == MINED and is_editing_tool(guideline.topic):  # the agent's own tools go where it goes
            return True
        programs = programs_in(sides_of(guideline.line)[0])
        if len(guideline.repos) == 1 or (self.folder and not all(map(self._uses, programs))):
            return False
        return bool(guideline.repos or (programs and self.folder))

    def narrowed(self, playbook: Playbook) -> Playbook:
        """Conflicts are then settled among what is left, so each repository keeps its own side of one."""
        return replace(playbook, guidelines=[*filter(self.fits, playbook.guidelines)])

    @property
    def instruction_files(self) -> list[Path]:
        return [self.folder / name for name in _INSTRUCTION_FILES] if self.folder else []

    def _uses(self, program: str) -> bool:
        """The file that shows it may lie one folder down, as `web/package.json` does."""
        patterns = (prefix + marker for marker in MARKERS[program] for prefix in ("", "*/"))
        return self.folder is not None and any(any(self.folder.glob(pattern)) for pattern in patterns)
