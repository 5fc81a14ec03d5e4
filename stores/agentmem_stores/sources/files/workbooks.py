"""Reads Excel's xlsx, with each cell as text."""

import csv
import io
import re
import warnings
from dataclasses import dataclass
from datetime import datetime, time
from typing import Any

from agentmem_stores.errors import InputError
from agentmem_stores.sources.files.archives import opened
from agentmem_stores.sources.sections import Findings, Layout, Section

MAX_CELLS = 20_000_000


@dataclass(frozen=True)
class Sheet:
    """`rows` has the cells of each row that is not empty, by its number."""

    name: str
    rows: dict[int, list[str]]

    def as_csv(self) -> str:
        """The sheet as CSV. Row N is on line N, unless a cell above it has several lines."""
        rows = (self.rows.get(number, []) for number in range(1, max(self.rows) + 1))
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        return text.getvalue()

    def section(self) -> Section:
        layout, width = Layout(), max(map(len, self.rows.values()))
        first = min(next(column for column, cell in enumerate(row) if cell) for row in self.rows.values())
        layout.heading(1, self.name, is_shown=False)
        places = [f"#sheet={self.name}&row={number}" for number in self.rows]
        layout.table(((row + [""] * (width - len(row)))[first:] for row in self.rows.values()), places)
        return layout.section()


def read_sheets(data: bytes, name: str, findings: Findings) -> list[Sheet]:
    """Read the sheets that are visible and not empty."""
    import openpyxl

    sheets, cells = [], 0
    # openpyxl's warnings are about styles, which do not matter here.
    with opened(data, name, "xlsx") as archive, warnings.catch_warnings(action="ignore"):
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
            if sheet.sheet_state != "visible":
                findings.warnings.append(f"{name}: left out the hidden sheet {sheet.title!r}")
                continue
            sheet.reset_dimensions()  # Some programs store a wrong size.
            rows, width = dict[int, list[str]](), 0
            for number, row in enumerate(sheet.iter_rows(), 1):
                texts = [_shown(cell) for cell in row]
                if filled := max((column for column, text in enumerate(texts, 1) if text), default=0):
                    rows[number], width = texts[:filled], max(width, filled)
                if (cells := cells + len(row) + 1) > MAX_CELLS or len(rows) * width > MAX_CELLS:
                    raise InputError(f"{name} is over the limit of {MAX_CELLS:,} cells; split it")
            sheets += [Sheet(sheet.title, rows)] if rows else []
        parts = archive.namelist()
        contents = (archive.read(part) for part in parts if part.startswith("xl/worksheets/") and part.endswith(".xml"))
        unsaved = sum(len(re.findall(rb"(?<!t=\"str\")><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>", xml)) for xml in contents)
    findings.left_out(name, unsaved, "formula(s) with no saved result; open and save it in a spreadsheet program")
    for start, what in (("xl/comments", "sheet(s)' comments"), ("xl/media/", "picture(s)")):
        findings.left_out(name, sum(part.startswith(start) and not part.endswith("/") for part in parts), what)
    return sheets


def _shown(cell: Any) -> str:
    """The cell's text. Of a number's format, only what changes its meaning is kept: percent and leading zeros."""
    if (value := cell.value) is None or (cell.font and cell.font.strike):
        return ""
    if isinstance(value, datetime):
        return str(value.date() if value.time() == time() else value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value).strip()
    format = re.sub(r'"[^"]*"|\\.', "", cell.number_format or "")
    if "%" in format:
        return f"{100 * value:.13g}%"
    text = str(value) if isinstance(value, int) else f"{value:.15g}"
    return text.zfill(len(format)) if set(format) == {"0"} else text
