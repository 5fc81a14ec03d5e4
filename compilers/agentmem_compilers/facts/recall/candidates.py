"""Finding the facts and the exchanges that bear on a question, and no others."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

import numpy as np

from agentmem_compilers.facts import english
from agentmem_compilers.facts.english import answered, parse
from agentmem_compilers.facts.options import FactOptions
from agentmem_compilers.facts.recall.hits import Recollection
from agentmem_compilers.models.embedding.calibration import Calibration
from agentmem_compilers.models.retriever import Retriever
from agentmem_stores.artifact import Array
from agentmem_stores.collection.chats import USER_BONUS, Cues, with_neighbour
from agentmem_stores.collection.reading import WORD_WEIGHT
from agentmem_stores.facts.ledger import FactStore, Visibility
from agentmem_stores.facts.records import KNOWN, id_topic, is_personal
from agentmem_stores.facts.turns import TurnPassage
from agentmem_stores.sources.conversations import ASSISTANT, USER
from agentmem_stores.sources.kinds import Fact

_SPARE_FACTS = 20  # found beyond those asked for, since `relevant` drops some
_FLOOR = 0.35
_BEHIND_THE_BEST = 0.2  # the relevance by which a fact may trail the best one
_KNOWN_BEHIND_THE_BEST = 0.05
_SPELLED_ALIKE = 0.8  # the least ratio, by difflib, of a name and its misspelling
_LONG_WORD = re.compile(r"\b[^\W\d_]{5,40}\b")

TURN_WORD_WEIGHT = 0.3
_PASSAGES = 100  # found for each role, for a first rough score
_SPARE_EXCHANGES = 20  # scored in full beyond those asked for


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

    A scoped fact takes the place of a shared one with the same question, or the same subject and relation. With
    `is_layer`, a fact that routing left to the model comes back if it is about the best match, since the model may miss
    it in this wording. Asking the model whether it is sure would take more tokens than the fact has.
    """
    facts = {item.key: item.entry.fact for item in candidates if item.entry and reaches_floor(item, usage)}
    # The names in a user's own fact, such as "I moved to Porto", are its value, and say nothing of whom it is about.
    facts = {key: fact for key, fact in facts.items() if is_personal(fact) or not is_about_another(fact, question)}
    if any(fact.scope for fact in facts.values()):
        topics = {key: store.exclusive_topics(key) - {id_topic(fact)} for key, fact in facts.items()}
        taken = {topic for key, fact in facts.items() if fact.scope for topic in topics[key]}
        facts = {key: fact for key, fact in facts.items() if fact.scope or not taken & topics[key]}
    kept = sorted((item for item in candidates if item.key in facts), key=lambda item: (-item.relevance, -item.key))

    def lag(item: Recollection) -> float:
        return _KNOWN_BEHIND_THE_BEST if is_layer and item.entry and item.entry.place == KNOWN else _BEHIND_THE_BEST

    return [item for item in kept if item.relevance >= kept[0].relevance - lag(item)][: usage.fact_count]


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


@dataclass(frozen=True)
class _Scored:
    passage: TurnPassage
    cosine: float
    score: float


def find_exchanges(
    store: FactStore,
    text: str,
    vector: Array,
    scale: Calibration,
    count: int,
    visibility: Visibility,
    word_weight: float = TURN_WORD_WEIGHT,
) -> list[Recollection]:
    """Return the `count` best exchanges, best first.

    Each shows what the user said, and also the best passage of the replies if that matches better.
    """
    turns, cues, view, until = store.turns, Cues.of(text), visibility.view, visibility.turns_until
    if not count or not turns.are_in(view):
        return []
    words = turns.matching(text, 2 * max(count, _PASSAGES), view, until) if word_weight else {}
    best = max(words.values(), default=1.0)
    by_words = {key: word_weight * score / best for key, score in words.items()}
    role_bonus = {role: USER_BONUS * (role == USER and not cues.asks_for_reply) for role in (USER, ASSISTANT)}
    rough = dict(by_words)
    for role, bonus in role_bonus.items():
        for key, cosine in turns.nearest(vector, max(count, _PASSAGES), view, role, until).items():
            rough[key] = rough.get(key, 0) + (1 - word_weight) * cosine + bonus
    exchange_of = turns.exchanges_of(rough)
    # A passage that only its words found has no cosine yet, so the best of those are taken too.
    shortlist = _best(rough, exchange_of, count + _SPARE_EXCHANGES) | _best(words, exchange_of, count)
    if cues.periods:
        shortlist |= {*turns.exchanges_of(turns.said_in(cues.periods, _PASSAGES, view, until)).values()}
    pairs = turns.beside(shortlist)
    best_passages: defaultdict[int, dict[str, _Scored]] = defaultdict(dict)  # by exchange, each role's best passage
    candidates = turns.passages_of_exchanges(shortlist.union(*pairs), view, until)
    vectors = np.array([passage.vector for passage in candidates]).reshape(-1, len(vector))
    for passage, cosine, relevance in zip(candidates, vectors @ vector, scale.relevance(vector, vectors), strict=True):
        scored = _Scored(passage, float(cosine), (1 - word_weight) * float(relevance) + by_words.get(passage.key, 0))
        if scored.score > getattr(best_passages[passage.exchange].get(passage.role), "score", -2):
            best_passages[passage.exchange][passage.role] = scored
    turn_of = turns.by_key(scored.passage.turn for roles in best_passages.values() for scored in roles.values())
    beside, found = _neighbours(best_passages, pairs), []
    for exchange, roles in best_passages.items():
        lead, *rest = sorted(roles.values(), key=lambda scored: -scored.score - role_bonus[scored.passage.role])
        turn, neighbour = turn_of[lead.passage.turn], max([*(s.score for s in rest), *beside[exchange]], default=None)
        score = with_neighbour(lead.score + role_bonus[turn.role], neighbour) + cues.bonus(turn.speaker, turn.date)
        shown = [roles[role] for role in role_bonus if role in roles]
        shown = shown[:1] if shown[-1].score <= shown[0].score and not cues.asks_for_reply else shown
        passages = [(turn_of[scored.passage.turn], scored.passage) for scored in shown]
        found.append(Recollection.of_exchange(passages, max(scored.cosine for scored in shown), score))
    return sorted(found, key=lambda item: (-item.score, -item.key))[:count]


def user_passages(
    store: FactStore, query: Array, question: Array, count: int, visibility: Visibility
) -> list[Recollection]:
    """Return the users' passages nearest to `query` [width], each with its cosine to `question` [width]."""
    turns, until = store.turns, visibility.turns_until
    passages = turns.passages(turns.nearest(query, count, visibility.view, USER, until), visibility.view, until)
    turn_of = turns.by_key(passage.turn for passage in passages)
    return [Recollection.of_exchange([(turn_of[p.turn], p)], float(p.vector @ question), 0) for p in passages]


def _best(scores: Mapping[int, float], exchange_of: Mapping[int, int], count: int) -> set[int]:
    """Return the `count` exchanges whose passages score best."""
    return {*[*dict.fromkeys(exchange_of[key] for key in sorted(scores, key=lambda key: -scores[key]))][:count]}


def _neighbours(
    best_passages: Mapping[int, Mapping[str, _Scored]], pairs: Sequence[tuple[int, int]]
) -> Mapping[int, list[float]]:
    """Map each exchange to the passage scores of the exchanges just before and after it."""
    beside = defaultdict[int, list[float]](list)
    for exchange, neighbour in (*pairs, *(pair[::-1] for pair in pairs)):
        beside[exchange] += [scored.score for scored in best_passages.get(neighbour, {}).values()]
    return beside
