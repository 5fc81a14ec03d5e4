"""Finding the facts that bear on a question, and no others."""

import json
import re
from collections.abc import Sequence
from difflib import get_close_matches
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
_SPELLED_ALIKE, _LONG_WORD = 0.8, re.compile(r"\b[^\W\d_]{5,40}\b")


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


def respelled(store: FactStore, retriever: Retriever, question: str, candidates: Sequence[tuple[Entry, float]]) -> str:
    """The question, with each misspelled name as a candidate spells it.

    A word that the ledger or the encoder's vocabulary has is meant as it is: Iceland is no slip for Ireland.
    """
    spellings = [word for own, _ in candidates for word in _LONG_WORD.findall(own.fact.text) if english.is_name(word)]

    def mend(match: re.Match[str]) -> str:
        word = match[0]
        if not english.is_name(word) or word in spellings or retriever.runtime.encoder.count([f" {word}"]) == [1]:
            return word
        alike = get_close_matches(word, spellings, 1, _SPELLED_ALIKE)
        return alike[0] if alike and not list(store.matching(word)) else word

    return _LONG_WORD.sub(mend, question)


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
