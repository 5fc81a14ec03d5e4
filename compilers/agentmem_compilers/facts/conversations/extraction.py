"""Having a model write facts from users' turns. It sees one turn at a time, and never a reply or a tool's result.

Each fact is checked against its turn. In doubt the fact is dropped, since the turn stays.
"""

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from datetime import date

from agentmem_compilers.facts import english
from agentmem_compilers.facts.conversations.keeping import fact_of
from agentmem_compilers.models.generator import Decoding, Reply
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Step
from agentmem_stores.errors import AgentmemError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.ledger_writer import Arrival, open_writer
from agentmem_stores.facts.turns import StoredTurn
from agentmem_stores.sources.dates import with_dates_resolved
from agentmem_stores.sources.messages import Message

Write = Callable[[Sequence[Request], Decoding], list[Reply]]

_SYSTEM = (
    "You take notes on what a person tells you, to remember it months later. List the lasting facts in their message: "
    "people, places, work, plans, dates, numbers, likes and dislikes. Write each as one short sentence in the first "
    'person that makes sense alone, on a line that starts with "- ". Leave out their questions and passing feelings. '
    'Do not answer them. If the message has no such fact, write "- none".'
)
_EXAMPLES = (
    (
        "I'm a bit stressed, my sister Ines moved to Graz on 4 March 2021 and she wants me to visit. Any train tips?",
        "- My sister Ines moved to Graz on 4 March 2021.",
    ),
    ("Thanks, that makes sense. Should I buy a boat, or is that silly?", "- none"),
    (
        "I run a bakery with Omar, we raised the price of rye to $6 and I never work Sundays, so how do I plan shifts?",
        "- I run a bakery with Omar.\n- We raised the price of rye at my bakery to $6.\n- I never work Sundays.",
    ),
)
_LINE = re.compile(r"\s*(?:[-*\u2022]|\d+[.)])\s+(.+)")
_PIECE_CHARACTERS = 1200
_PIECES = 4
_REPLY_TOKENS = 96
_FACTS_A_PIECE = 6

_SHARED_WORDS = 0.75  # the share of a fact's words that its turn must have
_STEM = 4  # words are compared by their first letters, so that "works" is "working"
_FEWEST_WORDS = 3
_MOST_WORDS = 45
_CLAUSE = re.compile(r"[.!?;:,](?:\s|$)|\n| (?:and|but|so|because|though|although|since|while) ")
_SUPPOSING = re.compile(r"(?i)^\W*(?:should|could|would|what if|if|maybe|perhaps|suppose|imagine|do|am)\b")
_NEEDS_CONTEXT = re.compile(r"(?i)(?:he|she|it|they|this|that|these|those|his|her|their|you|your)\b")
_REQUEST = re.compile(
    r"(?i)^I(?: am|['\u2019]m| was)? (?:wonder|ask|curious|not sure|unsure"
    r"|(?:want|would like|need)(?: to (?:know|ensure|make sure|understand)| help| advice| you))"
)
_PRONOUNS = {"my", "we", "our", "m", "ve", "ll", "d", "re"}


@dataclass
class WrittenFacts:
    """What a model wrote. `facts` counts the new facts, and `dropped` the rejected proposals by reason.

    `unread` counts the turns that a `problem` kept it from. They are tried again when their conversation is next added.
    """

    facts: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    unread: int = 0
    problem: str | None = None


def write_facts(
    store: FactStore, runtime: Runtime, keys: Collection[int], write: Write, batch_size: int
) -> WrittenFacts:
    """Write facts from those of these turns that no model has read.

    Each batch is committed at once, and a failure of the model ends the work.
    """
    turns, written = sorted(store.turns.unread(keys), key=lambda turn: len(turn.text)), WrittenFacts()
    for start in range(0, len(turns), batch_size):
        runtime.progress(Step("writing facts", start, len(turns)))
        batch = turns[start : start + batch_size]
        pieces = [(turn, piece) for turn in batch for piece in _pieces(turn)]
        try:
            replies = write([_request(piece) for _, piece in pieces], Decoding(_REPLY_TOKENS, batch_size=batch_size))
        except AgentmemError as error:
            written.unread, written.problem = len(turns) - start, str(error)
            return written
        arrivals = [
            fact_of(turn, sentence)
            for (turn, piece), reply in zip(pieces, replies, strict=True)
            for sentence in _supported(reply, piece, written.dropped)
        ]
        written.facts += _store(store, runtime, batch, arrivals)
    runtime.progress(Step("writing facts", len(turns), len(turns)))
    return written


