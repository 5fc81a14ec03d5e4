"""Putting conversations into a store. This needs no language model, and the turns are on disk when it returns."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from agentmem_compilers.facts.conversations.pasted import without_recalled
from agentmem_compilers.models.embedding.acts import INSTRUCTION, VITAL
from agentmem_compilers.models.embedding.chunking import Chunker
from agentmem_compilers.models.runtime import Need, Runtime
from agentmem_compilers.progress import Note, Progress, Step
from agentmem_stores.artifact import Array
from agentmem_stores.collection.records import Space
from agentmem_stores.errors import ArtifactError
from agentmem_stores.facts import incoming
from agentmem_stores.facts.incoming import IncomingChat
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.ledger_writer import Arrival, FactWriter, open_writer
from agentmem_stores.facts.new_turns import (
    TurnPlan,
    claim_entry,
    drop_notes_of_removed_entries,
    plan_turns,
    store_turns,
)
from agentmem_stores.facts.records import GUESSED_AS, MAX_FACT_CHARACTERS, is_first_person, is_vital
from agentmem_stores.facts.turns import StoredTurn
from agentmem_stores.sources.conversations import USER, Said
from agentmem_stores.sources.kinds import Fact
from agentmem_stores.sources.sections import Section

_SENTENCE = re.compile(r"(?<=[.!?])\s+|\n")
_PASSAGE_TOKENS = 160
_PASSAGES_A_BATCH = 32
_PROFILE_CHARACTERS = 300  # every prompt gets the profile, so a longer sentence stays out of it
_SENTENCES_AT_AN_END = 3
_TURNS_A_COMMIT = 2048
_ENTRIES_A_COMMIT = 32


@dataclass
class KeptTurns:
    """`keys` are those of the turns given, but for the `forgotten` ones. `new` are the turns that the store lacked."""

    keys: list[int] = field(default_factory=list)
    new: list[StoredTurn] = field(default_factory=list)
    left_out: int = 0
    forgotten: int = 0


def keep_conversations(given: Sequence[IncomingChat], store: FactStore, runtime: Runtime) -> KeptTurns:
    """Store conversations. Each is stored whole or not at all."""
    kept, part, size = KeptTurns(left_out=sum(chat.conversation.left_out for chat in given)), [], 0
    for done, chat in enumerate(given, 1):
        part.append(chat)
        if (size := size + len(chat.conversation.turns)) >= _TURNS_A_COMMIT or done == len(given):
            _keep(part, store, _TurnEncoder(runtime, store.space), kept)
            runtime.progress(Step("storing conversations", done, len(given)))
            part, size = [], 0
    return kept


def store_queued(store: FactStore, runtime: Runtime) -> list[int]:
    """Store the conversations that wait in the queue, whichever process put them there. Return their turns' keys."""
    entries, keys = incoming.queued_entries(store.path) if os.access(store.path, os.W_OK) else [], []
    if entries:
        runtime.add_need(Need("encoder", store.space.encoder, store.space.location, store.path))
        incoming.remove_abandoned_entries(store.path)
    try:
        for start in range(0, len(entries), _ENTRIES_A_COMMIT):
            batch = _readable(store, entries[start : start + _ENTRIES_A_COMMIT], runtime.progress)
            keys += keep_conversations([*batch], store, runtime).keys
    except OSError as error:  # the queue keeps them, and a full disk need not stop a search
        runtime.progress(Note(f"conversations wait in {store.path}, but are not searchable yet: {error}", True))
    return keys


def _readable(store: FactStore, entries: Sequence[str], progress: Progress) -> Iterator[IncomingChat]:
    for entry in entries:
        try:
            yield from filter(None, [incoming.read_entry(store.path, entry)])
        except ArtifactError as error:  # one damaged entry must not hold up the others
            progress(Note(str(error), warning=True))


def count_new_turns(store: FactStore, given: Iterable[IncomingChat], *, with_unread: bool) -> int:
    keys = [key for chat in given for key in _plan(store, chat).match.keys]
    return keys.count(None) + (len(store.turns.unread([key for key in keys if key])) if with_unread else 0)


def fact_of(turn: StoredTurn, sentence: str, guess: str | None = None) -> Arrival:
    """Make a fact of a sentence from a turn. With a `guess` at its speech act, it joins the profile.

    The fact makes no claim, so it supersedes nothing. Recall links it to related facts instead, and shows them by date.
    """
    text = (sentence if turn.speaker == USER else f"{turn.speaker}: {sentence}")[:MAX_FACT_CHARACTERS]
    extra = {GUESSED_AS: guess} if guess else {}
    fact = Fact(text, None, None, (), (), None, None, turn.date, turn.scope or None, extra)
    return Arrival(fact, turn.source, "", (), turn.key)


def _plan(store: FactStore, chat: IncomingChat) -> TurnPlan:
    with store.reading():
        return plan_turns(store.database, without_recalled(chat, store), store.now())


