"""Working out when each fact holds, and moving facts back into the searchable layer when that or the adapter changes.

When a fact holds depends on the ledger alone, not on how it was batched. Call what writes inside a `change`, and add
the keys that it touches to that change's set.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED

_EXCLUSIVE_CLAIMS = """
SELECT key, value, valid_from, arrived, subject, key IN (SELECT fact FROM departures)
FROM claims JOIN facts ON key = claims.fact WHERE topic = ? AND claims.scope = ? AND exclusive ORDER BY key
"""
_END = """(SELECT min(until) FROM (
    SELECT until FROM fact_ends WHERE fact = facts.key UNION ALL SELECT until FROM departures WHERE fact = facts.key
))"""
_COPY_TIMES_TO_FACT = f"""
UPDATE facts SET (since, until, replaces, successor) = (
    SELECT max(coalesce(facts.valid_from, ''), coalesce(max(since), '')),
        coalesce(min(min(until), {_END}), min(until), {_END}),
        max(replaces), min(successor)
    FROM claims WHERE claims.fact = facts.key
) WHERE key = ?
"""
_OPEN_CLAIMS = """
SELECT topic, claims.scope, key, value FROM claims JOIN facts ON key = claims.fact
WHERE NOT exclusive AND facts.successor IS NULL AND key NOT IN (SELECT fact FROM departures) AND {}
ORDER BY topic, claims.scope, key
"""

_UNDONE = "the adapter that knew it was rolled back"


@dataclass
class TimelineClaim:
    """One fact's claim on a topic. The last four fields are worked out by `arrange`."""

    key: int
    values: frozenset[str]
    valid_from: str | None
    arrived: str
    subject: str = ""
    has_departed: bool = False
    since: str = ""
    until: str | None = None
    replaces: int | None = None
    successor: int | None = None


def arrange(claims: Sequence[TimelineClaim]) -> list[TimelineClaim]:
    """Sort claims, given in order of arrival, by `valid_from` and then by arrival, and fill in when each holds.

    A fact with no date comes after all that held when it arrived. Facts with the same value do not end each other.
    A fact that has left its file no longer ends one that is still there.
    """
    places, reached, ahead = {}, "", list[str]()
    for claim in claims:
        if claim.valid_from and claim.valid_from > claim.arrived:
            ahead.append(claim.valid_from)
        elif claim.valid_from:
            reached = max(reached, claim.valid_from)
        else:
            reached = max([reached, *(date for date in ahead if date <= claim.arrived)])
        places[claim.key] = (claim.valid_from or reached, claim.key)
    ordered = sorted(claims, key=lambda claim: places[claim.key])
    for claim in ordered:
        claim.since = claim.valid_from or ""
    end = max((place for place, claim in enumerate(ordered, 1) if not claim.has_departed), default=0)
    _chain(ordered[:end])
    _chain(ordered[end:])
    return ordered


def _chain(ordered: Sequence[TimelineClaim]) -> None:
    for before, claim in pairwise(ordered):
        is_change = not before.values & claim.values
        claim.replaces = before.key if is_change else None
        claim.since = claim.valid_from or (claim.arrived if is_change else before.since)
    for after, claim in pairwise(reversed(ordered)):
        if after.replaces is None:
            claim.successor, claim.until = after.successor, after.until
        else:
            claim.successor, claim.until = after.key, min(after.since, after.until or after.since)


def settle(database: Database, topics: Iterable[tuple[str, str]], keys: Iterable[int] = ()) -> set[int]:
    """Recompute the timelines of these (topic, scope) pairs and of these facts.

    Return the keys of all facts whose times may have changed.
    """
    touched = set(keys)
    for topic, scope in topics:
        rows = database.run(_EXCLUSIVE_CLAIMS, topic, scope)
        claims = [TimelineClaim(key, frozenset(json.loads(value)), *rest) for key, value, *rest in rows]
        for claim in (claim for group in _by_subject(claims) for claim in arrange(group)):
            database.run(
                "UPDATE claims SET since = ?, until = ?, replaces = ?, successor = ? "
                "WHERE topic = ? AND scope = ? AND fact = ?",
                *(claim.since, claim.until, claim.replaces, claim.successor, topic, scope, claim.key),
            )
            touched.add(claim.key)
    database.connection.executemany(_COPY_TIMES_TO_FACT, ((key,) for key in touched))
    return touched


