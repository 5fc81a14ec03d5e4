"""The block of recalled text that a program pastes into its prompts, and that must not be stored again."""

import json
import re
from contextlib import suppress
from dataclasses import replace

from agentmem_compilers.facts.recall.hits import HEADER, fact_line
from agentmem_compilers.models.request import CLOSING_TAG, OPENING_TAG, without_context, without_tags
from agentmem_stores.facts.erasure_marks import ErasureMarks, line_mark
from agentmem_stores.facts.incoming import IncomingChat
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.sources.conversations import USER

_BLOCK = re.compile(f"(?s){OPENING_TAG}\\r?\\n((?:(?!{OPENING_TAG}).)*?)\\r?\\n{CLOSING_TAG}")
_CANDIDATES = 200


def without_recalled(chat: IncomingChat, store: FactStore) -> IncomingChat:
    """Take what agentmem itself added out of the user's turns. Text that a user typed in the same tags stays."""
    conversation = chat.conversation

    def unless_ours(block: re.Match[str]) -> str:
        lines = [line.strip() for line in block[1].splitlines()]
        is_ours = HEADER in lines or all(_shows_a_fact(line, conversation.scope or "", store) for line in lines)
        return "" if is_ours and lines else block[0]

    turns = (
        replace(turn, text=_BLOCK.sub(unless_ours, without_context(turn.text)).strip()) if turn.role == USER else turn
        for turn in conversation.turns
    )
    return replace(chat, conversation=replace(conversation, turns=[turn for turn in turns if turn.text]))


def _shows_a_fact(line: str, scope: str, store: FactStore) -> bool:
    """Tell whether a line is one of the facts that this scope sees, or saw before it was forgotten."""
    text = line.replace("&lt;", "<")
    with suppress(ValueError):
        text = json.loads(text).encode().decode() if text.startswith('"') else text
    if ErasureMarks(store.database).among(line_mark(owner, words) for owner in {scope, ""} for words in {line, text}):
        return True
    entries = store.entries_of(key for words in {line, text} for key in store.with_phrase(words, scope)[:_CANDIDATES])
    return any(without_tags(fact_line(entry.fact.text)) == line for entry in entries.values())
