"""agentmem export"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from agentmem_cli.building import answer_check
from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.guideline_options import Repo
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.jobs.build import Staleness
from agentmem_compilers.jobs.extras import require_extra
from agentmem_compilers.progress import Note
from agentmem_stores.errors import InputError
from agentmem_stores.sources.text import STDIN
from agentmem_stores.staleness import stale_reason

if TYPE_CHECKING:
    from agentmem_compilers.workflows.exporting.settings import ExportSettings

EXAMPLE = (
    "agentmem export lib --skill support --format gguf --out support.gguf\n"
    "agentmem export facts --format peft --out adapter\n"
    "agentmem export rules --format markdown --out AGENTS.md --repo ."
)
USUAL = ("--format", "--out", "--skill", "--repo", "--check")


@with_groups
def command(
    *,
    store: Annotated[Path, Argument(help="A skill library, a fact store or a guideline store.")],
    format: Annotated[str, flag("--format", "peft, gguf or merged. Guidelines: json, markdown, ace, skill.")] = "json",
    out: Annotated[Path | None, flag("--out", "A file or a folder. Markdown replaces only its section.")] = None,
    skill: Annotated[str | None, flag("--skill", "Which skill of the library.")] = None,
    min_fidelity: Annotated[float | None, flag("--min-fidelity", "Exit 3 and write no adapter below this.")] = None,
    max_bytes: Annotated[int | None, flag("--max-bytes", "Room for the adapter. Default: enough for rank 8.")] = None,
    steps: Annotated[int | None, flag("--steps", "Training steps. Default: by device.")] = None,
    batch_size: Annotated[int | None, flag("--batch-size", "Prompts a step; lower it if memory runs out.")] = None,
    max_prompts: Annotated[int | None, flag("--max-prompts", "Prompts to use or write.")] = None,
    reply_tokens: Annotated[int | None, flag("--reply-tokens", "Longest reply to train on.")] = None,
    min_tasks: Annotated[int, flag("--min-tasks", "Only guidelines with this many tasks, and pinned ones.")] = 0,
    repo: Repo = None,
    everything: Annotated[bool, flag("--all", "Also the held and rejected, and quotes. Not for sharing.")] = False,
    check: Annotated[bool, flag("--check", "Write nothing; exit 3 if --out is stale.")] = False,
    force: Annotated[bool, flag("--force", "Write an adapter again even if nothing changed.")] = False,
    common: Common,
) -> None:
    """Write a skill or a fact store as an adapter, or guidelines as text."""
    from agentmem_compilers.workflows.exporting.settings import FORMATS, ExportSettings
    from agentmem_stores.skill_library import is_library

    if format not in FORMATS and not is_library(store):
        _export_guidelines(store, format, out, min_tasks, repo, everything, check, common)
        return
    if repo is not None:
        raise InputError("--repo picks among guidelines; a skill or a fact store is exported whole")
    if out is None or out == STDIN:
        raise InputError(f"give --format ({', '.join(FORMATS)}) and --out, the place for the adapter")
    settings = ExportSettings(
        source=store,
        out=out,
        format=format,
        skill=skill,
        force=force,
        min_fidelity=min_fidelity,
        max_bytes=max_bytes,
        steps=steps,
        batch_size=batch_size,
        max_prompts=max_prompts,
        reply_tokens=reply_tokens,
        seed=common.seed,
        models=common.models,
    )
    _export_weights(settings, check, common)


def _export_weights(settings: "ExportSettings", check: bool, common: Common) -> None:
    from agentmem_compilers.workflows.exporting.export import export_weights

    if settings.format == "gguf":
        require_extra("gguf")
    with Reporter(common.quiet) as reporter:
        report = export_weights(settings, reporter, check=check)
        if check:
            is_stale = report["status"] == "stale"
            answer_check(settings.out, Staleness(is_stale and stale_reason(settings.out), report), common, reporter)
            return
        if common.json:
            emit_json(report)
        written = report["written"]
        figures = [f"the files keep {written['fidelity']:.3f} of the adapter's effect on {written['prompts']} prompts"]
        if "skill" in report:
            figures.insert(
                0, f"held-out fidelity {report['fidelity']:.2f} (the skill's: {report['skill_fidelity']:.2f})"
            )
        elif written["answered"] is not None:
            figures.append(f"they answer {written['answered']} of {written['asked']} questions on trained facts")
        reporter(Note(f"{settings.out}: {report['status']}; {'; '.join(figures)}"))


def _export_guidelines(
    store: Path,
    format: str,
    out: Path | None,
    min_tasks: int,
    repo: str | None,
    everything: bool,
    check: bool,
    common: Common,
) -> None:
    from agentmem_compilers.guidelines.delivery.export import export_files, export_text, exported, write_export
    from agentmem_compilers.guidelines.delivery.fitting import fit_to_project
    from agentmem_compilers.guidelines.screening import waiting_notes
    from agentmem_stores.guidelines.playbook import open_playbook

    fitted = fit_to_project(open_playbook(store), repo, out if format == "markdown" and out != STDIN else None)
    playbook, reporter = fitted.playbook, Reporter(common.quiet)
    held = 0 if everything else len(playbook.held)
    for note in [*fitted.notes(), *waiting_notes(held, store)]:
        reporter(note)
    guidelines = exported(playbook, format, min_tasks=min_tasks, everything=everything)
    for warning in [*playbook.warnings, *[f"{store} has no guideline to export"] * (not guidelines)]:
        reporter(Note(warning, warning=True))
    if format in ("markdown", "skill") and (withheld := playbook.withheld()):
        reporter(Note(f"{len(withheld):,} guideline(s) were left out as harmful or outweighed in a conflict"))
    if out is None or out == STDIN:
        if check:
            raise InputError("--check needs --out, the export to compare with")
        text = export_text(guidelines, format, everything=everything)
        if common.json and format != "json":
            emit_json({"text": text, "guidelines": len(guidelines), "held": held, "fitting": fitted.records()})
        else:
            emit(text, end="")
        return
    if out.resolve().parent == store.resolve() and out.name in ("store.sqlite", "review.yaml", "index"):
        raise InputError(f"--out {out} is one of the store's own files")
    files = export_files(guidelines, format, out, everything=everything)
    fields = {"path": out, "guidelines": len(guidelines), "held": held}
    fields |= {"changed": list(files), "fitting": fitted.records()}
    if check:
        answer_check(out, Staleness(files and f"{next(iter(files))} would change", fields), common, reporter)
        return
    write_export(files)
    if common.json:
        emit_json(fields)
    reporter(Note(f"{out}: {len(guidelines):,} guidelines" + ", up to date" * (not files)))
