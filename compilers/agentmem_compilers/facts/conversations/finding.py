"""Finding the exchanges that bear on a question."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agentmem_compilers.facts.recollection import Recollection
from agentmem_stores.artifact import Array
from agentmem_stores.collection.cues import USER_BONUS, Cues, with_neighbour
from agentmem_stores.facts.ledger import FactStore, Visibility
from agentmem_stores.facts.turns import TurnPassage
from agentmem_stores.sources.conversations import ASSISTANT, USER

TURN_WORD_WEIGHT = 0.3
_CANDIDATES, _SHORTLIST = 100, 20


@dataclass(frozen=True)
class _Scored:
    passage: TurnPassage
    cosine: float
    score: float


def find_exchanges(
    store: FactStore,
    text: str,
    vector: Array,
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
    words = turns.matching(text, 2 * max(count, _CANDIDATES), view, until) if word_weight else {}
    best = max(words.values(), default=1.0)
    by_words = {key: word_weight * score / best for key, score in words.items()}
    role_bonus = {role: USER_BONUS * (role == USER and not cues.asks_for_reply) for role in (USER, ASSISTANT)}
    rough = dict(by_words)
    for role, bonus in role_bonus.items():
        for key, cosine in turns.nearest(vector, max(count, _CANDIDATES), view, role, until).items():
            rough[key] = rough.get(key, 0) + (1 - word_weight) * cosine + bonus
    exchange_of = turns.exchanges_of(rough)
    # A passage that only its words found has no cosine yet, so the best of those are taken too.
    shortlist = _best(rough, exchange_of, count + _SHORTLIST) | _best(words, exchange_of, count)
    if cues.periods:
        shortlist |= {*turns.exchanges_of(turns.said_in(cues.periods, _CANDIDATES, view, until)).values()}
    pairs = turns.beside(shortlist)
    best_passages: defaultdict[int, dict[str, _Scored]] = defaultdict(dict)  # by exchange, each role's best passage
    for passage in turns.passages_of_exchanges(shortlist.union(*pairs), view, until):
        cosine = float(passage.vector @ vector)
        scored = _Scored(passage, cosine, (1 - word_weight) * cosine + by_words.get(passage.key, 0))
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
