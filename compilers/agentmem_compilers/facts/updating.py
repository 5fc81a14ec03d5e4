"""Giving one fact or turn new words under its id. The old words stay as history, and are no longer found."""

from dataclasses import replace

from agentmem_compilers.facts.conversations.keeping import keep_conversations
from agentmem_compilers.facts.routing.intake import claims_of, given_record
from agentmem_compilers.models.runtime import Runtime
from agentmem_stores.errors import InputError
from agentmem_stores.facts.ledger import IN_FORCE, FactStore
from agentmem_stores.facts.ledger_writer import Arrival, open_writer
from agentmem_stores.facts.records import LedgerEntry, plain
from agentmem_stores.facts.turns import IS_CURRENT, StoredTurn

_SOURCE = "update"


def update_memory(store: FactStore, runtime: Runtime, id: str, scope: str, text: str) -> bool:
    """Return False if the scope owns nothing with this id. The empty scope owns the memories that have no owner."""
    with store.reading():
        now = store.now()
        turns = store.turns.select(f"id = ? AND scope = ? AND {IS_CURRENT}", id, scope)
        entries = store.entries(f"? IN (id, listed) AND scope = ? AND {IN_FORCE}", id, scope, now)
    if turns:
        _update_turn(store, runtime, turns[0], text)
    elif entries:
        _update_fact(store, runtime, max(entries, key=lambda entry: (entry.holds_at(now), entry.key)), text)
    return bool(turns or entries)


def _update_turn(store: FactStore, runtime: Runtime, turn: StoredTurn, text: str) -> None:
    if text.strip() == turn.text:
        return
    name = turn.id.removeprefix(f"{turn.conversation}#")
    message = {"role": turn.role, "content": text, "id": name, "date": turn.date}
    message |= {"name": turn.speaker} if turn.speaker != turn.role else {}
    record = turn.metadata | {"id": turn.conversation, "messages": [message]}
    if not keep_conversations(given_record(record, _SOURCE, turn.scope or None).conversations, store, runtime).new:
        raise InputError(f"{turn.id} is unchanged: its conversation has a turn in those words, or they were forgotten")


def _update_fact(store: FactStore, runtime: Runtime, entry: LedgerEntry, text: str) -> None:
    ((checked, _),) = given_record({"text": text}, _SOURCE, entry.fact.scope).facts.values()
    if checked.text == entry.fact.text:
        return
    valid_from = None if entry.holds_at(store.now()) else entry.fact.valid_from
    fact = replace(entry.fact, text=checked.text, id=entry.id, answers=(), valid_from=valid_from)
    vectors = runtime.encoder.documents([fact.text], store.space.document_prompt)
    arrival = Arrival(fact, _SOURCE, plain(fact.subject or ""), claims_of(fact), returns=True)
    with open_writer(store.path) as writer, writer.change() as touched:
        if not writer.surviving([entry.key]):
            raise InputError(f"{entry.id} was forgotten meanwhile")
        touched |= writer.insert([arrival], vectors)
        if not writer.entries_of([entry.key])[entry.key].successor:  # only an id that the user gave ties versions
            touched |= writer.end([entry.key])
