"""Whose a request is."""

from contextlib import suppress
from typing import Any

from fastapi import Request

from agentmem_stores.errors import InputError
from agentmem_stores.sources.owners import scope_name

# OpenAI defines `safety_identifier` as one end user, whereas some programs put their own name in `user`.
_USER_FIELDS = ("user_id", "safety_identifier", "user")


def scope_of(request: Request, fields: dict[str, Any], served: str | None) -> str | None:
    """Return the scope that a request names, or else its user, unless the server has the --scope `served`."""
    named = [_header_scope(request), fields.get("scope"), *(item.get("scope") for item in _messages(fields))]
    scopes = {scope_name(name, "scope") for name in named if name is not None}
    if len(scopes) > 1:
        raise InputError("the X-Agentmem-Scope header, the field scope and the messages' scopes must not differ")
    if scopes or served:
        return next(iter(scopes), None)
    users = (name for name in _USER_FIELDS if fields.get(name) is not None and str(fields[name]).strip())
    return next((scope_name(fields[name], name).strip() for name in users), None)


def without_scopes(body: dict[str, Any]) -> dict[str, Any]:
    """Return the request without its messages' scopes, which another server would refuse."""
    lists = {name: body[name] for name in ("messages", "input") if isinstance(body.get(name), list)}
    return body | {name: [*map(_without_scope, items)] for name, items in lists.items()}


def _without_scope(item: object) -> object:
    return {name: value for name, value in item.items() if name != "scope"} if isinstance(item, dict) else item


def _messages(fields: dict[str, Any]) -> list[dict[str, Any]]:
    lists = (items for name in ("messages", "input") if isinstance(items := fields.get(name), list))
    return [item for items in lists for item in items if isinstance(item, dict)]


def _header_scope(request: Request) -> str | None:
    """Headers arrive decoded as Latin-1, though most clients write UTF-8."""
    scope = request.headers.get("x-agentmem-scope")
    with suppress(UnicodeError):
        return scope and scope.encode("latin-1").decode()
    return scope
