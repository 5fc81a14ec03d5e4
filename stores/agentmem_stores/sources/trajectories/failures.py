"""Decides from its text whether a call or a whole run went wrong. The word "error" in the middle proves nothing."""

import json
import re

_OPENING = re.compile(
    r"(?:<tool_use_error>|(?:error|fatal|exception|failed)(?:\s*[:!\[(-]| (?:executing|calling|occurred|while|in)\b)"
    r"|an error occurred|execution failed|traceback \(most recent call last\)|[\w.]*(?-i:Error|Exception): "
    r"|your proposed edit has introduced new syntax error)",
    re.IGNORECASE,
)
_RETRY_REQUEST = "Fix the errors and try again."
_MAX_STATUS_CHARACTERS = 100_000
_ENDED_BY_AGENT = re.compile(
    r"submit|limit ?s?(exceeded|reached)|max(imum)?[ _](iteration|step|budget|error)|exit_(cost|context|format|forfeit)"
    r"|stuck|context.?window|too_many_errors|_stop$|format.?error",
    re.IGNORECASE,
)
_BREAKDOWN = re.compile(r"error|exception|time.?out|interrupt|exit_(api|environment)|crash|unavailable", re.IGNORECASE)


def reads_as_failure(result: str) -> bool:
    text = result.strip()
    if _OPENING.match(text) or text.endswith(_RETRY_REQUEST):
        return True
    if not (fields := status_fields(text)):
        return False
    flags = (fields.get("error"), fields.get("isError"), fields.get("is_error"), fields.get("exit_code"))
    if any(flags) or fields.get("success") is False or fields.get("status") in ("error", "failed"):
        return True
    return len(fields) == 1 and isinstance(inner := fields.get("output"), str) and bool(_OPENING.match(inner))


def status_fields(result: str) -> dict[str, object]:
    """The fields of a result that is a JSON object."""
    try:
        return dict(json.loads(result)) if result[:1] == "{" and len(result) <= _MAX_STATUS_CHARACTERS else {}
    except (ValueError, RecursionError):
        return {}


def is_breakdown(status: str) -> bool:
    """Whether a run ended because its infrastructure failed. Running out of steps or context does not count."""
    return bool(_BREAKDOWN.search(status)) and not _ENDED_BY_AGENT.search(status)
