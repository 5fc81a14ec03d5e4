"""The text that a reader sees in HTML, PDF and docx files."""

import io
import logging
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from html.parser import HTMLParser

from agentmem_stores.errors import InputError, first_line
from agentmem_stores.sources.sections import Section
from agentmem_stores.sources.text import MAX_FILE_BYTES

_UNSEEN = {"script", "style", "template", "svg"}
_LINES = {"br", "li", "tr", "dt", "dd", "option"}
_PARAGRAPHS = {
    *("p", "div", "title", "h1", "h2", "h3", "h4", "h5", "h6", "pre", "blockquote", "table", "ul", "ol", "dl", "hr"),
    *("section", "article", "header", "footer", "nav", "aside", "main", "figure", "figcaption", "caption", "summary"),
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class _VisibleText(HTMLParser):
    """Runs of text, each with its line. A table's row stays on one line, so that its cells stay together."""

    def __init__(self) -> None:
        super().__init__()
        self.runs: list[tuple[str, int]] = []
        self._open = dict.fromkeys([*_UNSEEN, "pre"], 0)
        self._in_cell, self._gap = False, ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._boundary(tag, 1)
        if tag == "img" and (description := dict(attrs).get("alt")):
            self.handle_data(f" {description} ")

    def handle_endtag(self, tag: str) -> None:
        self._boundary(tag, -1)

    def handle_data(self, data: str) -> None:
        if any(self._open[tag] for tag in _UNSEEN):
            return
        for line, text in enumerate(data.split("\n"), self.getpos()[0]):
            if line > self.getpos()[0]:
                self._widen("\n" if self._open["pre"] else " ")
            shown = text if self._open["pre"] else " ".join(text.split())
            if text[:1].isspace() and not self._open["pre"]:
                self._widen(" ")
            if shown:
                if self.runs:
                    self.runs.append((self._gap, self.runs[-1][1]))
                self.runs.append((shown, line))
                self._gap = " " if text[-1].isspace() else ""

    def _boundary(self, tag: str, change: int) -> None:
        if tag in self._open:
            self._open[tag] = max(0, self._open[tag] + change)
        if tag in ("td", "th", "tr", "table"):
            self._in_cell = change > 0 and tag in ("td", "th")
        if tag in ("td", "th"):
            self._widen(" | ")
        elif tag in _LINES | _PARAGRAPHS:
            self._widen(" " if self._in_cell else "\n" if tag in _LINES else "\n\n")

    def _widen(self, gap: str) -> None:
        self._gap = max(self._gap, gap, key=["", " ", " | ", "\n", "\n\n"].index)


def html_sections(html: str) -> list[Section]:
    parser = _VisibleText()
    parser.feed(html)
    parser.close()
    starts, places, length = [0], [":1"], 0
    for text, line in parser.runs:
        if places[-1] != f":{line}":
            starts.append(length)
            places.append(f":{line}")
        length += len(text)
    return [Section("".join(text for text, _ in parser.runs), starts, places)]


def docx_sections(data: bytes, name: str) -> list[Section]:
    """A docx file has no pages or lines until it is laid out, so places count paragraphs."""
    import mammoth

    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{name} is encrypted, or in the old .doc format; save it as .docx without a password")
    with _unreadable(name, "docx"):
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_FILE_BYTES:
            raise InputError(f"{name} unpacks to more than the limit of {MAX_FILE_BYTES // 2**20} MiB; split it")
        without_bytes = mammoth.images.img_element(lambda image: {})
        text = html_sections(mammoth.convert_to_html(io.BytesIO(data), convert_image=without_bytes).value)[0].text
    starts = [match.start() for match in re.finditer(".+", text)] or [0]
    return [Section(text, starts, [f"#paragraph={number}" for number in range(1, len(starts) + 1)])]


def pdf_sections(data: bytes, name: str, notes: list[str]) -> list[Section]:
    """One section a page. Pages without text are listed in `notes`."""
    import pypdf

    logging.getLogger("pypdf").addHandler(_SILENT)  # its remarks name no file, and are about faults that it repairs
    with _unreadable(name, "PDF"):
        reader = pypdf.PdfReader(io.BytesIO(data))
        if reader.is_encrypted and not reader.decrypt(""):
            raise InputError(f"{name} is encrypted; save a copy without the password")
        pages = [_NOT_TEXT.sub("\ufffd", page.extract_text()) for page in reader.pages]
    empty = [str(number) for number, text in enumerate(pages, 1) if not text.strip()]
    if len(empty) == len(pages):
        raise InputError(f"{name} has no readable text; if it is a scan, run OCR on it first")
    if empty:
        notes.append(f"{name} has no readable text on page {', '.join(empty)}; a scanned page needs OCR")
    return [Section.at(text, f"#page={number}") for number, text in enumerate(pages, 1)]


_SILENT = logging.NullHandler()


@contextmanager
def _unreadable(name: str, format: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # both libraries let any exception through on a damaged file
        raise InputError(f"{name} is not a readable {format} file: {first_line(error)}") from error
