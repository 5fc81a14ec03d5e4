"""Finding the exchanges that bear on a question. An exchange is a user's turn with the replies to it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from agentmem_compilers.facts.recall.hits import Recollection
from agentmem_compilers.models.embedding.acts import QUESTION, Acts
from agentmem_compilers.models.embedding.calibration import Calibration
from agentmem_stores.artifact import Array
from agentmem_stores.collection.chats import SAME_QUESTION, USER_BONUS, Cues, statements_first, with_neighbour
from agentmem_stores.facts.ledger import FactStore, Visibility
from agentmem_stores.facts.turns import TurnPassage
from agentmem_stores.sources.conversations import ASSISTANT, USER

TURN_WORD_WEIGHT = 0.3
_PASSAGES = 100  # found for each role, for a first rough score
_MOST_PASSAGES = 6400
_SPARE_EXCHANGES = 20  # scored in full beyond those asked for
_SHORT_ANSWER_CHARACTERS = 40
_SHORT_QUESTION_CHARACTERS = 80
_LAST_QUESTION = re.compile("[^.!?\n\u3002\uff01\uff1f\u061f]{1,300}[?\uff1f\u061f]\\W*$")


@dataclass(frozen=True)
class _Scored:
    passage: TurnPassage
    cosine: float
    relevance: float
    score: float


@dataclass(frozen=True)
class ExchangeFinder:
    """Searches for the question `text`, whose vector is [width], inside the store's `reading` block."""

    store: FactStore
    scale: Calibration
    acts: Acts
    text: str
    vector: Array
    visibility: Visibility

    def best(self, count: int, word_weight: float = TURN_WORD_WEIGHT) -> list[Recollection]:
        """Return the `count` best exchanges, best first.

        Each shows what the user said, and also the best passage of the replies if that matches better.
        """
        turns, view, until = self.store.turns, self.visibility.view, self.visibility.turns_until
        if not count or not turns.are_in(view):
            return []
        cues = Cues.of(self.text)
        role_bonus = {role: USER_BONUS * (role == USER and not cues.asks_for_reply) for role in (USER, ASSISTANT)}
        words = turns.matching(self.text, 2 * max(count, _PASSAGES), view, until) if word_weight else {}
        most = max(words.values(), default=1.0)
        by_words = {key: word_weight * score / most for key, score in words.items()}
        said, askings = self._nearest_said(max(count, _PASSAGES))
        replied = turns.nearest(self.vector, max(count, _PASSAGES), view, ASSISTANT, until)
        rough = dict(by_words)
        for role, cosines in ((USER, said), (ASSISTANT, replied)):
            for key, cosine in cosines.items():
                rough[key] = rough.get(key, 0) + (1 - word_weight) * cosine + role_bonus[role]

        exchange_of = turns.exchanges_of(rough)
        others = {key: score for key, score in rough.items() if exchange_of[key] not in askings}
        # A passage that only its words found has no cosine yet, so the best of those are taken too.
        shortlist = _best(others, exchange_of, count + _SPARE_EXCHANGES) | _best(words, exchange_of, count)
        shortlist |= _best(rough, exchange_of, count)
        if cues.periods:
            shortlist |= {*turns.exchanges_of(turns.said_in(cues.periods, _PASSAGES, view, until)).values()}
        pairs = turns.beside(shortlist)
        passages = turns.passages_of_exchanges(shortlist.union(*pairs), view, until)
        found = self._exchanges(self._scored(passages, by_words, word_weight), pairs, role_bonus, cues)
        is_asking = [item.exchange in askings for item in found]
        return statements_first(found, [item.relevance for item in found], is_asking)[:count]

    def user_passages(self, query: Array, count: int) -> list[Recollection]:
        """Return the users' passages nearest to `query` [width], each as an exchange of its own."""
        turns, view, until = self.store.turns, self.visibility.view, self.visibility.turns_until
        passages = turns.passages(turns.nearest(query, count, view, USER, until), view, until)
        turn_of = turns.by_key(passage.turn for passage in passages)
        return [Recollection.of_exchange([(turn_of[p.turn], p)], float(p.vector @ self.vector), 0) for p in passages]

    def _nearest_said(self, count: int) -> tuple[dict[int, float], set[int]]:
        """Return the cosines of the users' nearest passages, and the exchanges among them that only ask the question.

        The search widens until at least half of `count` are something else.
        """
        turns, view, until = self.store.turns, self.visibility.view, self.visibility.turns_until
        size = count
        while True:
            cosines = turns.nearest(self.vector, size, view, USER, until)
            alike = self._scored(turns.passages(cosines, view, until), {}, 0)
            passages = [scored.passage for scored in alike if scored.relevance >= SAME_QUESTION]
            acts = self.acts.of([passage.text for passage in passages], [passage.vector for passage in passages])
            askings = {passage.exchange for passage, act in zip(passages, acts, strict=True) if act == QUESTION}
            if len(askings) <= size - count // 2 or size >= _MOST_PASSAGES:
                return cosines, askings
            size *= 4

    def _scored(
        self, passages: Sequence[TurnPassage], by_words: Mapping[int, float], word_weight: float
    ) -> list[_Scored]:
        vectors = np.array([passage.vector for passage in passages]).reshape(-1, len(self.vector))
        cosines, relevances = (vectors @ self.vector).tolist(), self.scale.relevance(self.vector, vectors).tolist()
        return [
            _Scored(passage, cosine, relevance, (1 - word_weight) * relevance + by_words.get(passage.key, 0))
            for passage, cosine, relevance in zip(passages, cosines, relevances, strict=True)
        ]

    def _exchanges(
        self, scored: Sequence[_Scored], pairs: Sequence[tuple[int, int]], role_bonus: Mapping[str, float], cues: Cues
    ) -> list[Recollection]:
        best_passages: defaultdict[int, dict[str, _Scored]] = defaultdict(dict)  # by exchange and by role
        asked = _questions_answered(scored, pairs)
        questions = {question.passage.key for question in asked.values()}
        for one in sorted(scored, key=lambda one: (one.score, -one.passage.key)):
            is_only_asking = one.passage.key in questions and len(one.passage.text) <= _SHORT_QUESTION_CHARACTERS
            if not is_only_asking or one.passage.role == USER:  # that is shown with its answer
                best_passages[one.passage.exchange][one.passage.role] = one
        bests = [one for roles in best_passages.values() for one in roles.values()]
        turn_of = self.store.turns.by_key({one.passage.turn for one in (*asked.values(), *bests)})
        beside, found = _neighbours(best_passages, pairs), []
        for exchange, roles in best_passages.items():
            if question := asked.get(exchange):  # the answer is about whatever the question is about
                roles = roles | {USER: replace(roles[USER], score=max(roles[USER].score, question.score))}
            lead, *rest = sorted(roles.values(), key=lambda one: -one.score - role_bonus[one.passage.role])
            turn = turn_of[lead.passage.turn]
            neighbour = max([*(one.score for one in rest), *beside[exchange]], default=None)
            score = with_neighbour(lead.score + role_bonus[turn.role], neighbour) + cues.bonus(turn.speaker, turn.date)
            shown = [roles[role] for role in role_bonus if role in roles]
            shown = shown[:1] if shown[-1].score <= shown[0].score and not cues.asks_for_reply else shown
            shown = [question, *shown] if question else shown
            parts = [(turn_of[one.passage.turn], one.passage) for one in shown]
            item = Recollection.of_exchange(parts, max(one.cosine for one in shown), score)
            found.append(replace(item, relevance=max(one.relevance for one in shown)))
        return sorted(found, key=lambda item: (-item.score, -item.key))


def _questions_answered(scored: Sequence[_Scored], pairs: Sequence[tuple[int, int]]) -> dict[int, _Scored]:
    """Map each exchange that opens with a short answer to the question that ended the exchange before it."""
    last = {one.passage.exchange: one for one in scored}
    first = {one.passage.exchange: one.passage for one in reversed(scored)}
    asked = {}
    for before, exchange in pairs:
        question, answer = last.get(before), first.get(exchange)
        if not (question and answer) or answer.role != USER or len(answer.text) > _SHORT_ANSWER_CHARACTERS:
            continue
        if not _LAST_QUESTION.search(answer.text) and (words := _LAST_QUESTION.search(question.passage.text)):
            asked[exchange] = replace(question, passage=replace(question.passage, text=words[0].strip()))
    return asked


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
