"""Putting conversations into a store. This needs no language model, and the turns are on disk when it returns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from agentmem_compilers.lifecycle.settings import MAX_FACT_CHARACTERS
from agentmem_compilers.models.chunking import Chunker
from agentmem_compilers.models.memory import without_context
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Step
from agentmem_stores.artifact import Array
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.marks import is_first_person, is_vital
from agentmem_stores.facts.threads import place_conversation, store_turns
from agentmem_stores.facts.turns import Turn
from agentmem_stores.facts.writing import Arrival, open_generator
from agentmem_stores.sources.conversations import USER, Conversation, Said
from agentmem_stores.sources.kinds import Fact
from agentmem_stores.sources.sections import Section

OPENING, CLOSING = "<memories>", "</memories>"
"""These tags enclose recalled text that a program pastes into its prompts, so that it is not stored again."""
_RECALLED = re.compile(f"(?s){OPENING}(?:(?!{OPENING}).)*?{CLOSING}")
_SENTENCE = re.compile(r"(?<=[.!?])\s+|\n")
_PASSAGE_TOKENS, _PROFILE_CHARACTERS, _TURNS_A_COMMIT, _BATCH = 160, 300, 2048, 32


@dataclass
class StoredTurns:
    """`keys` are the keys of all the turns given, and `new` are the turns that the store lacked."""

    keys: list[int] = field(default_factory=list)
    new: list[Turn] = field(default_factory=list)
    left_out: int = 0


def keep_conversations(
    given: Sequence[tuple[Conversation, str]], store: FactStore, runtime: Runtime, *, is_live: bool = False
) -> StoredTurns:
    """Store conversations, each given with its FILE:LINE.

    Each is stored whole or not at all. See `place_conversation` for `is_live`.
    """
    kept, part, size = StoredTurns(left_out=sum(conversation.left_out for conversation, _ in given)), [], 0
    for done, (conversation, source) in enumerate(given, 1):
        if (conversation := without_recalled(conversation)).turns:
            part.append((conversation, source))
        if (size := size + len(conversation.turns)) >= _TURNS_A_COMMIT or done == len(given):
            _keep(part, store, _TurnEncoder(runtime, store.space.document_prompt), is_live, kept)
            runtime.progress(Step("storing conversations", done, len(given)))
            part, size = [], 0
    return kept


def count_new_turns(store: FactStore, conversations: Iterable[Conversation], *, with_unread: bool) -> int:
    keys = [
        key
        for given in map(without_recalled, conversations)
        if given.turns
        for key in _stored_keys(store, given, False)
    ]
    return keys.count(None) + (len(store.turns.unread([key for key in keys if key])) if with_unread else 0)


def without_recalled(conversation: Conversation) -> Conversation:
    turns = (
        replace(turn, text=_RECALLED.sub("", without_context(turn.text)).strip()) if turn.role == USER else turn
        for turn in conversation.turns
    )
    return replace(conversation, turns=[turn for turn in turns if turn.text])


def fact_of(turn: Turn, sentence: str) -> Arrival:
    """Make a fact of a sentence from a turn.

    The fact makes no claim, so it supersedes nothing. Recall links it to related facts instead, and shows them by date.
    """
    text = (sentence if turn.speaker == USER else f"{turn.speaker}: {sentence}")[:MAX_FACT_CHARACTERS]
    fact = Fact(text, None, None, (), (), None, None, turn.date, turn.scope or None, {})
    return Arrival(fact, turn.source, "", (), turn.key)


def _stored_keys(store: FactStore, conversation: Conversation, is_live: bool) -> list[int | None]:
    with store.reading():
        return place_conversation(store.database, conversation, is_live=is_live).keys


class _TurnEncoder:
    """Splits turns into passages and encodes them. Results are cached, so each text is encoded once."""

    def __init__(self, runtime: Runtime, prompt: str) -> None:
        self._runtime, self._prompt = runtime, prompt
        self._passages: dict[tuple[str, str], list[tuple[str, Array]]] = {}

    def prepare(self, turns: Iterable[Said]) -> None:
        if not (missing := [*dict.fromkeys(key for turn in turns if (key := _key(turn)) not in self._passages)]):
            return
        encoder = self._runtime.encoder
        documents = [(name, [Section.at(text)]) for name, text in missing]
        chunks = list(Chunker(encoder, self._prompt, _PASSAGE_TOKENS).split(documents))
        vectors = iter(encoder.fitted_documents([text for parts in chunks for _, text in parts], self._prompt, _BATCH))
        for key, parts in zip(missing, chunks, strict=True):
            self._passages[key] = [(chunk.text, next(vectors)) for chunk, _ in parts]

    def passages_of(self, turn: Said) -> list[tuple[str, Array]]:
        self.prepare([turn])
        return self._passages[_key(turn)]


def _key(turn: Said) -> tuple[str, str]:
    """Return the title and the text that the encoder reads. The title is the speaker's name, but never a bare role."""
    return turn.speaker if turn.speaker != turn.role else "", turn.text


def _keep(
    given: Sequence[tuple[Conversation, str]],
    store: FactStore,
    turn_encoder: _TurnEncoder,
    is_live: bool,
    kept: StoredTurns,
) -> None:
    """Store one batch. Turns are encoded before the store is locked, and matched against it again once it is."""
    known = [_stored_keys(store, conversation, is_live) for conversation, _ in given]
    pairs = (pair for (c, _), keys in zip(given, known, strict=True) for pair in zip(c.turns, keys, strict=True))
    if not (lacking := [turn for turn, key in pairs if key is None]):
        kept.keys += [key for keys in known for key in keys if key]
        return
    vital = [Said(USER, USER, sentence) for turn in lacking for sentence in _vital_sentences(turn)]
    turn_encoder.prepare([*lacking, *vital])
    with open_generator(store.path) as writer, writer.change() as touched:
        new: list[int] = []
        for conversation, source in given:
            placement = place_conversation(writer.database, conversation, is_live=is_live)
            keys = store_turns(writer.database, conversation, placement, source, writer.now(), turn_encoder.passages_of)
            kept.keys += keys
            new += [key for key, before in zip(keys, placement.keys, strict=True) if before is None]
        kept.new += (turns := [*writer.turns.by_key(new).values()])
        if sentences := [(turn, sentence) for turn in turns for sentence in _vital_sentences(turn)]:
            vectors = np.stack(
                [turn_encoder.passages_of(Said(USER, USER, sentence))[0][1] for _, sentence in sentences]
            )
            touched |= writer.insert([fact_of(*pair) for pair in sentences], vectors)


def _vital_sentences(turn: Said | Turn) -> list[str]:
    """Return the sentences in which a user states something vital, such as an allergy, for the profile."""
    sentences = _SENTENCE.split(turn.text) if turn.role == USER and is_vital(turn.text) else []
    return [text for text in sentences if len(text) <= _PROFILE_CHARACTERS and is_vital(text) and is_first_person(text)]
