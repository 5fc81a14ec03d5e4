"""What a build would change in a store. Every input is read and checked here, before a model loads."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from agentmem_compilers.documents import KIND
from agentmem_compilers.documents.naming import file_id, origin_of, portable
from agentmem_compilers.documents.settings import EncodeSettings
from agentmem_compilers.models.locate import require_same_model
from agentmem_compilers.progress import Note, Progress, Step, report_skipped, silent
from agentmem_stores.collection.checking import require_shards
from agentmem_stores.collection.database import DATABASE, sqlite_errors
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import Record
from agentmem_stores.collection.spool import Spool
from agentmem_stores.collection.writing import require_vacant
from agentmem_stores.errors import AgentmemError, ArtifactError, InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_library import READER
from agentmem_stores.sources.documents import DOCUMENT_SUFFIXES, SourceDocument, read_documents
from agentmem_stores.sources.findings import Findings
from agentmem_stores.sources.folders import list_files
from agentmem_stores.sources.records import Records
from agentmem_stores.sources.text import STDIN, display_name

_NAMES_SHOWN = 20


@dataclass
class EncodingPlan:
    """The difference between the inputs and the store.

    `generation` is the store's at the time of the comparison, or None if there was no store. `conflict` is the reason
    why the store must be encoded anew, which needs `force`. `shifted` counts unchanged documents whose source line or
    name is new, and `prunable` the stored documents that `prune` could remove.
    """

    settings: EncodeSettings
    spool: Spool
    generation: int | None = None
    conflict: AgentmemError | None = None
    read: list[Path] = field(default_factory=list)
    added: int = 0
    updated: int = 0
    unchanged: int = 0
    shifted: int = 0
    removed: list[str] = field(default_factory=list)
    prunable: int = 0
    chunks: int = 0
    skipped: list[str] = field(default_factory=list)

    @property
    def rebuilds(self) -> bool:
        """Whether everything is encoded anew. With `prune` and no conflict, `force` only confirms the removal."""
        return self.generation is not None and self.settings.force and bool(self.conflict or not self.settings.prune)

    @property
    def is_stale(self) -> bool:
        return bool(self.added or self.updated or self.shifted or self.removed or self.conflict or self.rebuilds)


@contextmanager
def plan_encoding(
    settings: EncodeSettings, progress: Progress = silent, stdin: bytes | None = None, outputs: tuple[Path, ...] = ()
) -> Iterator[EncodingPlan]:
    """Compare the inputs with the store.

    `stdin` has the bytes of `-`, if they were read already. The files in `outputs` are never taken for documents.
    """
    with ExitStack() as stack:
        plan = EncodingPlan(settings, stack.enter_context(closing(Spool())))
        stack.enter_context(sqlite_errors(settings.out))
        store = None
        if (settings.out / DATABASE).exists():
            store = stack.enter_context(Collection(settings.out, KIND))
            plan.generation, plan.conflict = store.database.generation, _conflict(store, settings)
            plan.chunks = store.chunk_count()
        elif (settings.out / READER).exists():
            raise InputError(f"--out {settings.out} is a skill library; choose another folder")
        else:
            require_vacant(settings.out)
        _Comparison(plan, store, progress).run(stdin, outputs)
        yield plan


def _conflict(store: Collection, settings: EncodeSettings) -> AgentmemError | None:
    given = settings.models.encoder
    try:
        require_same_model(store.path, "encoder", store.space.encoder, given, store.space.location)
        require_shards(store)
    except ArtifactError as error:
        return error
    for flag, chosen, stored in (
        ("--chunk-tokens", settings.chunk_tokens, store.database.setting("chunk_tokens", int)),
        ("--query-prompt", settings.query_prompt, store.space.query_prompt),
        ("--document-prompt", settings.document_prompt, store.space.document_prompt),
    ):
        if chosen not in (None, stored):
            return ArtifactError(f"{store.path} was made with {flag} {stored!r}; --force encodes it anew")
    return None


class _Comparison:
    def __init__(self, plan: EncodingPlan, store: Collection | None, progress: Progress) -> None:
        self._plan, self._settings, self._store, self._progress = plan, plan.settings, store, progress
        self._skipped_any = False
        self._taken_over, self._first_taken_over = 0, ""

    def run(self, stdin: bytes | None, outputs: tuple[Path, ...]) -> None:
        plan, settings = self._plan, self._settings
        listing = list_files(settings.paths, DOCUMENT_SUFFIXES, [settings.out, *outputs], DATABASE)
        plan.read = [*listing.folders, *(path for path, _ in listing.files if path != STDIN)]
        if passed := [str(path) for path in listing.passed_over]:
            more = f" and {len(passed) - _NAMES_SHOWN} more" if passed[_NAMES_SHOWN:] else ""
            self._warn(f"not a kind of document, so not read: {', '.join(passed[:_NAMES_SHOWN])}{more}")
            plan.skipped += [f"{path}: not a kind of document" for path in passed]
        for done, (path, name) in enumerate(listing.files):
            self._progress(Step("reading files", done, len(listing.files)))
            self._read(path, portable(name), stdin if path == STDIN else None)
        self._progress(Step("reading files", len(listing.files), len(listing.files)))
        if not plan.added + plan.updated + plan.unchanged:
            raise InputError(f"no document with readable text in {', '.join(map(display_name, settings.paths))}")
        if self._taken_over:
            self._warn(f"{self._taken_over} record(s) replace another file's of the same id: {self._first_taken_over}")
        if self._store:
            self._find_gone(self._store)

    def _read(self, path: Path, name: str, data: bytes | None) -> None:
        settings, findings, origin = self._settings, Findings(), origin_of(path, self._settings.out)
        try:
            for document in read_documents(
                path, findings, encoding=settings.encoding, skip_bad=settings.skip_bad, data=data
            ):
                place = display_name(path) + (f":{document.line}" if document.line else "")
                try:
                    self._compare(
                        self._record(document, path, name, origin, place), document, portable(place), findings
                    )
                except InputError as error:
                    if not settings.skip_bad:
                        raise
                    findings.skipped.append(str(error))
        except InputError as error:
            if not settings.skip_bad:
                raise
            findings.skipped.append(str(error))
        self._skipped_any |= bool(findings.skipped)
        self._plan.skipped += findings.skipped + findings.warnings
        report_skipped(Records(skipped=findings.skipped, notes=findings.notes), self._progress)
        for text in findings.warnings:
            self._warn(text)

    def _record(self, document: SourceDocument, path: Path, name: str, origin: str, place: str) -> Record:
        given = self._settings.scope
        if given and document.scope not in ("", given):
            raise InputError(f"{place}: field scope is {document.scope!r}, but --scope is {given!r}")
        scope = given or document.scope
        hash = content_hash(document.hash, scope)
        if document.line is None and path != STDIN:
            id = file_id(path, name, origin, scope, hash, self._settings.out, self._plan.spool, self._store)
            source = id.removeprefix(f"{scope}/") if scope else id
        else:
            id, source = document.id or hash[:16], f"{name}:{document.line}" if document.line else name
        return Record(id, hash, document.title, scope, document.metadata, source, origin)

    def _compare(self, record: Record, document: SourceDocument, place: str, findings: Findings) -> None:
        plan = self._plan
        if first := plan.spool.seen(record.id):
            if document.id or first[1] != record.hash:
                raise InputError(f"{place}: the id {record.id!r} is also that of {first[0]}; ids must differ")
            findings.notes.append(f"{place} repeats {first[0]}, and is stored once")
            return
        stored = self._store.record(record.id) if self._store else None
        if stored and stored.scope != record.scope:
            change = f"the id {record.id!r} is stored with the scope {stored.scope!r}, not {record.scope!r}"
            if self._settings.scope or not record.origin or stored.origin != record.origin:
                raise InputError(f"{place}: {change}; give it another id, or forget the stored one")
            self._warn(f"{place}: {change}; it moves to the new scope")
        if stored and stored.hash == record.hash and not plan.rebuilds:
            plan.unchanged += 1
            plan.shifted += stored.source != record.source and bool(record.origin)
            if record.origin and (stored.source, stored.origin) != (record.source, record.origin):
                plan.spool.move(record)
        elif (sections := document.sections()) and any(section.text.strip() for section in sections):
            plan.spool.add(record, sections)
            plan.added, plan.updated = plan.added + (not stored), plan.updated + bool(stored)
            if stored and document.id and stored.origin != record.origin and stored.hash != record.hash:
                self._taken_over += 1
                self._first_taken_over = self._first_taken_over or f"first {record.id!r}, from {stored.source}"
        else:
            findings.warnings.append(f"{place} has no readable text")
            return
        plan.spool.see(record, place)

    def _find_gone(self, store: Collection) -> None:
        plan, settings = self._plan, self._settings
        roots = [origin_of(path, settings.out) for path in settings.paths if path != STDIN]
        folders = tuple(f"{root}/" for root in roots)
        gone = []
        for id, scope, origin in store.record_origins():
            if settings.scope in (None, scope):
                plan.prunable += 1
                if not plan.spool.seen(id) and (settings.prune or origin in roots or origin.startswith(folders)):
                    gone.append(id)
        if settings.prune and not self._skipped_any:
            plan.removed = gone
        elif gone:  # if input was skipped, these documents may be in the skipped part
            remedy = "nothing is pruned while input is skipped" if settings.prune else "--prune removes them"
            self._warn(f"{len(gone)} stored document(s) are no longer in these sources, and stay; {remedy}")

    def _warn(self, text: str) -> None:
        self._progress(Note(text, warning=True))