def timelines_of(database: Database, keys: Iterable[int]) -> list[tuple[str, str]]:
    """Return each (topic, scope) on which one of these facts makes an exclusive claim."""
    sql = f"SELECT DISTINCT topic, scope FROM claims WHERE exclusive AND fact {LISTED}"
    return database.run(sql, json.dumps([*keys]))


def unsure_pairs(database: Database, keys: Collection[int] | None = None) -> list[tuple[int, int]]:
    """Return the keys of each pair of facts that both stay, though the later may be meant to replace the earlier.

    Given `keys`, look only at the topics of those facts.
    """
    on_topic = f"(topic, claims.scope) IN (SELECT topic, scope FROM claims WHERE fact {LISTED})"
    condition, values = ("1", []) if keys is None else (on_topic, [json.dumps([*keys])])
    pairs: set[tuple[int, int]] = set()
    for _, rows in groupby(database.each(_OPEN_CLAIMS.format(condition), *values), lambda row: row[:2]):
        pairs |= {(a[2], b[2]) for a, b in pairwise(rows) if not set(json.loads(a[3])) & set(json.loads(b[3]))}
    return sorted(pairs)


def paired_keys(database: Database, keys: Collection[int] | None = None) -> set[int]:
    """Return the key of every fact that is in an unsure pair."""
    return {key for pair in unsure_pairs(database, keys) for key in pair}


def _by_subject(claims: list[TimelineClaim]) -> Iterator[list[TimelineClaim]]:
    """Split a topic's claims by subject if their records name several, since each subject has a timeline."""
    if len({claim.subject for claim in claims} - {""}) < 2:
        yield claims
        return
    for _, group in groupby(sorted(claims, key=lambda claim: claim.subject), lambda claim: claim.subject):
        yield list(group)


def unroute(database: Database, keys: Collection[int]) -> None:
    """Make these facts searchable and unrouted again."""
    listed = json.dumps(list(keys))
    database.run(f"DELETE FROM moves WHERE fact {LISTED}", listed)
    database.run(
        "UPDATE facts SET place = 'stored', label = NULL, decided_by = NULL, reason = '', mistaken = 0, judged_at = 0 "
        f"WHERE key {LISTED}",
        listed,
    )


def undo_rounds_after(database: Database, version: int) -> set[int]:
    """Undo every round after `version`, and return the keys of the facts that moved.

    Facts that were routed since then stay in the ledger, and those that only a later adapter was seen to know become
    searchable.
    """
    moves = database.run("SELECT place, reason, fact FROM moves WHERE version > ? ORDER BY version DESC", version)
    database.connection.executemany("UPDATE facts SET place = ?, reason = ? WHERE key = ?", moves)
    sql = "UPDATE facts SET place = 'stored', reason = ? WHERE judged_at > ? AND place != 'stored' RETURNING key"
    moved = {key for *_, key in moves} | set(database.column(sql, _UNDONE, version))
    database.set("unteachable_to", 0)
    database.run("UPDATE facts SET judged_at = ? WHERE judged_at > ?", version, version)
    for table in ("moves", "taught", "samples", "rounds"):
        database.run(f"DELETE FROM {table} WHERE version > ?", version)
    return moved


def undo_rounds_from(database: Database, version: int | None) -> set[int]:
    """Undo this round and all later ones, since each adapter is trained from the one before. None undoes nothing."""
    if version is None:
        return set()
    kept = database.value("SELECT max(version) FROM rounds WHERE version < ? AND checksum IS NOT NULL", version)
    return undo_rounds_after(database, kept or 0)


def first_taught(database: Database, keys: Collection[int]) -> dict[int, int]:
    """Map each of these facts that an adapter was trained on to the first round that did so."""
    sql = f"SELECT fact, min(version) FROM taught WHERE fact {LISTED} GROUP BY fact"
    return dict(database.run(sql, json.dumps([*keys])))
