"""Exporting a guideline store: choosing what fits, and printing it or writing only the files that change."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentmem_compilers.guidelines.delivery.deliverer import waiting_notes
from agentmem_compilers.guidelines.delivery.export import export_files, export_text, exported, write_export
from agentmem_compilers.guidelines.delivery.project import fit_to_project
from agentmem_compilers.guidelines.usage import GuidelineUsage
from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.jobs.flags import as_name
from agentmem_compilers.progress import Note, Progress
from agentmem_compilers.workflows.exporting.options import Exported, ExportOptions
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.playbook import open_playbook
from agentmem_stores.guidelines.records import Guideline

_OWN_FILES = ("store.sqlite", "review.yaml", "index")


@dataclass(frozen=True)
class GuidelineTextPlan:
    """`files` has the new content of each file that is out of date. `fitting` says what --repo left out, and why."""

    job: ExportOptions
    guidelines: list[Guideline]
    held: int
    fitting: list[dict[str, Any]]
    files: dict[Path, bytes | None]

    def staleness(self) -> Staleness:
        if self.job.goes_to_stdout:
            raise InputError("--check needs --out, the export to compare with")
        return Staleness(self.files and f"{next(iter(self.files))} would change", self._record())

    def export(self, progress: Progress) -> Exported:
        job = self.job
        if job.goes_to_stdout:
            text = export_text(self.guidelines, job.format, everything=job.all_)
            record = {"text": text, "guidelines": len(self.guidelines), "held": self.held, "fitting": self.fitting}
            return Exported(json.loads(text) if job.format == "json" else record, text)
        write_export(self.files)
        written = f"{job.target}: {len(self.guidelines):,} guidelines"
        progress(Note(written if self.files else f"{written}, up to date"))
        return Exported(self._record())

    def _record(self) -> dict[str, object]:
        return {
            "path": self.job.target,
            "guidelines": len(self.guidelines),
            "held": self.held,
            "changed": list(self.files),
            "fitting": self.fitting,
        }


def plan_guideline_text(job: ExportOptions, context: BuildContext) -> GuidelineTextPlan:
    store, out, progress = Path(job.store), job.target, context.progress
    instructions = out if job.format == "markdown" and not job.goes_to_stdout else None
    fitted = fit_to_project(open_playbook(store), as_name(job.repo), instructions)
    context.read.extend(filter(Path.is_file, GuidelineUsage(guidelines=store).watched_files()))
    playbook = fitted.playbook
    held = 0 if job.all_ else len(playbook.held)
    for note in [*fitted.notes(), *waiting_notes(held, store)]:
        progress(note)
    guidelines = exported(playbook, job.format, min_tasks=job.min_tasks, everything=job.all_)
    for warning in playbook.warnings:
        progress(Note(warning, warning=True))
    if not guidelines:
        progress(Note(f"{store} has no guideline to export", warning=True))
    if job.format in ("markdown", "skill") and (withheld := playbook.withheld()):
        progress(Note(f"{len(withheld):,} guideline(s) were left out as harmful or outweighed in a conflict"))
    if out.resolve().parent == store.resolve() and out.name in _OWN_FILES:
        raise InputError(f"--out {out} is one of the store's own files")
    files = {} if job.goes_to_stdout else export_files(guidelines, job.format, out, everything=job.all_)
    return GuidelineTextPlan(job, guidelines, held, fitted.records(), files)
