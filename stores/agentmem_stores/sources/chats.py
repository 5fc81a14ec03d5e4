"""Reads chat histories as sections, one for each exchange. The date goes into the text, as vectors have no order."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.messages import part_text
from agentmem_stores.sources.sections import Section
from agentmem_stores.sources.tables import field_name

TURN_LISTS = ("messages", "conversations", "chat_messages")
SPEAKER = ("role", "from", "sender", "speaker")
CONTENT = ("content", "value", "text")
DATE = ("date", "timestamp", "created_at", "create_time")
TURN_FIELDS = (*SPEAKER, *CONTENT, *DATE, "name")
ASSISTANT_ROLES = {"assistant", "gpt", "ai", "bot", "model", "tool", "function"}
_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "system": "system"}
_UNSPOKEN_ITEM = re.compile(r"_(?:call|output)$|^mcp_|^(?:reasoning|compaction|item_reference)$")
_CHAT_ROLES = {"user", "human", "system", *ASSISTANT_ROLES}


@dataclass(frozen=True)
class ChatTurn:
    """One turn of a chat history. `omitted` counts parts that are not text, such as images and tool calls."""

    speaker: str
    text: str
    date: str | None
    omitted: int
    name: str | None = None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.speaker})" if self.name and self.name != self.speaker else self.speaker


def read_turn(fields: Fields) -> ChatTurn:
    speaker = fields.text(next(filter(fields.has, SPEAKER), "role"))
    content: object = next((fields.raw(name) for name in CONTENT if fields.has(name)), [])
    parts = [part_text(part) if isinstance(part, dict) else part for part in _as_list(content)]
    texts = [str(part) for part in parts if isinstance(part, str | int | float)]
    omitted = len(parts) - len(texts) + bool(fields.extra.get("tool_calls"))
    speaker = "user" if speaker.lower() == "human" else speaker
    return ChatTurn(speaker, "\n".join(texts).strip(), read_date(fields), omitted, _text_field(fields, "name"))


def attribution(fields: Fields) -> str:
    """The "[date] speaker: " prefix for a record that is a chat turn. It is empty for any other record."""
    fields = fields.widened(TURN_FIELDS)
    speaker = next(filter(None, (_text_field(fields, name) for name in SPEAKER[1:])), None)
    if not speaker and (role := _text_field(fields, "role") or "").lower() in _CHAT_ROLES:
        speaker = role  # Any other `role` is more likely a job title.
    if not speaker:
        return ""
    date = read_date(fields) if not any(isinstance(fields.raw(n), dict | list) for n in DATE if fields.has(n)) else None
    return _date_prefix(date) + ChatTurn(speaker, "", None, 0, _text_field(fields, "name")).label + ": "


def is_turn_of_a_chat(metadata: Mapping[str, Any]) -> bool:
    """Tell by its other fields whether a record with a `text` is a turn. A `role` or `from` may mean something else."""
    speakers = {field_name(name): value for name, value in metadata.items() if isinstance(value, str) and value.strip()}
    roles = {speakers.get(name, "").strip().lower() for name in ("role", "from")}
    return bool(roles & _CHAT_ROLES or speakers.keys() & {"speaker", "sender"})


def _text_field(fields: Fields, name: str) -> str | None:
    return fields.optional(name) if fields.has(name) and isinstance(fields.raw(name), str) else None


def _date_prefix(date: str | None) -> str:
    return f"[{date}] " if date else ""


def turn_records(fields: Fields) -> list[Fields]:
    return fields.records(next(filter(fields.has, TURN_LISTS), "messages"), TURN_FIELDS, _as_chat_message)


def _as_chat_message(item: Any) -> Any:
    """LangChain's messages, and the items of OpenAI's Responses API and Agents SDK, have a `type` and often no role."""
    if not isinstance(item, dict) or not isinstance(kind := item.get("type"), str):
        return item
    message = item["data"] if item.keys() == {"type", "data"} and isinstance(item["data"], dict) else item
    if "additional_kwargs" in message:
        role = message.get("role") or _LANGCHAIN_ROLES.get(kind.lower().removesuffix("messagechunk"), "tool")
        # LangChain makes up such an id each time that a message is built, so it identifies nothing.
        id = None if str(message.get("id")).startswith("lc_") else message.get("id")
        return {"role": role, "content": message.get("content", ""), "name": message.get("name"), "id": id}
    return {"role": "tool", "content": ""} if _UNSPOKEN_ITEM.search(kind) and "role" not in item else item


def read_date(fields: Fields) -> str | None:
    """The record's date. A Unix timestamp becomes YYYY-MM-DD, and any other spelling stays as it was written."""
    text = written_date(fields)
    return moment.date().isoformat() if text and (moment := unix_time(text)) else text


def written_date(fields: Fields) -> str | None:
    return next(filter(None, map(fields.optional, DATE)), None)


def unix_time(text: str) -> datetime | None:
    """The time that a number of seconds or milliseconds stands for. None if the text is no such number."""
    with suppress(ValueError, OverflowError, OSError):
        if (seconds := float(text)) > 1e8:
            return datetime.fromtimestamp(seconds / 1000 if seconds > 1e11 else seconds, UTC)
    return None


def chat_sections(turns: Iterable[ChatTurn], date: str | None = None) -> list[Section]:
    """One section for each exchange. An assistant's turn stays in the section of the turn that it answers."""
    exchanges: list[tuple[int, list[ChatTurn]]] = []
    for number, turn in enumerate(turns, 1):
        if turn.text and exchanges and turn.speaker.lower() in ASSISTANT_ROLES:
            exchanges[-1][1].append(turn)
        elif turn.text:
            exchanges.append((number, [turn]))
    return [_exchange(exchange, exchange[0].date or date, f"#turn={number}") for number, exchange in exchanges]


def _exchange(turns: list[ChatTurn], date: str | None, place: str) -> Section:
    """A chunk that starts within a long turn is given the turn's date and speaker again."""
    lines, contexts, start = list[str](), [], 0
    for turn in turns:
        when = _date_prefix(turn.date or date)
        is_dated = not lines or when[:11] != _date_prefix(date)[:11]  # The same day is not repeated.
        lines.append(f"{when if is_dated else ''}{turn.label}: {turn.text}")
        contexts += [(start, "" if is_dated else when.strip()), (start + 1, f"{when}{turn.label}:")]
        start += len(lines[-1]) + 1
    return Section("\n".join(lines), [0], [place], contexts=contexts)


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
