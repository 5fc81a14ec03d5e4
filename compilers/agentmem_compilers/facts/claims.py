"""Turning a fact into claims.

A claim on what the record states, its id, its question, or its subject and relation, can supersede another fact. A
claim on what its sentence seems to mean only links the two, so that both are shown.
"""

from collections.abc import Iterator, Sequence

from agentmem_compilers.facts import lexicon as english
from agentmem_compilers.facts.sentences import Statement, answered, parse
from agentmem_stores.facts.records import Claim, fact_hash, id_topic, plain, question_topic, stated_topics
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import Fact


def claims_of(fact: Fact, many: Sequence[str] = ()) -> list[Claim]:
    """Return every claim that a fact makes. `many` names further relations that can have several values."""
    statement = parse(fact.text)
    question, answer = answered(fact.text) or (None, statement.value if statement else fact.text)
    values = _values(*(fact.answers or [answer]))
    is_single = not _has_many(fact, [fact.question or question, statement.about if statement else None], many)
    stated = [Claim(topic, values, is_single) for topic in stated_topics(fact)]
    stated += [Claim(id_topic(fact), (fact_hash(fact),))] if fact.id else []
    return stated + [Claim(*guess, exclusive=False) for guess in _guesses(fact, statement, question, values)]


def _guesses(
    fact: Fact, statement: Statement | None, question: str | None, values: tuple[str, ...]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the topics that the fact seems to be about, each with its values."""
    # A denial has the words of the fact that it denies.
    if words := [word.removesuffix("s") for word in english.content(english.NEGATION.sub(" ", fact.text))]:
        is_denial = bool(english.NEGATION.search(fact.text)) and not (fact.answers or question)
        yield content_hash("said", words), (str(is_denial),)
    if question and not fact.question:
        yield question_topic(question), values
    if fact.subject and fact.relation:
        relation = english.bag(fact.relation.replace("_", " ")) or plain(fact.relation)
        yield content_hash("relation", plain(fact.subject), relation), values
    if statement:
        # Sentences that share their names and one other word may be about the same thing.
        words, names = english.bag(statement.about), english.names(statement.about)
        shared = [word for word in words if word.split()[0] not in names] if names else []
        subject = [word for word in words if word not in shared]
        for word in shared or [""]:
            topic = content_hash("near", subject, word.removesuffix("s"), statement.has_number)
            yield topic, tuple(sorted({*_values(statement.value), *values}))


def _has_many(fact: Fact, phrases: Sequence[str | None], many: Sequence[str]) -> bool:
    relation = plain((fact.relation or "").replace("_", " "))
    # Only lower-case words count, so that a name such as Friends says nothing about its relation.
    wording = " ".join([relation, *(phrase.replace(fact.subject or "\0", " ") for phrase in phrases if phrase)])
    spaced = f" {' '.join(english.tokens(wording)).casefold()} "
    is_named = any(f" {plain(name.replace('_', ' '))} " in spaced for name in many)
    return is_named or bool(english.MANY.search(wording))


def _values(*texts: str) -> tuple[str, ...]:
    return tuple(sorted({_without_article(plain(text)) for text in texts}))


def _without_article(text: str) -> str:
    first, _, rest = text.partition(" ")
    return rest if rest and first in english.ARTICLES else text
