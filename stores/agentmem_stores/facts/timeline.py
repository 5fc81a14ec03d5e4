"""Which fact about a topic holds when. It follows from the ledger alone, in whatever batches the facts came."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED

_MEMBERS = """
SELECT key, value, valid_from, arrived, subject FROM claims JOIN facts ON key = claims.fact
WHERE topic = ? AND claims.scope = ? AND exclusive ORDER BY key
"""
_END = "(SELECT until FROM fact_ends WHERE fact = facts.key)"
_GATHER = f"""
UPDATE facts SET (since, until, replaces, successor) = (
    SELECT max(coalesce(facts.valid_from, ''), coalesce(max(since), '')),
        coalesce(min(min(until), {_END}), min(until), {_END}),
        max(replaces), min(successor)
    FROM claims WHERE claims.fact = facts.key
) WHERE key = ?
"""
_OPEN = """
SELECT topic, claims.scope, key, value FROM claims JOIN facts ON key = claims.fact
WHERE NOT exclusive AND facts.successor IS NULL AND {} ORDER BY topic, claims.scope, key
"""


@dataclass
class TimelineClaim:
    """One fact's claim on a topic. The last four fields are worked out by `arrange`."""

    key: int
    values: frozenset[str]
    valid_from: str | None
    arrived: str
    subject: str = ""
    since: str = ""
    until: str | None = None
    replaces: int | None = None
    successor: int | None = None


def arrange(members: Sequence[TimelineClaim]) -> list[TimelineClaim]:
    """From order of arrival to order in time: by `valid_from`, then by arrival.

    A fact with no date comes after all that held when it arrived. Facts with the same value do not end each other.
    """
    places, reached, ahead = {}, "", list[str]()
    for member in members:
        if member.valid_from and member.valid_from > member.arrived:
            ahead.append(member.valid_from)
        elif member.valid_from:
            reached = max(reached, member.valid_from)
        else:
            reached = max([reached, *(date for date in ahead if date <= member.arrived)])
        places[member.key] = (member.valid_from or reached, member.key)
    ordered = sorted(members, key=lambda member: places[member.key])
    for member in ordered:
        member.since = member.valid_from or ""
    for before, member in pairwise(ordered):
        is_change = not before.values & member.values
        member.replaces = before.key if is_change else None
        member.since = member.valid_from or (member.arrived if is_change else before.since)
    for after, member in pairwise(reversed(ordered)):
        if after.replaces is None:
            member.successor, member.until = after.successor, after.until
        else:
            member.successor, member.until = after.key, min(after.since, after.until or after.since)
    return ordered


def settle(database: Database, topics: Iterable[tuple[str, str]], keys: Iterable[int] = ()) -> set[int]:
    """Work out these (topic, scope) pairs anew, and these facts. Returns the keys of all that may have changed."""
    touched = set(keys)
    for topic, scope in topics:
        rows = database.run(_MEMBERS, topic, scope)
        members = [TimelineClaim(key, frozenset(json.loads(value)), *rest) for key, value, *rest in rows]
        for member in (own for group in _by_subject(members) for own in arrange(group)):
            database.run(
                "UPDATE claims SET since = ?, until = ?, replaces = ?, successor = ? "
                "WHERE topic = ? AND scope = ? AND fact = ?",
                *(member.since, member.until, member.replaces, member.successor, topic, scope, member.key),
            )
            touched.add(member.key)
    database.connection.executemany(_GATHER, ((key,) for key in touched))
    return touched


def unsure_pairs(database: Database, keys: Collection[int] | None = None) -> list[tuple[int, int]]:
    """Keys of facts that both stay, though the later may be meant to replace the earlier.

    With `keys`, only on the topics of those facts.
    """
    on_topic = f"(topic, claims.scope) IN (SELECT topic, scope FROM claims WHERE fact {LISTED})"
    condition, values = ("1", []) if keys is None else (on_topic, [json.dumps([*keys])])
    pairs: set[tuple[int, int]] = set()
    for _, rows in groupby(database.each(_OPEN.format(condition), *values), lambda row: row[:2]):
        pairs |= {(a[2], b[2]) for a, b in pairwise(rows) if not set(json.loads(a[3])) & set(json.loads(b[3]))}
    return sorted(pairs)


def paired_keys(database: Database, keys: Collection[int] | None = None) -> set[int]:
    """Of every fact that is in an unsure pair."""
    return {key for pair in unsure_pairs(database, keys) for key in pair}


def _by_subject(members: list[TimelineClaim]) -> Iterator[list[TimelineClaim]]:
    """The same question about two subjects that the user tells apart is two topics."""
    if len({member.subject for member in members} - {""}) < 2:
        yield members
        return
    for _, group in groupby(sorted(members, key=lambda member: member.subject), lambda member: member.subject):
        yield list(group)