def _pieces(turn: StoredTurn) -> list[str]:
    """Split the start of a turn into pieces for the model. The rest of a long turn is mostly pasted text.

    Relative dates are resolved here, since small models cannot count days.
    """
    text = with_dates_resolved(turn.text[: _PIECES * _PIECE_CHARACTERS], date.fromisoformat(turn.date[:10]))
    return textwrap.wrap(text, _PIECE_CHARACTERS)


def _request(piece: str) -> Request:
    shown = [Message(role, text) for pair in _EXAMPLES for role, text in zip(("user", "assistant"), pair, strict=True)]
    return Request((*shown, Message("user", piece)), _SYSTEM)


def _supported(reply: Reply, piece: str, dropped: Counter[str]) -> list[str]:
    lines = reply.text.splitlines()
    whole_lines = lines[:-1] if reply.truncated else lines
    proposed = [found[1].strip() for line in whole_lines if (found := _LINE.fullmatch(line))]
    if reply.truncated or not proposed:
        dropped["it was cut short" if reply.truncated else "the reply is no list"] += 1
    facts = [text for text in dict.fromkeys(proposed) if text.rstrip(".").lower() != "none"][:_FACTS_A_PIECE]
    objections = [objection(text, piece) for text in facts]
    dropped.update(filter(None, objections))
    return [text for text, reason in zip(facts, objections, strict=True) if not reason]


def _store(store: FactStore, runtime: Runtime, turns: Sequence[StoredTurn], arrivals: Sequence[Arrival]) -> int:
    """Store the facts and return how many are new. A turn that was forgotten or read meanwhile gives none."""
    vectors = runtime.encoder.documents([a.fact.text for a in arrivals] or [""], store.space.document_prompt)
    with open_writer(store.path) as writer, writer.change() as touched:
        unread = {turn.key for turn in writer.turns.unread([turn.key for turn in turns])}
        rows = [row for row, arrival in enumerate(arrivals) if arrival.turn in unread]
        touched |= writer.insert([arrivals[row] for row in rows], vectors[rows])
        writer.turns.mark_read(unread)
        return len(touched)


def objection(fact: str, turn: str) -> str | None:
    """Return the reason why the fact must be dropped, or None if the turn supports it."""
    if not _FEWEST_WORDS <= len(fact.split()) <= _MOST_WORDS and fact.isascii():
        return "it is not one short sentence"
    if "?" in fact or _REQUEST.match(fact):
        return "it is a request, not a fact"
    if _NEEDS_CONTEXT.match(fact):
        return "it does not stand alone"
    if english.names(fact, first=False) - set(english.content(turn)) - set(english.tokens(turn.casefold())):
        return "it has a name or a number that the turn lacks"
    stems = _stems(fact)
    if not stems or len(stems & _stems(turn)) < _SHARED_WORDS * len(stems):
        return "the turn does not say it"
    clause = max(_CLAUSE.split(turn), key=lambda clause: len(stems & _stems(clause)))
    if _is_denial(clause) != _is_denial(fact) and (_is_denial(clause) or not _is_denial(turn)):
        return "the turn says the opposite"
    if _SUPPOSING.match(clause):
        return "the turn only supposes it"
    return None


def _stems(text: str) -> set[str]:
    return {word[:_STEM].casefold() for word in english.content(text) if word not in _PRONOUNS}


def _is_denial(text: str) -> bool:
    return bool(english.NEGATION.search(text.casefold()))
