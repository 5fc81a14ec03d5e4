"""The routes that add, read and forget the memories of --facts."""

import asyncio
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.responses import JSONResponse

from agentmem_cli.serving.guards import Guards, field_of
from agentmem_cli.serving.owners import scope_of
from agentmem_compilers.workflows.learner import Learner
from agentmem_compilers.workflows.memory import ServedMemory
from agentmem_stores.collection.records import View
from agentmem_stores.errors import InputError

_PAGE_SIZE = 100
_NOT_KNOWN_YET = ("written", "dropped", "unread", "problem")  # a model writes facts only after the reply


class MemoryRoutes:
    """`view` is what the server may see. A request can narrow it, but never widen it."""

    def __init__(self, learner: Learner, view: View, guards: Guards, *, is_writable: bool) -> None:
        self._learner, self._memory, self._served_scope = learner, ServedMemory(learner.folder, view), view.scope
        self._guards, self._is_writable = guards, is_writable

    async def add(self, request: Request) -> Response:
        """Reply once the turns are on disk. A model extracts facts from them afterwards."""
        self._require_writable()
        body = await self._guards.body(request)
        scope, keep_both = self._scope_of(request, body), field_of(body, "keep_both", bool, False)
        given = {name: value for name, value in body.items() if name not in ("metadata", "keep_both")}
        metadata = field_of(body, "metadata", dict, {})
        added = await asyncio.to_thread(self._memory.add, given, scope, metadata=metadata, keep_both=keep_both)
        self._learner.read(added.keys)
        return JSONResponse({name: value for name, value in added.record().items() if name not in _NOT_KNOWN_YET})

    async def search(self, request: Request) -> Response:
        body = await self._guards.body(request)
        scope, where = self._scope_of(request, body), field_of(body, "where", list, [])
        if not all(isinstance(condition, str) for condition in where):
            raise InputError('where must be a list of conditions, such as "date>=2024-05"')
        query, count, as_of = (
            field_of(body, "query", str, ""),
            field_of(body, "count", int, 10),
            field_of(body, "as_of", str),
        )
        hits = await asyncio.to_thread(self._memory.search, query, scope, count=count, where=where, as_of=as_of)
        return JSONResponse({"hits": [hit.record() for hit in hits]})

    async def listed(self, request: Request) -> Response:
        query = request.query_params
        scope, where = self._scope_of(request, dict(query)), query.getlist("where")
        if not all(query.get(name, "0").isdecimal() for name in ("limit", "offset")):
            raise InputError("limit and offset must be whole numbers")
        limit, offset = int(query.get("limit", _PAGE_SIZE)), int(query.get("offset", 0))
        return JSONResponse(await asyncio.to_thread(self._memory.page, scope, where=where, limit=limit, offset=offset))

    async def get(self, request: Request) -> Response:
        scope, id = self._scope_of(request, dict(request.query_params)), request.path_params["id"]
        if (found := await asyncio.to_thread(self._memory.get, id, scope)) is None:
            raise HTTPException(404, f"there is no memory {id[:200]!r}")
        return JSONResponse(vars(found))

    async def update(self, request: Request) -> Response:
        self._require_writable()
        body, id = await self._guards.body(request), request.path_params["id"]
        scope, text = self._scope_of(request, dict(request.query_params) | body), field_of(body, "text", str, "")
        if (updated := await asyncio.to_thread(self._memory.update, id, text, scope)) is None:
            raise HTTPException(404, f"there is no memory {id[:200]!r} that this request owns")
        return JSONResponse(vars(updated))

    async def export(self, request: Request) -> Response:
        scope = self._scope_of(request, dict(request.query_params))
        return JSONResponse(await asyncio.to_thread(self._memory.export, scope))

    async def forget(self, request: Request) -> Response:
        """Forget one memory by its id, or a whole scope, but only if the request itself names that scope."""
        self._require_writable()
        scope, id = self._scope_of(request, dict(request.query_params)), request.path_params.get("id")
        if id is None and not scope:
            raise InputError("name an id in the path, or the scope to forget as ?scope=NAME")
        return JSONResponse(vars(await asyncio.to_thread(self._memory.forget, id, scope)))

    def _scope_of(self, request: Request, fields: dict[str, Any]) -> str | None:
        return scope_of(request, fields, self._served_scope)

    def _require_writable(self) -> None:
        if not self._is_writable:
            raise HTTPException(403, "this server only reads; start it with --writable or --remember")
