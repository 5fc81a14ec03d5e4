"""Finding the facts that bear on a question, and no others."""

import json
from collections.abc import Sequence
from itertools import islice

import numpy as np

from agentmem_compilers.lifecycle import lexicon as english
from agentmem_compilers.lifecycle.claims import id_topic
from agentmem_compilers.lifecycle.sentences import answered, parse
from agentmem_compilers.lifecycle.settings import RecallSettings
from agentmem_compilers.models.retriever import Retriever
from agentmem_stores.artifact import Array
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.collection.records import View
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import Entry
from agentmem_stores.sources.kinds import Fact

_CANDIDATES, _BEHIND_THE_BEST = 20, 0.2


def from_layer(
    store: FactStore, retriever: Retriever, texts: Sequence[str], vectors: Array, views: Sequence[View], count: int
) -> list[list[tuple[Entry, float]]]:
    """For each text, candidates from the searchable layer with their cosines."""
    found, now = [], store.now()
    for hits in retriever.search(texts, count + _CANDIDATES, views, vectors=vectors):
        cosines = {hit.passage.id: hit.cosine for hit in hits}
        keys = dict(store.database.run(f"SELECT key, listed FROM facts WHERE listed {LISTED}", json.dumps([*cosines])))
        found.append([(own, cosines[keys[key]]) for key, own in store.entries_of(keys).items() if own.holds_at(now)])
    return found


def from_ledger(
    store: FactStore, texts: Sequence[str], vectors: Array, views: Sequence[View], count: int, moment: str
) -> list[list[tuple[Entry, float]]]:
    """Likewise from every fact that held at `moment`. The ledger has no index, so all their vectors are read."""
    found: list[list[tuple[Entry, float]]] = [[] for _ in texts]
    for view in dict.fromkeys(views):
        keys = store.visible(view, moment)
        rows, known = {key: row for row, key in enumerate(keys)}, store.ledger_vectors(keys)
        for place in (place for place, own in enumerate(views) if own == view):
            cosines = known @ vectors[place]
            near = [keys[row] for row in np.argsort(-cosines)[: count + _CANDIDATES]]
            near += islice((key for key in store.matching(texts[place]) if key in rows), count + _CANDIDATES)
            found[place] = [(own, float(cosines[rows[key]])) for key, own in store.entries_of(near).items()]
    return found


def relevant(
    store: FactStore, question: str, candidates: Sequence[tuple[Entry, float]], settings: RecallSettings
) -> list[Entry]:
    """Best first. Within its scope, a scoped fact takes the place of a shared one about the same thing."""
    kept = [
        (own, cosine)
        for own, cosine in candidates
        if cosine >= settings.floor and not is_about_another(own.fact, question)
    ]
    if any(own.fact.scope for own, _ in kept):
        topics = {own.key: store.exclusive_topics(own.key) - {id_topic(own.fact)} for own, _ in kept}
        taken = {topic for own, _ in kept if own.fact.scope for topic in topics[own.key]}
        kept = [(own, cosine) for own, cosine in kept if own.fact.scope or not taken & topics[own.key]]
    kept.sort(key=lambda own: (-own[1], -own[0].key))
    return [own for own, cosine in kept if cosine >= kept[0][1] - _BEHIND_THE_BEST][: settings.count]


def is_about_another(fact: Fact, question: str) -> bool:
    """To an encoder, "the capital of Cook County" is close to "the capital of Kane County". Names tell them apart."""
    statement, pair = parse(fact.text), answered(fact.text)
    about = pair[0] if pair else statement.about if statement else fact.text
    subject = set(english.content(fact.subject)) if fact.subject else english.names(about, first=not pair)
    asked = set(english.content(question))
    if subject <= asked:
        return False
    said = set(english.content(" ".join([fact.text, fact.question or ""])))
    if names := english.names(question, first=False):
        return bool(names - said)
    # With no capitals to go by, only a name that matches in part is telling.
    return bool(subject & asked and asked - said) and len(subject) > 1
