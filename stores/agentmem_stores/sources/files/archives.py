"""Opening and error handling that the readers of binary files share."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

from agentmem_stores.errors import InputError, first_line
from agentmem_stores.sources.text import MAX_FILE_BYTES

ZIP = b"PK\x03\x04"
OLD_OFFICE = b"\xd0\xcf\x11\xe0"


@contextmanager
def unreadable(name: str, format: str) -> Iterator[None]:
    """Turn any failure inside the block into an InputError that names the file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The parsing libraries raise all kinds of exception on a damaged file.
        raise InputError(f"{name} is not a readable {format} file: {first_line(error)}") from error


@contextmanager
def opened(data: bytes, name: str, format: str) -> Iterator[zipfile.ZipFile]:
    """Open a format that is a zip archive. Any failure inside the block is reported as a damaged file."""
    if data.startswith(OLD_OFFICE):
        remedy = f"save it as .{format} without a password"
        raise InputError(f"{name} is encrypted, or in the old .{format[:3]} format; {remedy}")
    with unreadable(name, format), zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            raise InputError(f"{name} unpacks to more than the limit of {MAX_FILE_BYTES // 2**20} MiB; split it")
        yield archive
