"""Merging document stores or guideline stores, the two kinds that can be built in parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agentmem_compilers.documents import KIND as DOCUMENT_STORE
from agentmem_compilers.guidelines.build import extract_guidelines
from agentmem_compilers.guidelines.settings import ExtractSettings
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.collection.database import DATABASE, store_kind
from agentmem_stores.collection.merging import MergeSettings, merge_documents
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines import KIND as GUIDELINE_STORE
from agentmem_stores.mirroring import Mirror


@dataclass(frozen=True)
class MergeResult:
    """What a merge did. `stale` means that the output was out of date before it."""

    kind: str
    counts: dict[str, int]
    stale: bool
    read: list[Path]


def merge_stores(
    stores: Sequence[Path],
    out: Path,
    progress: Progress = silent,
    *,
    prune: bool = False,
    force: bool = False,
    dry_run: bool = False,
    restore: bool = False,
    mirror: Mirror | None = None,
) -> MergeResult:
    """Bring `out` up to date with all of `stores`. `prune` needs `force` to erase more than half of `out`."""
    kind, read = _common_kind(stores), [store / DATABASE for store in stores]
    if kind == GUIDELINE_STORE:
        settings = ExtractSettings(logs=stores, out=out, no_model=True, prune=prune, force=force and not dry_run)
        result = extract_guidelines(settings, progress, dry_run=dry_run)
        names = ("guidelines", "added", "new_episodes", "retracted")
        return MergeResult(kind, {name: getattr(result, name) for name in names}, result.stale, read)
    waiting = Note(f"waiting for another writer of {out}")
    merged = merge_documents(
        stores,
        out,
        MergeSettings(prune=prune, force=force, restore=restore, mirror=mirror or Mirror()),
        dry_run=dry_run,
        on_wait=lambda: progress(waiting),
        warn=lambda text: progress(Note(text, warning=True)),
    )
    return MergeResult(kind, vars(merged), merged.is_change, read)


def _common_kind(stores: Sequence[Path]) -> str:
    kinds: dict[str, Path] = {}
    for store in stores:
        if (kind := store_kind(store)) not in (DOCUMENT_STORE, GUIDELINE_STORE):
            raise InputError(
                f"{store} is {f'a {kind}' if kind else 'no store'}; only document or guideline stores merge"
            )
        kinds.setdefault(kind, store)
    if len(kinds) != 1:
        raise InputError("give stores of one kind" + "".join(f"; {path} is a {kind}" for kind, path in kinds.items()))
    return next(iter(kinds))
