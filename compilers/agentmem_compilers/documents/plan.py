"""What a build would change in a store. Every input is read and checked here, before a model loads."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from agentmem_compilers.documents import KIND
from agentmem_compilers.documents.naming import file_id
from agentmem_compilers.documents.settings import EncodeSettings
from agentmem_compilers.documents.succession import former_ids, rotated_out
from agentmem_compilers.models.locate import require_same_model
from agentmem_compilers.progress import Note, Progress, Step, report_skipped, silent
from agentmem_stores.collection.chats import conversation_ids
from agentmem_stores.collection.checking import require_shards
from agentmem_stores.collection.database import DATABASE, sqlite_errors
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import Record
from agentmem_stores.collection.spool import Spool
from agentmem_stores.collection.tombstones import (
    exchange_mark,
    forgotten_beginning,
    forgotten_marks,
    held_back,
    mark_of,
    stored_exchanges,
)
from agentmem_stores.collection.writing import require_vacant
from agentmem_stores.errors import AgentmemError, ArtifactError, InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.mirroring import MostlyMissingError, origin_of, portable, require_most_kept
from agentmem_stores.skill_library import READER
from agentmem_stores.sources.documents import DOCUMENT_SUFFIXES, SourceDocument, read_documents
from agentmem_stores.sources.findings import Findings
from agentmem_stores.sources.folders import list_files
from agentmem_stores.sources.records import Records
from agentmem_stores.sources.sections import Section
from agentmem_stores.sources.text import STDIN, display_name

_NAMES_SHOWN = 20


@dataclass
class EncodingPlan:
    """The difference between the inputs and the store.

    `generation` is the store's at the time of the comparison, or None if there was no store. `conflict` is the reason
    why the store must be encoded anew, which needs `force`. `shifted` counts unchanged documents whose source line or
    name is new. `refusal` says why the documents that have left the sources are too many to remove. `replaced` has the
    ids of stored documents that now have another owner, and whose old copy is erased.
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
    replaced: list[str] = field(default_factory=list)
    has_chats: bool = False
    refusal: MostlyMissingError | None = None
    chunks: int = 0
    skipped: list[str] = field(default_factory=list)

    @property
    def rebuilds(self) -> bool:
        """Whether everything is encoded anew. With `prune` and no conflict, `force` only confirms the removal."""
        return self.generation is not None and self.settings.force and bool(self.conflict or not self.settings.prune)

    @property
    def erased(self) -> list[str]:
        return [*self.removed, *self.replaced]

    @property
    def is_stale(self) -> bool:
        has_changes = bool(self.added or self.updated or self.shifted or self.erased)
        return has_changes or bool(self.conflict or self.refusal or self.rebuilds)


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
        # These have the origins of the files that were read, and of those in which a record names its scope.
        self._read_whole, self._read_in_part, self._naming_owners = set[str](), set[str](), set[str]()
        self._given, self._out = set(plan.settings.paths), plan.settings.out.resolve()
        self._forgotten = forgotten_marks(store.database) if store else set()
        self._held_back: list[str] = []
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
            self._read(path, portable(name), self._origin(path, name), stdin if path == STDIN else None)
        self._progress(Step("reading files", len(listing.files), len(listing.files)))
        if self._store:
            try:
                plan.removed = self._gone(self._store)
            except MostlyMissingError as error:
                plan.refusal = error
        is_emptied = plan.refusal or (plan.removed and settings.mirror.drop_missing)
        if not (plan.added + plan.updated + plan.unchanged or is_emptied or self._held_back):
            raise InputError(f"no document with readable text in {', '.join(map(display_name, settings.paths))}")
        if self._held_back:
            self._warn(held_back(self._held_back))
        if self._taken_over:
            self._warn(f"{self._taken_over} record(s) replace another file's of the same id: {self._first_taken_over}")

    def _origin(self, path: Path, name: str) -> str:
        """A file that a folder reaches through a link counts as part of that folder, so that it can leave it."""
        if path in self._given or (folder := path.parents[name.count("/")]) not in self._given:
            return origin_of(path, self._settings.out)
        if (root := origin_of(folder, self._settings.out)).split("/")[-1] in (".", ".."):
            return origin_of(path, self._settings.out)  # the folder holds the store, so the way there is shorter
        return f"{root}/{portable(name)}"

    def _read(self, path: Path, name: str, origin: str, data: bytes | None) -> None:
        settings, findings = self._settings, Findings()
        try:
            for document in read_documents(
                path, findings, encoding=settings.encoding, skip_bad=settings.skip_bad, data=data, scope=settings.scope
            ):
                if document.scope:
                    self._naming_owners.add(origin)
                place = display_name(path) + (f":{document.line}" if document.line else "")
                try:
                    self._compare(self._record(document, path, name, origin), document, portable(place), findings)
                except InputError as error:
                    if not settings.skip_bad:
                        raise
                    findings.skipped.append(str(error))
        except InputError as error:
            if not settings.skip_bad:
                raise
            findings.skipped.append(str(error))
        (self._read_in_part if findings.skipped else self._read_whole).add(origin)
        self._plan.skipped += findings.skipped + findings.warnings
        report_skipped(Records(skipped=findings.skipped, notes=findings.notes), self._progress)
        for text in findings.warnings:
            self._warn(text)

    def _record(self, document: SourceDocument, path: Path, name: str, origin: str) -> Record:
        scope = self._settings.scope or document.scope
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
        if self._is_forgotten(record, stored):
            self._held_back.append(record.id)
            return
        if stored and stored.scope != record.scope:
            change = f"the id {record.id!r} is stored with the scope {stored.scope!r}, not {record.scope!r}"
            if self._settings.scope or not record.origin or stored.origin != record.origin:
                raise InputError(f"{place}: {change}; give it another id, or forget the stored one")
            self._warn(f"{place}: {change}; it moves to the new scope")
            plan.replaced.append(record.id)
        is_same = stored is not None and stored.hash == record.hash and not plan.rebuilds
        if stored and is_same and not (self._settings.restore and self._forgotten_exchanges(record, document)):
            plan.unchanged += 1
            plan.shifted += stored.source != record.source and bool(record.origin)
            if record.origin and (stored.source, stored.origin) != (record.source, record.origin):
                plan.spool.move(record)
        elif (sections := document.sections()) and any(section.text.strip() for section in sections):
            if not self._settings.restore and (places := self._forgotten_exchanges(record, document)):
                self._held_back.append(record.id)
                if not (sections := [section for section in sections if section.place(0) not in places]):
                    return
            plan.spool.add(record, sections)
            plan.has_chats |= document.is_conversation
            if stored and document.is_conversation and document.line is None:
                self._keep_rotated(stored, sections, place)
            is_known = bool(stored) or self._replaces(record, document)
            plan.added, plan.updated = plan.added + (not is_known), plan.updated + is_known
            if stored and document.id and stored.origin != record.origin and stored.hash != record.hash:
                self._taken_over += 1
                self._first_taken_over = self._first_taken_over or f"first {record.id!r}, from {stored.source}"
        else:
            findings.warnings.append(f"{place} has no readable text")
            return
        plan.spool.see(record, place)

    def _is_forgotten(self, record: Record, stored: Record | None) -> bool:
        is_stored = stored is not None and stored.hash == record.hash
        if is_stored or self._settings.restore or not self._forgotten:
            return False
        return mark_of(record.id, record.hash) in self._forgotten

    def _forgotten_exchanges(self, record: Record, document: SourceDocument) -> set[str]:
        """Return the places of a conversation's exchanges that were forgotten, and have not been restored."""
        if not (self._store and self._forgotten and document.is_conversation):
            return set()
        texts = {section.place(0): section.text for section in document.sections()}
        if record.id == record.hash[:16]:
            unnamed = [exchange_mark("", record.scope, place, text) for place, text in texts.items()]
            return {*[*texts][: forgotten_beginning(unnamed, self._forgotten)]} - self._stored_places(record.id)
        marks = {exchange_mark(record.id, record.scope, place, text): place for place, text in texts.items()}
        forgotten = (marks.keys() & self._forgotten) - stored_exchanges(self._store.database, record.id)
        return {marks[mark] for mark in forgotten}

    def _stored_places(self, id: str) -> set[str]:
        return {chunk.place for chunk in self._store.chunks(id)} if self._store else set()

    def _replaces(self, record: Record, document: SourceDocument) -> bool:
        """Erase the copies that a new record has under other ids, and tell whether it has any."""
        former = former_ids(self._store, record, document) if self._store and not self._settings.scope else []
        self._plan.replaced += (former := [id for id in former if not self._plan.spool.seen(id)])
        return bool(former)

    def _keep_rotated(self, stored: Record, sections: list[Section], place: str) -> None:
        assert self._store
        if not self._settings.prune and (earlier := rotated_out(self._store, stored, sections)):
            self._plan.spool.add(*earlier)
            self._progress(Note(f"{place} has lost its first turns, which are kept as {earlier[0].id!r}"))

    def _gone(self, store: Collection) -> list[str]:
        """Return the ids to remove: what has left the sources, or with `prune` all that is not among them."""
        plan, settings = self._plan, self._settings
        replaced = set(plan.replaced)
        stored = [row for row in store.record_origins() if settings.scope in (None, row[1]) and row[0] not in replaced]
        unseen = [row for row in stored if not plan.spool.seen(row[0])]
        if settings.prune and not self._read_in_part:
            require_most_kept(len(unseen), len(stored), settings.force or settings.mirror.drop_missing)
            return [id for id, _, _ in unseen]
        unread = {origin for _, _, origin in unseen} - self._read_whole - self._read_in_part
        # A file that is still there was passed over, as hidden ones are, or is not among these sources.
        deleted = {origin for origin in unread if not os.path.lexists(os.path.normpath(self._out / origin))}
        left = {id for id, scope, origin in unseen if self._has_left(id, scope, origin, origin in deleted)}
        left -= conversation_ids(store.database, [*left])  # people rotate their logs
        if unseen and self._read_in_part:
            pruning = "nothing is pruned while input is skipped, and " if settings.prune else ""
            self._warn(f"{pruning}the stored documents of a file that was not read whole are kept")
        origins = {id: origin for id, _, origin in stored}
        return settings.mirror.dropped(settings.paths, settings.out, origins, origins.keys() - left, "document")

    def _has_left(self, id: str, scope: str, origin: str, is_deleted: bool) -> bool:
        """Tell whether a stored document that this run did not meet is known to be no longer in its file."""
        # Only a run with that --scope can meet what an earlier one put in a scope.
        is_other_scope = bool(scope) and not self._settings.scope
        if origin in self._read_whole:
            return not is_other_scope or origin in self._naming_owners
        return is_deleted and not (is_other_scope and id.startswith(f"{scope}/"))

    def _warn(self, text: str) -> None:
        self._progress(Note(text, warning=True))
