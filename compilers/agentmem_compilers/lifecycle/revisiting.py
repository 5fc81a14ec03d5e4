"""Facts that are given again: as they were, with a new end or mark, or as a return to an earlier value."""

import os
from collections import Counter
from collections.abc import Mapping

from agentmem_compilers.lifecycle.claims import id_topic
from agentmem_compilers.lifecycle.intake import Intake
from agentmem_stores.collection.records import View
from agentmem_stores.facts.ledger import FactStore, Visibility
from agentmem_stores.facts.marks import changes_marks, is_personal
from agentmem_stores.facts.records import LedgerEntry
from agentmem_stores.facts.writing import open_writer

_CANDIDATES, _RELATED_COSINE = 16, 0.2


def returning(store: FactStore, intake: Intake, known: Mapping[str, int]) -> set[str]:
    """The hashes of the `known` facts that are said anew, after something that may have changed them."""
    if not (hashes := _said_anew(store, intake, known)):
        return set()
    entries, found = store.entries_of(known[hash] for hash in hashes), set[str]()
    later: set[int] = set()  # what follows in the same input is given again too, and so is no news in between
    for hash in reversed(intake.facts):
        if hash in hashes and not (entry := entries[known[hash]]).fact.valid_from and _followers(store, entry) - later:
            found.add(hash)
        if hash in known:
            later.add(known[hash])
    return found


def amended(store: FactStore, intake: Intake, known: Mapping[str, int]) -> set[str]:
    """The hashes of the `known` facts whose records now give another end, or another word on the profile."""
    marked = {hash: fact for hash in known if (fact := intake.facts[hash][0]).extra}
    stored = store.entries_of(known[hash] for hash in marked)
    return {hash for hash, fact in marked.items() if changes_marks(fact, stored[known[hash]].fact)}


def follow_records(store: FactStore, intake: Intake, known: Mapping[str, int], *, keep_both: bool) -> None:
    """Apply what the input says of the facts that were there before, and note how its files now stand."""
    changed = {known[hash]: intake.facts[hash][0] for hash in amended(store, intake, known)}
    files = {origin: counts for origin, counts in intake.files.items() if counts - Counter(store.routed(origin))}
    # A run that has nothing to add neither upgrades a store nor needs to write to it.
    if store.database.setting("format", int) == 1 or not os.access(store.path, os.W_OK):
        files = {}
    if changed or files or (keep_both and known):
        with open_writer(store.path) as writer:
            if changed:
                writer.amend(changed)
            if keep_both and known:
                writer.keep_beside(known.values(), {id_topic(intake.facts[hash][0]) for hash in known})
            writer.note_routed(files)


def _said_anew(store: FactStore, intake: Intake, known: Mapping[str, int]) -> set[str]:
    """A file says a fact anew if it has it more often than when it was last routed. A copy of a file says nothing."""
    anew = set(intake.given if len(intake.given) == 1 else ())  # several from stdin are likely a file piped again
    for origin, counts in intake.files.items():
        before = store.routed(origin)
        if before or not counts.keys() <= known.keys():
            anew |= {hash for hash, count in counts.items() if count > before.get(hash, 0)}
        elif len(counts) == 1:
            (hash,) = counts
            places = (store.entries_of([known[hash]])[known[hash]].source, intake.facts[hash][1])
            anew |= {hash} if len({place.rpartition(":")[0] for place in places}) > 1 else set()
    return anew & known.keys()


def _followers(store: FactStore, entry: LedgerEntry) -> set[int]:
    """Keys of the later facts that superseded it, or that would be shown after it."""
    visibility = Visibility(View(entry.fact.scope), store.now())
    keys = set(store.rivals(entry.key, visibility))
    if is_personal(entry.fact) and not entry.successor:
        near = store.nearest_facts(store.ledger_vectors([entry.key])[0], _CANDIDATES, visibility)
        keys |= {key for key, cosine in near.items() if cosine >= _RELATED_COSINE}
    in_scope = (key for key, other in store.entries_of(keys).items() if other.fact.scope == entry.fact.scope)
    return {key for key in in_scope if key > entry.key} | ({entry.successor} if entry.successor else set())
