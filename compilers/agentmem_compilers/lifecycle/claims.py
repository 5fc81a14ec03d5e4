"""Turning a fact into claims, by which the ledger finds the facts that it supersedes."""

from collections.abc import Sequence

from agentmem_compilers.lifecycle import lexicon as english
from agentmem_compilers.lifecycle.sentences import NUMBER, Statement, answered, parse
from agentmem_stores.facts.records import Claim, fact_hash
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import Fact


def claims_of(fact: Fact, many: Sequence[str] = ()) -> list[Claim]:
    """Return every claim that a fact makes. `many` names further relations that can have several values."""
    statement = parse(fact.text)
    question, answer = answered(fact.text) or (None, statement.value if statement else fact.text)
    question = fact.question or question
    values = tuple(map(_value, fact.answers or [answer]))
    is_single = not _has_many(fact, [question, statement.about if statement else None], many)
    # A denial ends the fact that it denies, and no other about its topic.
    is_denial = bool(english.NEGATION.search(fact.text)) and not (fact.answers or answered(fact.text))
    denied = [word.removesuffix("s") for word in english.content(english.NEGATION.sub(" ", fact.text))]
    claims = [_claim("said", denied, values=(str(is_denial),))] if denied else []
    if fact.id:
        claims.append(Claim(id_topic(fact), (fact_hash(fact),)))
    if fact.subject and fact.relation:
        relation = english.bag(fact.relation.replace("_", " ")) or english.plain(fact.relation)
        claims.append(_claim("relation", english.plain(fact.subject), relation, values=values, exclusive=is_single))
    if question:
        claims.append(_claim("question", english.plain(question), values=values, exclusive=is_single))
    if statement:
        claims += _sentence_claims(statement, (_value(statement.value), *values), is_single)
    return claims


def id_topic(fact: Fact) -> str:
    return content_hash("id", fact.id)


def _sentence_claims(statement: Statement, values: tuple[str, ...], is_single: bool) -> list[Claim]:
    """Return the claims of a parsed sentence.

    Sentences that share their names and one other word may be about the same thing, so they also get a non-exclusive
    claim, which lists them as unsure.
    """
    claims = [_claim("sentence", statement.topic, values=values)] if is_single and statement.is_single else []
    words, names = english.bag(statement.about), english.names(statement.about)
    shared = [word for word in words if word.split()[0] not in names] if names else []
    subject = [word for word in words if word not in shared]
    return claims + [
        _claim("near", subject, word.removesuffix("s"), statement.kind == NUMBER, values=values, exclusive=False)
        for word in shared or [""]
    ]


def _has_many(fact: Fact, phrases: Sequence[str | None], many: Sequence[str]) -> bool:
    relation = english.plain((fact.relation or "").replace("_", " "))
    # Only lower-case words count, so that a name such as Friends says nothing about its relation.
    wording = " ".join([relation, *(phrase.replace(fact.subject or "\0", " ") for phrase in phrases if phrase)])
    spaced = f" {' '.join(english.tokens(wording)).casefold()} "
    is_named = any(f" {english.plain(name.replace('_', ' '))} " in spaced for name in many)
    return is_named or bool(english.MANY.search(wording))


def _value(text: str) -> str:
    first, _, rest = (plain := english.plain(text)).partition(" ")
    return rest if rest and first in english.ARTICLES else plain


def _claim(*topic: object, values: tuple[str, ...], exclusive: bool = True) -> Claim:
    return Claim(content_hash(*topic), tuple(sorted(set(values))), exclusive)
