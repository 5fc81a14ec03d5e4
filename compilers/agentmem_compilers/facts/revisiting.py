"""Handling facts that are given again: unchanged, with new marks, or as a return to an earlier value."""

import os
from collections.abc import Mapping

from agentmem_compilers.facts.departures import FileChanges
from agentmem_compilers.facts.intake import Intake
from agentmem_stores.collection.records import View
from agentmem_stores.facts.erasure_marks import ErasureMarks, fact_mark
from agentmem_stores.facts.ledger import FactStore, Visibility
from agentmem_stores.facts.ledger_writer import open_writer
from agentmem_stores.facts.records import LedgerEntry, changes_marks, id_topic, is_personal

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


def follow_records(
    store: FactStore, intake: Intake, known: Mapping[str, int], files: FileChanges, *, keep_both: bool
) -> None:
    """Apply the input's new marks and `keep_both` to the `known` facts, and follow what the files now hold."""
    changed = {known[hash]: intake.facts[hash][0] for hash in amended(store, intake, known)}
    is_needed = changed or files.departed or files.returned or (keep_both and known)
    # A run that has nothing to add neither upgrades a store nor needs to write to it.
    if is_needed or (files.counts and os.access(store.path, os.W_OK) and not store.is_of_earlier_format):
        with open_writer(store.path) as writer:
            if changed:
                writer.amend(changed)
            if keep_both and known:
                writer.keep_beside(known.values(), {id_topic(intake.facts[hash][0]) for hash in known})
            if files.departed or files.returned:
                writer.follow_files(files.departed, files.returned)
            writer.note_routed(files.counts)


def leave_out_forgotten(store: FactStore, intake: Intake) -> int:
    """Take the facts that were forgotten out of the input, and count them. One that comes alone is said anew."""
    marks = ErasureMarks(store.database).among(map(fact_mark, intake.facts.keys() - intake.said_alone))
    intake.leave_out({hash for _, hash in marks})
    return len(marks)


def _restated(store: FactStore, intake: Intake, known: Mapping[str, int]) -> set[str]:
    """Return the hashes of the `known` facts that the input states again, rather than merely repeats.

    A file restates a fact if it holds it more often than when it was last routed. A copy of a file restates nothing.
    """
    restated = intake.said_alone
    for origin, counts in intake.files.items():
        before = store.files.counts(origin)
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
