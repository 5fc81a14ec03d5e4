"""Keeping a store in step with its files: a fact that has left them is ended, and one that is back holds again."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from agentmem_compilers.facts.intake import Intake
from agentmem_compilers.facts.settings import RouteSettings
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import id_topic, stated_topics
from agentmem_stores.mirroring import Item, Mirror

Row = tuple[str, str]
"""A file's origin, and the hash of a fact in it."""
_ALL = Mirror(drop_missing=True)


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
    returned = store.files.departed_keys(known.values())
    # With none present, these are all the known files within the sources.
    origins = _missing(_ALL, {origin: origin for origin in store.files.origins()}, (), settings)
    # One file may be routed into several scopes, and a run for one of them says nothing of the others.
    rows = store.files.rows({*origins, *intake.files}, settings.scope, store.now())
    before = {(origin, hash): count for origin, hash, count, _ in rows}
    before |= {("", hash): 1 for hash in intake.given if "" in store.files.origins_of(hash)}
    in_force = {hash for _, hash, _, is_in_force in rows if is_in_force}
    unread = {origin for origin in origins if _is_unread(origin, intake, settings)}
    present = given.keys() | {row for row in before if row[0] in unread}
    missing = _missing(_ALL, {row: row[0] for row in before}, present, settings)
    left = {hash for _, hash in missing} - intake.facts.keys()
    departed = {hash for hash in left if all((origin, hash) in missing for origin in store.files.origins_of(hash))}
    # A fact that was edited under its id or its question, or that had ended already, is no sign of a broken export.
    lost = departed & in_force - (_edited(store, intake, known) if departed else set())
    counted = {row: row[0] for row in before if row[1] in in_force}
    _missing(settings.mirror, counted, {row for row in counted if row[1] not in lost}, settings)
    counts: dict[Row, int | None] = {row: count for row, count in given.items() if count != before.get(row)}
    if settings.mirror.keep_missing:
        return FileChanges(counts | {row: 0 for row in missing if before[row]}, set(), 0, returned)
    return FileChanges(counts | dict.fromkeys(missing), departed, len(lost), returned)


def _missing(
    mirror: Mirror, origins: Mapping[Item, str], present: Collection[Item], settings: RouteSettings
) -> set[Item]:
    return set(mirror.dropped(settings.sources, settings.out, origins, present, "fact"))


def _is_unread(origin: str, intake: Intake, settings: RouteSettings) -> bool:
    """Tell whether a file is there, but was not read whole. Its facts may well be in it still."""
    if origin in intake.files:
        return origin in intake.partly_read
    return (settings.out.resolve() / origin).exists()


def _edited(store: FactStore, intake: Intake, known: Mapping[str, int]) -> set[str]:
    """Return the hashes of the stored facts that the input has a new version of."""
    facts = (fact for hash, (fact, _) in intake.facts.items() if hash not in known)
    topics = []
    for fact in facts:
        of_its_id = [id_topic(fact)] if fact.id else []
        topics += [(topic, fact.scope or "") for topic in [*stated_topics(fact), *of_its_id]]
    return store.hashes_on(topics)
