"""Everything that a store remembers for one reader."""

from dataclasses import dataclass
from heapq import merge
from itertools import islice
from typing import Any

from agentmem_stores.collection.records import View
from agentmem_stores.facts.ledger import IN_FORCE, FactStore, facts_in


@dataclass(frozen=True)
class Listed:
    """A fact that has not ended, or a turn. `metadata["kind"]` tells which."""

    id: str
    text: str
    scope: str | None
    source: str
    metadata: dict[str, Any]


def list_memories(store: FactStore, view: View, limit: int, offset: int) -> list[Listed]:
    """Return one page of the view's facts and turns, in order of arrival."""
    row_limit = -1 if view.is_filtered else offset + limit

    def first(table: str, condition: str) -> str:
        return f"key IN (SELECT key FROM {table} WHERE {condition} ORDER BY key LIMIT ?)"

    (of_facts, scope), (of_turns, owner) = facts_in(view), view.owner_condition("turns")
    with store.reading():
        entries = store.entries(first("facts", f"{of_facts} AND {IN_FORCE}"), *scope, store.now(), row_limit)
        turns = store.turns.select(first("turns", of_turns), *owner, row_limit)
    listed_facts = ((e.key, Listed(e.id, e.fact.text, e.fact.scope, e.source, e.fields)) for e in entries)
    listed_turns = ((t.key, Listed(t.id, t.text, t.scope or None, t.source, t.fields)) for t in turns)
    listed = (
        item for _, item in merge(listed_facts, listed_turns, key=lambda pair: pair[0]) if view.admits(item.metadata)
    )
    return [*islice(listed, offset, offset + limit)]
