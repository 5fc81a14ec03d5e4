"""Handling facts that are given again: unchanged, with new marks, or as a return to an earlier value."""

import os
from collections import Counter
from collections.abc import Mapping

from agentmem_compilers.lifecycle.claims import id_topic
from agentmem_compilers.lifecycle.intake import Intake
from agentmem_stores.collection.records import View
from agentmem_stores.facts.ledger import FactStore, Visibility
from agentmem_stores.facts.marks import changes_marks, is_personal
from agentmem_stores.facts.records import LedgerEntry
from agentmem_stores.facts.writing import open_generator

_CANDIDATES, _RELATED_COSINE = 16, 0.2


def returning(store: FactStore, intake: Intake, known: Mapping[str, int]) -> set[str]:
    """Return the hashes of the `known` facts that are stated again after a fact that may have changed them."""
    if not (hashes := _restated(store, intake, known)):
        return set()
    entries, found = store.entries_of(known[hash] for hash in hashes), set[str]()
    # A later fact that this input also repeats, after the earlier one, does not make that one a return.
    later: set[int] = set()
    for hash in reversed(intake.facts):
        if hash in hashes and not (entry := entries[known[hash]]).fact.valid_from and _followers(store, entry) - later:
            found.add(hash)
        if hash in known:
            later.add(known[hash])
    return found


def amended(store: FactStore, intake: Intake, known: Mapping[str, int]) -> set[str]:
    """Return the hashes of the `known` facts whose records now give another `valid_until` or `profile`."""
    marked = {hash: fact for hash in known if (fact := intake.facts[hash][0]).extra}
    stored = store.entries_of(known[hash] for hash in marked)
    return {hash for hash, fact in marked.items() if changes_marks(fact, stored[known[hash]].fact)}


def follow_records(store: FactStore, intake: Intake, known: Mapping[str, int], *, keep_both: bool) -> None:
    """Apply the input's new marks and `keep_both` to the `known` facts, and record what each file now holds."""
    changed = {known[hash]: intake.facts[hash][0] for hash in amended(store, intake, known)}
    files = {origin: counts for origin, counts in intake.files.items() if counts - Counter(store.routed(origin))}
    # A run that has nothing to add neither upgrades a store nor needs to write to it.
    if store.database.setting("format", int) == 1 or not os.access(store.path, os.W_OK):
        files = {}
    if changed or files or (keep_both and known):
        with open_generator(store.path) as writer:
            if changed:
                writer.amend(changed)
            if keep_both and known:
                writer.keep_beside(known.values(), {id_topic(intake.facts[hash][0]) for hash in known})
            writer.note_routed(files)


def _restated(store: FactStore, intake: Intake, known: Mapping[str, int]) -> set[str]:
    """Return the hashes of the `known` facts that the input states again, rather than merely repeats.

    A file restates a fact if it holds it more often than when it was last routed. A copy of a file restates nothing.
    """
    # Several facts on stdin are probably a file that is piped in again.
    restated = set(intake.given if len(intake.given) == 1 else ())
    for origin, counts in intake.files.items():
        before = store.routed(origin)
        if before or not counts.keys() <= known.keys():
            restated |= {hash for hash, count in counts.items() if count > before.get(hash, 0)}
        elif len(counts) == 1:
            (hash,) = counts
            places = (store.entries_of([known[hash]])[known[hash]].source, intake.facts[hash][1])
            restated |= {hash} if len({place.rpartition(":")[0] for place in places}) > 1 else set()
    return restated & known.keys()


def _followers(store: FactStore, entry: LedgerEntry) -> set[int]:
    """Return the keys of the later facts that superseded this one, or that recall would show after it."""
    visibility = Visibility(View(entry.fact.scope), store.now())
    keys = set(store.rivals(entry.key, visibility))
    if is_personal(entry.fact) and not entry.successor:
        near = store.nearest_facts(store.ledger_vectors([entry.key])[0], _CANDIDATES, visibility)
        keys |= {key for key, cosine in near.items() if cosine >= _RELATED_COSINE}
    in_scope = (key for key, other in store.entries_of(keys).items() if other.fact.scope == entry.fact.scope)
    return {key for key in in_scope if key > entry.key} | ({entry.successor} if entry.successor else set())
