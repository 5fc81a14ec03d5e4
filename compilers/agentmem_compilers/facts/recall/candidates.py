"""Finding the facts that bear on a question, and no others."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

from agentmem_compilers.facts import english
from agentmem_compilers.facts.english import answered, parse
from agentmem_compilers.facts.options import FactOptions
from agentmem_compilers.facts.recall.hits import Recollection
from agentmem_compilers.models.embedding.calibration import Calibration
from agentmem_compilers.models.retriever import Retriever
from agentmem_stores.artifact import Array
from agentmem_stores.collection.reading import WORD_WEIGHT
from agentmem_stores.facts.ledger import FactStore, Visibility
from agentmem_stores.facts.records import STORED, id_topic, is_personal
from agentmem_stores.sources.kinds import Fact

_SPARE_FACTS = 20  # found beyond those asked for, since `relevant` drops some
_FLOOR = 0.35
_BEHIND_THE_BEST = 0.2  # the relevance by which a fact may trail the best one
_LEARNED_BEHIND_THE_BEST = 0.05
_SPELLED_ALIKE = 0.8  # the least ratio, by difflib, of a name and its misspelling
_LONG_WORD = re.compile(r"\b[^\W\d_]{5,40}\b")


def find_facts(
    store: FactStore, text: str, vector: Array, count: int, visibility: Visibility, word_weight: float = WORD_WEIGHT
) -> list[Recollection]:
    """Return candidates for the best `count` facts, found by meaning and by words, and scored as passages are."""
    words = store.facts_with_words(text, count + _SPARE_FACTS, visibility) if word_weight else {}
    best, near = max(words.values(), default=1.0), store.nearest_facts(vector, count + _SPARE_FACTS, visibility)
    return recollected(store, {key: words.get(key, 0) / best for key in (*near, *words)}, vector, word_weight)


def recollected(
    store: FactStore, by_words: Mapping[int, float], vector: Array, word_weight: float
) -> list[Recollection]:
    """Return the facts whose keys `by_words` has, in that order, scored by their cosine and their word score."""
    entries, vectors = store.entries_of(by_words), store.ledger_vectors([*by_words])
    return [
        Recollection.of_fact(entries[key], row, cosine, (1 - word_weight) * cosine + word_weight * by_words[key])
        for key, row, cosine in zip(by_words, vectors, (vectors @ vector).tolist(), strict=True)
    ]


def respelled(store: FactStore, retriever: Retriever, question: str, candidates: Sequence[Recollection]) -> str:
    """Return the question with each misspelled name corrected to a candidate's spelling.

    A word that is in the ledger or in the encoder's vocabulary is left alone, so Iceland never becomes Ireland.
    """
    spellings = [word for fact in candidates for word in _LONG_WORD.findall(fact.text) if english.is_name(word)]

    def mend(match: re.Match[str]) -> str:
        word = match[0]
        if not english.is_name(word) or word in spellings or retriever.runtime.encoder.count([f" {word}"]) == [1]:
            return word
        alike = get_close_matches(word, spellings, 1, _SPELLED_ALIKE)
        return alike[0] if alike and not list(store.matching(word)) else word

    return _LONG_WORD.sub(mend, question)


def rated(items: Sequence[Recollection], question: Array, scale: Calibration) -> list[Recollection]:
    """Give each item its `relevance` to the question's vector [width]."""
    return [replace(item, relevance=float(scale.relevance(question, item.vectors).max())) for item in items]


def reaches_floor(item: Recollection, usage: FactOptions, allowance: float = 0) -> bool:
    """A floor that the user gives is on the encoder's own cosines, which `search` shows."""
    if usage.fact_floor is None:
        return item.relevance >= _FLOOR - allowance
    return item.cosine >= usage.fact_floor - allowance


def relevant(
    store: FactStore, question: str, candidates: Sequence[Recollection], usage: FactOptions, *, is_layer: bool
) -> list[Recollection]:
    """Keep the candidates that bear on the question, best first.

    A scoped fact takes the place of a shared one with the same question, or the same subject and relation.
    """
    facts = {item.key: item.entry.fact for item in candidates if item.entry and reaches_floor(item, usage)}
    # The names in a user's own fact, such as "I moved to Porto", are its value, and say nothing of whom it is about.
    facts = {key: fact for key, fact in facts.items() if is_personal(fact) or not is_about_another(fact, question)}
    if any(fact.scope for fact in facts.values()):
        topics = {key: store.exclusive_topics(key) - {id_topic(fact)} for key, fact in facts.items()}
        taken = {topic for key, fact in facts.items() if fact.scope for topic in topics[key]}
        facts = {key: fact for key, fact in facts.items() if fact.scope or not taken & topics[key]}
    kept = sorted((item for item in candidates if item.key in facts), key=lambda item: (-item.relevance, -item.key))
    kept = [item for item in kept if item.relevance >= kept[0].relevance - _BEHIND_THE_BEST]
    return (without_far_learned(kept) if is_layer else kept)[: usage.fact_count]


def without_far_learned(facts: Sequence[Recollection]) -> list[Recollection]:
    """Leave out each fact that is in the model's weights, unless it is about the best match of these rated ones.

    The model may miss in this wording a fact that it knew in others.
    """
    least = max((item.relevance for item in facts), default=0) - _LEARNED_BEHIND_THE_BEST
    return [item for item in facts if item.relevance >= least or not item.entry or item.entry.place == STORED]


def is_about_another(fact: Fact, question: str) -> bool:
    """Tell, by comparing names, whether a fact is about another subject than the question.

    To an encoder, "the capital of Cook County" is close to "the capital of Kane County".
    """
    statement, pair = parse(fact.text), answered(fact.text)
    about = pair[0] if pair else statement.about if statement else fact.text
    subject = set(english.content(fact.subject)) if fact.subject else english.names(about, first=not pair)
    question_words = set(english.content(question))
    if subject <= question_words:
        return False
    fact_words = set(english.content(" ".join([fact.text, fact.question or ""])))
    if names := english.names(question, first=False):
        return bool(names - fact_words)
    # The question has no capitals to mark its names, so only a partly matching name shows another subject.
    return bool(subject & question_words and question_words - fact_words) and len(subject) > 1
