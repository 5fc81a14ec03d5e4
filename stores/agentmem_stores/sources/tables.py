"""Reads CSV and TSV as spreadsheets save them, with any usual separator, empty rows, or a title above the header."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from statistics import median_high

from agentmem_stores.errors import InputError

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\0"  # Decoding refuses NUL, so the text never has one.
_MAX_TITLE_ROWS = 50
_MAX_CELL_CHARACTERS = 2**28


def field_name(name: str) -> str:
    """Normalise a field's name. Case and surrounding spaces do not count, and `Doc IDs` becomes `doc_ids`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def has_header(text: str, wanted: Collection[str]) -> bool:
    """Whether the first line is a header that names one of the wanted columns."""
    first = text.lstrip().partition("\n")[0]
    return any(field_name(cell.strip('"')) in wanted for cell in re.split(f"[{_SEPARATORS}]", first))


def table_rows(
    text: str, name: str, wanted: Collection[str], known: Collection[str], skipped: list[str]
) -> Iterator[tuple[int, dict[str, str] | ValueError]]:
    """Each row under the header, with its line. Lines above the header are described in `skipped`."""
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    lines = io.StringIO(text).readlines()
    usual = "\t" if name.lower().endswith(".tsv") else ","
    header_at, separator = _find_header(lines, name, wanted, known, usual)
    if any(line.strip(_SEPARATORS + " \n") and not line.startswith("sep=") for line in lines[:header_at]):
        skipped.append(f"{name}: the header is on line {header_at + 1}; the text above it was read as a title")
    # Tab-separated files are often written with no quoting at all, so that a quote in them is just a character.
    rows = _split(lines[header_at:], separator, csv.QUOTE_MINIMAL)
    if "\t" in (separator, usual) and any(isinstance(cells, ValueError) for _, cells in rows):
        rows = _split(lines[header_at:], separator, csv.QUOTE_NONE)
    elif separator == "\t" and (line := _runaway_quote_line(rows)):
        cause = "a quote opens a cell that holds what looks like further rows"
        raise InputError(
            f"{name}:{header_at + line}: {cause}; if it is a plain character, quote the cell and double it"
        )
    header = rows[0][1]
    if isinstance(header, ValueError):
        raise InputError(f"{name}:{header_at + 1}: {header}")
    columns = [field_name(cell) for cell in header]
    if repeated := [column for column in known if columns.count(column) > 1]:
        raise InputError(f"{name}:{header_at + 1}: the column {repeated[0]} appears twice")
    # Spreadsheets leave the header of an index column empty; other unknown columns keep their own names.
    titles = [
        cell.strip() if cell.strip() and columns.count(column) == 1 else f"{cell.strip() or 'column'} {number}"
        for number, (cell, column) in enumerate(zip(header, columns, strict=True), 1)
    ]
    for offset, cells in rows[1:]:
        line = header_at + offset
        if isinstance(cells, ValueError):
            yield line, cells
        elif any(cell.strip() for cell in cells[len(titles) :]):
            yield line, ValueError(f"{len(cells)} cells under {len(titles)} columns; quote text that has {separator!r}")
        elif any(cell.strip() for cell in cells) and cells != header:
            yield line, {title: cell for title, cell in zip(titles, cells, strict=False) if cell.strip()}


def any_table(text: str) -> tuple[list[str], list[str], list[list[str]]] | None:
    """The title lines, header and rows of a table whose columns are not known. None if it is no table.

    The separator is the one that gives the median row the most filled cells. The header is the first row with that
    many.
    """
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    lines = [line for line in io.StringIO(text).readlines() if not line.startswith(("sep=", "```"))]
    best: tuple[int, list[list[str]]] = (1, [])
    for separator in _SEPARATORS:
        split = [cells for _, cells in _split(lines, separator, csv.QUOTE_MINIMAL)]
        rows = [[cell.strip() for cell in cells] for cells in split if isinstance(cells, list)]
        if len(rows) == len(split) and (rows := [row for row in rows if any(row)]):
            best = max(
                best, (median_high(sum(map(bool, row)) for row in rows), rows), key=lambda candidate: candidate[0]
            )
    filled, rows = best
    # Spreadsheets leave the header of an index column empty.
    start = next((index for index, row in enumerate(rows) if sum(map(bool, row[1:])) + 1 >= filled), len(rows))
    titles = [" ".join(row).strip() for row in rows[:start]]
    return (titles, rows[start], rows[start + 1 :]) if rows[start + 1 :] else None


def _find_header(
    lines: list[str], name: str, wanted: Collection[str], known: Collection[str], usual: str
) -> tuple[int, str]:
    """The first line that names a wanted column, and the separator under which it names the most known ones."""
    for number, line in enumerate(islice(lines, _MAX_TITLE_ROWS)):
        readings = {
            s: [field_name(cell) for cell in next(csv.reader([line], delimiter=s))] for s in usual + _SEPARATORS
        }
        if fitting := [separator for separator, names in readings.items() if set(names) & set(wanted)]:
            if all(len(names) == 1 for names in readings.values()):
                return number, _NO_SEPARATOR  # With one column, a comma in a cell is just a comma.
            return number, max(fitting, key=lambda separator: len(set(readings[separator]) & set(known)))
    raise InputError(f"{name}: no header row with a column named {' or '.join(wanted)}")


def _runaway_quote_line(rows: list[tuple[int, list[str] | ValueError]]) -> int | None:
    """The line of a quoted cell that seems to hold further rows. It could merge records, and lose their scopes."""
    width = len(header) if isinstance(header := rows[0][1], list) else 1
    for line, cells in rows[1:] if width > 1 else ():
        if isinstance(cells, list) and any("\n" in cell and cell.count("\t") >= width - 1 for cell in cells):
            return line
    return None


def _split(lines: list[str], separator: str, quoting: int) -> list[tuple[int, list[str] | ValueError]]:
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True)  # type: ignore[arg-type]
    rows: list[tuple[int, list[str] | ValueError]] = []
    while (line := reader.line_num + 1) <= len(lines):
        try:
            rows.append((line, next(reader)))
        except csv.Error as error:
            rows.append((line, ValueError(f"broken quoting on lines {line} to {reader.line_num} ({error})")))
    return rows
