"""An export from end to end. The files are put in place only after they have been loaded and measured."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.models.request import DEFAULT_SYSTEM
from agentmem_compilers.models.runtime import Need, Runtime
from agentmem_compilers.models.settings import require_range
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.skill.source import require_models
from agentmem_compilers.workflows.exporting.destination import SYSTEM, Destination
from agentmem_compilers.workflows.exporting.settings import ExportSettings
from agentmem_stores.cache import CHECKPOINTS, Cache
from agentmem_stores.errors import GateError, InputError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_library import SkillLibrary, is_library, open_library

if TYPE_CHECKING:
    from agentmem_compilers.workflows.exporting.contents import Contents

_FAITHFUL = 0.9
_TO_DO = {
    "passages.jsonl": "look its passages up for each question",
    "facts.jsonl": "look its facts up for each question",
    "tools.json": "hold calls to its schemas",
}


def export_weights(settings: ExportSettings, progress: Progress = silent, *, check: bool = False) -> dict[str, Any]:
    """Export, and return the report that `--json` prints. Its `status` is written, unchanged, or with `check` stale."""
    require_range("--min-fidelity", settings.min_fidelity, 0, 1)
    source, out = find_artifact(settings.source, progress), settings.out
    if out.resolve().is_relative_to(source.resolve()):
        raise InputError(f"--out {out} lies inside {source}; choose another place")
    destination = Destination(out, settings.format == "gguf" and out.suffix.lower() == ".gguf")
    with ExitStack() as stack:
        runtime = stack.enter_context(Runtime(settings.models, progress))
        if is_library(source):
            state, make = _skill(open_library(source).require_sound(), runtime, settings)
        else:
            state, make = _facts(stack.enter_context(FactStore(source)), runtime, settings)
        inputs = content_hash(state, settings.format, settings.recipe, settings.max_bytes)
        if destination.is_current(inputs) and (check or not settings.force):
            _require_fidelity(report := destination.report(), settings)
            return report | {"path": out, "status": "unchanged"}
        if check:
            return {"path": out, "status": "stale"}
        destination.require_free(settings.force)
        return _write(make, runtime, destination, inputs, settings) | {"path": out, "status": "written"}


def _skill(
    library: SkillLibrary, runtime: Runtime, settings: ExportSettings
) -> tuple[object, Callable[[], "Contents"]]:
    """Return the state that the export depends on, and a function that makes its contents."""
    name = settings.skill or (library.names[0] if len(library.names) == 1 else "")
    if name not in library.skills:
        raise InputError(f"--skill must be one of those in {library.path}: {', '.join(library.names[:20])}")
    if not library.skills[name].lora and library.source(name) is None:
        raise InputError(f"an adapter is trained from a skill's source, and {library.path} lacks that of {name}")
    require_models(library, runtime)

    def make() -> "Contents":
        from agentmem_compilers.workflows.exporting.contents import skill_contents

        return skill_contents(library, name, runtime, settings)

    return library.skills[name].checksum, make


def _facts(store: FactStore, runtime: Runtime, settings: ExportSettings) -> tuple[object, Callable[[], "Contents"]]:
    with store.reading():
        if settings.skill or not store.version or not (model := store.model()):
            raise InputError(f"{store.path} has no {'skills' if settings.skill else 'adapter; run consolidate first'}")
        now = store.now()
        state = [
            store.rounds()[-1].checksum,
            [(entry.key, entry.place) for entry in store.entries() if entry.holds_at(now)],
        ]
    runtime.add_need(Need("model", *model, store.path))

    def make() -> "Contents":
        from agentmem_compilers.workflows.exporting.contents import fact_contents

        return fact_contents(store, runtime)

    return state, make


def _write(
    make: Callable[[], "Contents"], runtime: Runtime, destination: Destination, inputs: str, settings: ExportSettings
) -> dict[str, Any]:
    model, progress = runtime.files("model"), runtime.progress
    from agentmem_compilers.workflows.exporting.measuring import measure, reference_of
    from agentmem_compilers.workflows.exporting.writing import gguf_layout, loaded, write_files

    if settings.format == "gguf":
        gguf_layout(model, settings)  # an unknown architecture is refused before any training
    contents = make()
    reference = reference_of(runtime.decoder, contents)
    runtime.close()  # frees the device's memory for loading the written files
    with destination.staging() as folder:
        write_files(folder, contents, model, settings, progress)
        with loaded(folder, contents, model, settings) as decoder:
            written = measure(decoder, contents, reference)
        report = {"format": settings.format, "model": vars(model.identity), **contents.report, "written": written}
        _require_fidelity(report, settings)
        report = destination.commit(folder, report | {"inputs": inputs})
    for key in contents.checkpoints:
        Cache(CHECKPOINTS).remove(key)
    for remark in _remarks(contents, report, destination):
        progress(Note(remark, warning=True))
    return report


def _require_fidelity(report: dict[str, Any], settings: ExportSettings) -> None:
    if (lowest := min(report.get("fidelity", 1), report["written"]["fidelity"])) < (settings.min_fidelity or 0):
        raise GateError(f"fidelity {lowest:.3f} is under --min-fidelity {settings.min_fidelity}; nothing was written")


def _remarks(contents: "Contents", report: dict[str, Any], destination: Destination) -> list[str]:
    """List warnings about what the exported weights alone do not contain."""
    remarks = [
        f"{destination.path(name)} is no part of the weights; {_TO_DO[name]}"
        for name in _TO_DO
        if name in contents.texts
    ]
    if contents.texts[SYSTEM] != DEFAULT_SYSTEM:
        remarks.append(f"part of the skill stays text; send {destination.path(SYSTEM)} as the system message")
    if report.get("scoped_facts"):
        remarks.append(f"{report['scoped_facts']:,} fact(s) with a scope were left out")
    if report["written"]["fidelity"] < _FAITHFUL:
        remarks.append(f"the written files keep only {report['written']['fidelity']:.2f} of the adapter's effect")
    return remarks
