"""Reading a records file for a command, and saying what was left out."""

from pathlib import Path
from typing import TypeVar

from agentmem_cli.options import Common
from agentmem_compilers.progress import Note, Progress
from agentmem_stores.sources.records import RecordKind, Records, read_records

T = TypeVar("T")


def read_input(path: Path, kind: RecordKind[T], common: Common, progress: Progress) -> Records[T]:
    records = read_records(path, kind, encoding=common.encoding, skip_bad=common.skip_bad)
    for note in records.notes:
        progress(Note(note))
    for line in records.skipped:
        progress(Note(f"skipped {line}", warning=True))
    return records