class _TurnEncoder:
    """Splits turns into passages and encodes them. Results are cached, so each text is encoded once."""

    def __init__(self, runtime: Runtime, space: Space) -> None:
        self._runtime, self._space, self._prompt = runtime, space, space.document_prompt
        self._passages: dict[tuple[str, str], list[tuple[str, Array]]] = {}

    def prepare(self, turns: Iterable[Said]) -> None:
        if not (missing := [*dict.fromkeys(key for turn in turns if (key := _key(turn)) not in self._passages)]):
            return
        encoder = self._runtime.encoder
        documents = [(name, [Section.at(text)]) for name, text in missing]
        chunks = list(Chunker(encoder, self._prompt, _PASSAGE_TOKENS).split(documents))
        vectors = iter(
            encoder.fitted_documents([text for parts in chunks for _, text in parts], self._prompt, _PASSAGES_A_BATCH)
        )
        for key, parts in zip(missing, chunks, strict=True):
            self._passages[key] = [(chunk.text, next(vectors)) for chunk, _ in parts]

    def passages_of(self, turn: Said) -> list[tuple[str, Array]]:
        self.prepare([turn])
        return self._passages[_key(turn)]

    def for_the_profile(self, turns: Sequence[StoredTurn]) -> list[tuple[Arrival, Array]]:
        """Return the sentences that state something vital, such as an allergy, or give a standing instruction."""
        said = [(turn, sentence) for turn in turns for sentence in _sentences(turn)]
        vectors = [self.passages_of(sentence)[0][1] for _, sentence in said]
        acts = self._runtime.acts(self._space).of([sentence.text for _, sentence in said], vectors) if said else []
        found = []
        for (turn, sentence), vector, act in zip(said, vectors, acts, strict=True):
            if act in (VITAL, INSTRUCTION):
                found.append((fact_of(turn, sentence.text, act), vector))
            elif is_vital(sentence.text) and is_first_person(sentence.text):  # a missed allergy costs too much
                found.append((fact_of(turn, sentence.text), vector))
        return found


def _key(turn: Said) -> tuple[str, str]:
    """Return the title and the text that the encoder reads. The title is the speaker's name, but never a bare role."""
    return turn.speaker if turn.speaker != turn.role else "", turn.text


def _keep(given: Sequence[IncomingChat], store: FactStore, turn_encoder: _TurnEncoder, kept: KeptTurns) -> None:
    """Store one batch. Turns are encoded before the store is locked, and matched against it again once it is."""
    plans, entries = [_plan(store, chat) for chat in given], [*filter(None, (one.entry for one in given))]
    if not (lacking := [turn for plan in plans for turn in plan.lacking]) and not entries:
        kept.keys += [key for plan in plans for key in plan.match.keys if key]
        kept.forgotten += sum(plan.forgotten for plan in plans)
        return
    turn_encoder.prepare([*lacking, *(sentence for turn in lacking for sentence in _sentences(turn))])
    with open_writer(store.path) as writer:
        _write(given, writer, turn_encoder, kept)
        for entry in entries:
            incoming.remove_entry(store.path, entry)


def _write(given: Sequence[IncomingChat], writer: FactWriter, turn_encoder: _TurnEncoder, kept: KeptTurns) -> None:
    with writer.change() as touched:
        database, new, edited = writer.database, list[int](), list[int]()
        drop_notes_of_removed_entries(database)
        for claimed in filter(None, (claim_entry(database, one.entry) if one.entry else one for one in given)):
            chat = without_recalled(claimed, writer)
            plan, keys, replaced = store_turns(database, chat, writer.now(), turn_encoder.passages_of)
            edited += [*replaced, *keys] if replaced else []
            kept.keys += keys
            kept.forgotten += plan.forgotten
            new += [key for key, before in zip(keys, plan.match.keys, strict=True) if before is None]
        kept.new += (turns := [*writer.turns.by_key(new).values()])
        if standing := turn_encoder.for_the_profile(turns):
            arrivals, vectors = zip(*standing, strict=True)
            touched |= writer.insert(arrivals, np.stack(vectors))
        if edited:
            touched |= writer.follow_edits(edited)


def _sentences(turn: Said | StoredTurn) -> list[Said]:
    """Return the sentences of a user's turn that could join the profile.

    Of a long turn, such as a pasted document, only those at its ends and those with a vital word are encoded.
    """
    texts = [text.strip() for text in _SENTENCE.split(turn.text) if text.strip()] if turn.role == USER else []
    ends = {*texts[:_SENTENCES_AT_AN_END], *texts[-_SENTENCES_AT_AN_END:]}
    fitting = (text for text in texts if len(text) <= _PROFILE_CHARACTERS and any(map(str.isalpha, text)))
    return [Said(USER, USER, text) for text in fitting if text in ends or is_vital(text)]
