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
    """`names` has the names of its folder and its remotes, since logs record either.

    `folder` is None if only a name is known.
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
            git.read(folder / ".git" / "config", encoding="utf-8")
        except (configparser.Error, UnicodeError) as error:
            raise InputError(f"--repo {place}: its git configuration cannot be read; give its name instead") from error
        urls = [git[section].get("url") or "" for section in git.sections() if section.startswith("remote ")]
        return cls(frozenset(filter(None, map(repo_name, [str(given), str(folder), *urls]))), folder)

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
