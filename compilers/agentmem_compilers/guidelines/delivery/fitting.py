"""Narrowing a playbook to the guidelines that one project needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from agentmem_compilers.guidelines.delivery.instructions import Overlap, notes_on, overlaps, read_statements
from agentmem_compilers.guidelines.delivery.repository import OTHER_REPO, Repository
from agentmem_compilers.progress import Note
from agentmem_stores.guidelines.playbook import Playbook
from agentmem_stores.guidelines.records import Guideline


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
        return {guideline.id: OTHER_REPO for guideline in self.foreign} | settled

    def records(self) -> list[dict[str, str]]:
        foreign = [{"id": guideline.id, "text": guideline.line, "reason": OTHER_REPO} for guideline in self.foreign]
        return foreign + [overlap.record() for overlap in self.overlaps]

    def notes(self) -> list[Note]:
        foreign = [Note(f"{len(self.foreign):,} guideline(s) do not fit --repo")] if self.foreign else []
        return [*foreign, *notes_on(self.overlaps)]


def fit_to_project(playbook: Playbook, repo: str | Path | None = None, file: Path | None = None) -> FittedPlaybook:
    """Narrow a playbook to a repository, and compare it with the instructions that agents read there.

    `file` is the file that the guidelines will go into. Without it, the instruction files of `repo` are compared.
    """
    repository = None if repo is None else Repository.at(repo)
    narrowed = repository.narrowed(playbook) if repository else playbook
    fitting = {guideline.id for guideline in narrowed.guidelines}
    foreign = [guideline for guideline in playbook.active if guideline.id not in fitting]
    paths = [file] if file else repository.instruction_files if repository else []
    statements = [statement for path in paths if path.is_file() for statement in read_statements(path)]
    fitted = FittedPlaybook(narrowed, foreign, [*overlaps(narrowed.active, statements)])
    left_out = fitted.reasons()
    kept = [guideline for guideline in narrowed.guidelines if guideline.id not in left_out]
    return replace(fitted, playbook=replace(narrowed, guidelines=kept))
