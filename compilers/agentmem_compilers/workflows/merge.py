"""`merge`: joining document stores or guideline stores, the two kinds that can be built in parts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from agentmem_compilers.guidelines.job import ExtractGuidelines
from agentmem_compilers.jobs.build import Build, BuildContext, Staleness
from agentmem_compilers.jobs.flags import Flag, PathLike, Paths, as_paths
from agentmem_compilers.jobs.options import MirrorOptions
from agentmem_compilers.progress import Note
from agentmem_stores.artifact_kinds import DOCUMENT_STORE
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines import KIND as GUIDELINE_STORE

if TYPE_CHECKING:
    from agentmem_compilers.guidelines.build import ExtractResult
    from agentmem_stores.collection.merging import MergeChanges


@dataclass(frozen=True)
class MergeResult:
    """What a merge does. `stale` means that the output was out of date before it."""

    kind: str
    counts: dict[str, int]
    stale: bool

    def record(self) -> dict[str, object]:
        return {"kind": self.kind, **self.counts}

    def counted(self) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in self.counts.items())


@dataclass(frozen=True)
class MergePlan:
    """`rehearse` gives the result that `write` would give, and changes nothing."""

    rehearse: Callable[[], MergeResult]
    write: Callable[[], MergeResult]

    def staleness(self) -> Staleness:
        result = self.rehearse()
        return Staleness(result.stale and result.counted(), result.record() | {"stale": result.stale})


@dataclass(frozen=True, kw_only=True)
class Merge(MirrorOptions, Build[MergePlan, MergeResult]):
    """`prune` needs `force` to erase more than half of the output."""

    example = "agentmem merge shard-1 shard-2 shard-3 --out docs"

    stores: Annotated[Paths, Flag("Document stores, or guideline stores.", "STORE...", is_argument=True)] = field(
        kw_only=False
    )
    out: Annotated[PathLike, Flag("The store to create or add to.")]
    prune: Annotated[bool, Flag("Erase from it what none of these has.")] = False
    restore: Annotated[bool, Flag("Add documents again that were forgotten.")] = False

    @property
    def target(self) -> Path:
        return Path(self.out)

    def plan(self, context: BuildContext) -> MergePlan:
        from agentmem_compilers.models.hub import find_artifact
        from agentmem_stores.collection.database import DATABASE

        stores = [find_artifact(store, context.progress) for store in as_paths(self.stores)]
        context.read.extend(store / DATABASE for store in stores)
        if _common_kind(stores) == GUIDELINE_STORE:
            return self._plan_guidelines(stores, context)
        return self._plan_documents(stores, context)

    def run(self, plan: MergePlan, context: BuildContext) -> MergeResult:
        return plan.write()

    def summary(self, result: MergeResult) -> Iterator[str]:
        yield f"{self.out}: {result.counted()}"

    def _plan_guidelines(self, stores: list[Path], context: BuildContext) -> MergePlan:
        """A guideline store is merged by extracting from it, as if it were a log."""

        def result_of(extracted: "ExtractResult") -> MergeResult:
            names = ("guidelines", "added", "new_episodes", "retracted")
            return MergeResult(GUIDELINE_STORE, {name: getattr(extracted, name) for name in names}, extracted.stale)

        plan = ExtractGuidelines(stores, out=self.out, no_model=True, prune=self.prune, force=self.force).plan(context)
        return MergePlan(lambda: result_of(plan.rehearse()), lambda: result_of(plan.update_store()))

    def _plan_documents(self, stores: list[Path], context: BuildContext) -> MergePlan:
        from agentmem_stores.collection.merging import DocumentMerge, open_parts
        from agentmem_stores.collection.tombstones import held_back

        def result_of(changes: "MergeChanges") -> MergeResult:
            return MergeResult(DOCUMENT_STORE, changes.counts(), changes.is_change)

        self.mirror.require_compatible(prune=self.prune)
        parts = context.stack.enter_context(open_parts(stores, self.target))
        mirror = self.mirror.for_check() if self.check else self.mirror
        merge = DocumentMerge(parts, self.target, mirror, prune=self.prune, force=self.force, restore=self.restore)
        planned = merge.compare()
        if planned.forgotten:
            context.progress(Note(held_back(planned.forgotten), warning=True))
        waiting = Note(f"waiting for another writer of {self.target}")
        return MergePlan(
            lambda: result_of(planned), lambda: result_of(merge.write(planned, lambda: context.progress(waiting)))
        )


def _common_kind(stores: Sequence[Path]) -> str:
    from agentmem_stores.collection.database import store_kind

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
