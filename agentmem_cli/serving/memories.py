"""The routes that add, search, list and forget the memories of --facts."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.responses import JSONResponse

from agentmem_cli.serving.guards import Guards
from agentmem_cli.serving.owners import scope_of
from agentmem_compilers.workflows.learner import Learner
from agentmem_stores.collection.records import View
from agentmem_stores.errors import InputError

_PAGE_SIZE = 100


class MemoryRoutes:
    """`view` is what the server may see. A request can narrow it, but never widen it."""

    def __init__(self, learner: Learner, view: View, guards: Guards, *, is_writable: bool) -> None:
        self._learner, self._memories, self._view = learner, learner.memories, view
        self._guards, self._is_writable = guards, is_writable

    async def add(self, request: Request) -> Response:
        """Reply once the turns are on disk. A model extracts facts from them afterwards."""
        self._require_writable()
        body = await self._guards.body(request)
        scope, keep_both = self._view_for(request, body).scope, _field(body, "keep_both", bool, False)
        given = {name: value for name, value in body.items() if name not in ("metadata", "keep_both")}
        metadata = _field(body, "metadata", dict, {})
        added = await asyncio.to_thread(self._memories.add, given, scope, metadata, keep_both=keep_both)
        self._learner.read(added.keys)
        return JSONResponse(
            {name: value for name, value in added.record().items() if name not in _FACT_EXTRACTION_FIELDS}
        )

    async def search(self, request: Request) -> Response:
        body = await self._guards.body(request)
        view, where = self._view_for(request, body), _field(body, "where", list, [])
        if not all(isinstance(condition, str) for condition in where):
            raise InputError('where must be a list of conditions, such as "date>=2024-05"')
        arguments = (
            _field(body, "query", str, ""),
            view.filtered(where),
            _field(body, "count", int, 10),
            _field(body, "as_of", str, None),
        )
        return await _json_from_thread(lambda: {"hits": [hit.record() for hit in self._memories.search(*arguments)]})

    async def listed(self, request: Request) -> Response:
        query = request.query_params
        view = self._view_for(request, dict(query)).filtered(query.getlist("where"))
        if not all(query.get(name, "0").isdecimal() for name in ("limit", "offset")):
            raise InputError("limit and offset must be whole numbers")
        limit, offset = int(query.get("limit", _PAGE_SIZE)), int(query.get("offset", 0))
        return await _json_from_thread(lambda: self._memories.page(view, limit, offset))

    async def forget(self, request: Request) -> Response:
        """Forget one memory by its id, or a whole scope, but only if the request itself names that scope."""
        self._require_writable()
        query, id = dict(request.query_params), request.path_params.get("id")
        if id is None and not scope_of(request, query, self._view.scope):
            raise InputError("name an id in the path, or the scope to forget as ?scope=NAME")
        scope = self._view_for(request, query).scope
        return await _json_from_thread(lambda: vars(self._memories.forget(None if id is None else [id], scope)))

    def _view_for(self, request: Request, fields: dict[str, Any]) -> View:
        return self._view.narrowed(scope_of(request, fields, self._view.scope))

    def _require_writable(self) -> None:
        if not self._is_writable:
            raise HTTPException(403, "this server only reads; start it with --writable or --remember")


_FACT_EXTRACTION_FIELDS = ("written", "dropped", "unread", "problem")


def _field(body: dict[str, Any], name: str, kind: type, default: Any) -> Any:
    if body.get(name) is not None and type(body[name]) is not kind:
        kinds = {bool: "true or false", dict: "an object", list: "a list", int: "a whole number", str: "text"}
        raise InputError(f"{name} must be {kinds[kind]}")
    return default if body.get(name) is None else body[name]


async def _json_from_thread(work: Callable[[], object]) -> Response:
    return JSONResponse(await asyncio.to_thread(work))
