"""Keeping a store in step with its files: a fact that has left them is ended, and one that is back holds again."""

from collections.abc import Mapping
from dataclasses import dataclass

from agentmem_compilers.lifecycle.intake import Intake
from agentmem_compilers.lifecycle.settings import RouteSettings
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.topics import id_topic, stated_topics
from agentmem_stores.mirroring import Mirror

Row = tuple[str, str]
"""A file's origin, and the hash of a fact in it."""


@dataclass(frozen=True)
class FileChanges:
    """How the files differ from what the store knows of them.

    `counts` has each row that changed, with None for one that left. `departed` are the hashes of the facts that are now
    in no file, and `ended` counts those that held until now. `returned` are the keys of those that are back.
    """

    counts: dict[Row, int | None]
    departed: set[str]
    ended: int
    returned: set[int]


def file_changes(store: FactStore, intake: Intake, known: Mapping[str, int], settings: RouteSettings) -> FileChanges:
    """Raises `MostlyMissingError` if over half of a source's facts have left it."""
    given = {(origin, hash): count for origin, counts in intake.files.items() for hash, count in counts.items()}
    given |= {("", hash): 1 for hash in intake.given}
    returned = store.departed_keys(known.values())
    if not settings.sources:
        return FileChanges({row: 1 for row in given if not store.is_filed(*row)}, set(), 0, returned)
    # One file may be routed into several scopes, and a run for one of them says nothing of the others.
    rows = store.filed_facts(settings.scope)
    before = {(origin, hash): count for origin, hash, count, _ in rows}
    in_force = {hash for _, hash, _, is_in_force in rows if is_in_force}
    unread = {origin for origin in {origin for origin, _ in before} if _is_unread(origin, intake, settings)}
    present = given.keys() | {row for row in before if row[0] in unread}
    missing = _missing(Mirror(drop_missing=True), before, present, settings)
    elsewhere = intake.facts.keys() | {hash for _, hash in before.keys() - missing}
    departed = {hash for _, hash in missing} - elsewhere
    # A fact that was edited under its id or its question, or that had ended already, is no sign of a broken export.
    lost = departed & in_force - (_edited(store, intake, known) if departed else set())
    counted = {row: 0 for row in before if row[1] in in_force}
    _missing(settings.mirror, counted, {row for row in counted if row[1] not in lost}, settings)
    counts: dict[Row, int | None] = {row: count for row, count in given.items() if count != before.get(row)}
    if settings.mirror.keep_missing:
        return FileChanges(counts | {row: 0 for row in missing if before[row]}, set(), 0, returned)
    return FileChanges(counts | dict.fromkeys(missing), departed, len(lost), returned)


def _missing(mirror: Mirror, rows: Mapping[Row, int], present: set[Row], settings: RouteSettings) -> set[Row]:
    return set(mirror.dropped(settings.sources, settings.out, {row: row[0] for row in rows}, present, "fact"))


def _is_unread(origin: str, intake: Intake, settings: RouteSettings) -> bool:
    """Tell whether a file is there, but was not read whole. Its facts may well be in it still."""
    if origin in intake.files:
        return origin in intake.partly_read
    return (settings.out.resolve() / origin).exists()


def _edited(store: FactStore, intake: Intake, known: Mapping[str, int]) -> set[str]:
    """Return the hashes of the stored facts that the input has a new version of."""
    facts = (fact for hash, (fact, _) in intake.facts.items() if hash not in known)
    return store.hashes_on(
        (topic, fact.scope or "")
        for fact in facts
        for topic in [*stated_topics(fact), *[id_topic(fact)] * bool(fact.id)]
    )
