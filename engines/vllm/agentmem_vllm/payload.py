"""The skills that a request carries in its `vllm_xargs`. The server stores no skill, so none can be stale."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InputError
from .hashing import content_hash
from .settings import Settings

MEMORIES = "agentmem_memories"
ROLE = "agentmem_role"
READER = "agentmem_reader"
MODEL = "agentmem_model"
_LARGEST_VALUE = 1e4  # far above any trained value, and low enough that no state overflows


@dataclass(frozen=True)
class Skills:
    memories: list[NDArray[np.float32]]  # each [S, M]
    role: NDArray[np.float32]  # [D]


def fields_of(params: Any) -> dict[str, Any]:
    """Our fields among a request's parameters. Pooling requests have none."""
    extra = getattr(params, "extra_args", None) or {}
    return {name: value for name, value in extra.items() if name.startswith("agentmem")}


def digest_of(params: Any) -> str | None:
    fields = fields_of(params)
    return content_hash(fields) if fields else None


def skills_of(fields: dict[str, Any], settings: Settings | None) -> Skills:
    """Raises InputError for anything that the worker could not apply."""
    if settings is None:
        raise InputError('this server takes no skills; start it with --additional-config \'{"agentmem": "LIBRARY"}\'')
    if set(fields) != {MEMORIES, ROLE, READER, MODEL} or not isinstance(fields[MEMORIES], list):
        raise InputError(f"a skill needs exactly {ROLE}, {READER}, {MODEL} and the list {MEMORIES}")
    if fields[READER] != settings.reader_id:
        raise InputError("this skill was compiled for another model or reader than the server's library")
    if len(fields[MEMORIES]) > settings.skills:
        raise InputError(f"this server takes {settings.skills} skill(s) a request; raise the plugin's option `skills`")
    memories, role = (
        [_rows(text, settings.memory_width) for text in fields[MEMORIES]],
        _rows(fields[ROLE], settings.width),
    )
    if len(role) != 1:
        raise InputError(f"{ROLE} must have {settings.width} values")
    if any(len(memory) > settings.slots for memory in memories):
        raise InputError(f"this server takes skills of up to {settings.slots} slots; raise the plugin's option `slots`")
    return Skills(memories, role[0])


def _rows(text: Any, width: int) -> NDArray[np.float32]:
    try:
        rows = np.frombuffer(base64.b64decode(text, validate=True), "<f4").reshape(-1, width)
    except (TypeError, ValueError) as error:
        raise InputError(f"a skill's tensor must be base64 of little-endian float32, in rows of {width}") from error
    if not len(rows) or not (np.abs(rows) <= _LARGEST_VALUE).all():
        raise InputError("a skill's tensor is empty, or has values that are not finite or far too large")
    return rows.astype(np.float32)
