"""Documents from one file: text, Markdown, HTML, PDF, docx, records or chat histories."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources import chats, markup
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.records import SUFFIXES, RecordKind, Records, stream_records
from agentmem_stores.sources.sections import Section
from agentmem_stores.sources.tables import has_header
from agentmem_stores.sources.text import STDIN, decode_text, display_name, read_bytes

_MARKDOWN, _HTML = (".md", ".markdown", ".mdx"), (".html", ".htm", ".xhtml")
_TEXT = (".txt", ".text", ".rst", ".adoc", ".org", ".tex", ".log")
_RECORDS = tuple(suffix for suffix in SUFFIXES if suffix not in _TEXT)
DOCUMENT_SUFFIXES = (*_TEXT, *_MARKDOWN, *_HTML, ".pdf", ".docx", *_RECORDS)
_CONTROL = re.compile("[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_MAX_CONTROL_SHARE = 0.05


@dataclass(frozen=True)
class SourceDocument:
    """`sections` reads the text, which a document whose `hash` is known never needs.

    A whole file has no `line` and no `id`. A record has a `line`, and an `id` if it was given one.
    """

    hash: str
    sections: Callable[[], list[Section]]
    line: int | None = None
    id: str | None = None
    title: str = ""
    scope: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class Findings:
    """`skipped` has bad records; `warnings`, anything else that was left out; `notes`, what is merely of interest."""

    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Entry:
    """One record: a text, a conversation, or one turn of a conversation that fills the file."""

    fields: Fields
    text: str | None
    turns: list[chats.Turn]
    is_turn: bool


def read_documents(
    path: Path, findings: Findings, *, encoding: str = "utf-8", skip_bad: bool = False, data: bytes | None = None
) -> Iterator[SourceDocument]:
    """`data` is the file's contents, if they have been read already."""
    name, suffix = display_name(path), path.suffix.lower()
    if suffix not in _RECORDS:
        data = read_bytes(path) if data is None else data
        suffix = suffix if suffix in DOCUMENT_SUFFIXES else _suffix_by_content(data, name, encoding, path == STDIN)
    if suffix in _RECORDS:
        yield from _from_records(path, findings, encoding, skip_bad, data)
    else:
        assert data is not None
        yield SourceDocument(content_hash(data, encoding), partial(_sections, data, name, suffix, encoding, findings))


def _suffix_by_content(data: bytes, name: str, encoding: str, is_stdin: bool) -> str:
    if data.startswith(b"%PDF-") or (is_stdin and data.startswith(b"PK\x03\x04")):
        return ".pdf" if data.startswith(b"%") else ".docx"
    text = _text(data, name, encoding).lstrip()
    if re.match(r"<(!doctype html|html)\b", text, re.IGNORECASE):
        return ".html"
    is_records = re.match(r'\{\s*"|\[\s*[{"]|- +(id|text|title):\s', text) or has_header(text, ["text"])
    return ".json" if is_stdin and is_records else ".txt"


def _text(data: bytes, name: str, encoding: str) -> str:
    try:
        text = decode_text(data, name, encoding)
    except InputError as error:
        if b"\0" not in data:
            raise
        raise InputError(f"{name} is a binary file, or text that needs an --encoding such as utf-16le") from error
    if len(_CONTROL.findall(text)) > _MAX_CONTROL_SHARE * len(text):
        raise InputError(f"{name} is a binary file, not text")
    return text


def _sections(data: bytes, name: str, suffix: str, encoding: str, findings: Findings) -> list[Section]:
    if suffix == ".pdf":
        return markup.pdf_sections(data, name, findings.warnings)
    if suffix == ".docx":
        return markup.docx_sections(data, name)
    text = _text(data, name, encoding)
    return markup.html_sections(text) if suffix in _HTML else [Section.by_lines(text, is_markdown=suffix in _MARKDOWN)]


def _entry(fields: Fields, number: int) -> _Entry:
    for name in ("id", "uuid", "title", "scope"):
        if "\0" in (fields.optional(name) or ""):  # SQLite's JSON functions would end the text there
            raise fields.error(name, "has a NUL character")
    if any(map(fields.has, (*chats.TURN_LISTS, "mapping"))):
        chats.read_date(fields.widened(chats.DATE))
        return _Entry(fields, fields.optional("text"), chats.read_turns(fields), False)
    if not fields.has("text"):
        turn = fields.widened(chats.SPEAKER + chats.CONTENT + chats.DATE)
        if any(map(turn.has, chats.SPEAKER)):
            return _Entry(fields, None, [chats.read_turn(turn)], True)
        found = f"; the record has {', '.join(map(ascii, list(fields.extra)[:6]))}" if fields.extra else ""
        raise fields.error("text", f"(or messages) is missing or empty{found}")
    return _Entry(fields, fields.text("text"), [], False)


_ENTRY = RecordKind(
    "document", ("text", *chats.TURN_LISTS, "content"), ("id", "uuid", "title", "scope", "mapping"), _entry
)


def _from_records(
    path: Path, findings: Findings, encoding: str, skip_bad: bool, data: bytes | None
) -> Iterator[SourceDocument]:
    found, omitted = Records[_Entry](skipped=findings.skipped, notes=findings.notes), 0
    loose: dict[str, tuple[int, list[chats.Turn]]] = {}  # single turns, by scope
    for line, entry in stream_records(path, _ENTRY, found, encoding=encoding, skip_bad=skip_bad, data=data):
        fields = entry.fields
        scope, omitted = fields.optional("scope") or "", omitted + sum(turn.omitted for turn in entry.turns)
        if entry.is_turn:
            loose.setdefault(scope, (line, []))[1].extend(entry.turns)
            continue
        sections = [Section.at(entry.text)] if entry.text else []
        if entry.turns:
            sections += chats.chat_sections(entry.turns, chats.read_date(fields.widened(chats.DATE)))
        title, id = fields.optional("title") or "", fields.optional("id") or fields.optional("uuid")
        metadata = fields.extra | ({"content": fields.raw("content")} if fields.has("content") else {})
        yield _held(sections, line, id, title, scope, metadata)
    for scope, (line, turns) in loose.items():
        sections = chats.chat_sections(turns)
        is_whole_file = len(loose) == 1 and not scope
        yield _held(sections, None if is_whole_file else line, None, "", scope, {})
    if omitted:
        findings.warnings.append(f"{display_name(path)}: left out {omitted} part(s) that are not text, such as images")


def _held(
    sections: list[Section], line: int | None, id: str | None, title: str, scope: str, metadata: dict[str, Any]
) -> SourceDocument:
    hash = content_hash(
        [(section.text, section.places) for section in sections], title, scope, repr(sorted(metadata.items()))
    )
    return SourceDocument(hash, lambda: sections, line, id, title, scope, metadata)
