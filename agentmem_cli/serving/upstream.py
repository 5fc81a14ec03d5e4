"""The user's own server. Requests are forwarded to it, and its replies are returned byte for byte."""

import os
from collections.abc import AsyncIterator
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx2
from fastapi import HTTPException
from fastapi.responses import StreamingResponse

# These headers describe one connection, or are set again by our own server.
_NOT_PASSED = {"connection", "content-encoding", "content-length", "date", "keep-alive", "server", "transfer-encoding"}
_TIMEOUT = httpx2.Timeout(600, connect=10)


class Upstream:
    def __init__(self, base_url: str) -> None:
        # All callers share this client, so it must not keep a cookie that was set for one of them.
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        self.client = httpx2.AsyncClient(
            base_url=base_url, timeout=_TIMEOUT, limits=httpx2.Limits(max_connections=None), cookies=no_cookies
        )
        self._key = os.environ.get("OPENAI_API_KEY")

    async def send(self, path: str, body: dict[str, Any] | None, authorization: str | None) -> StreamingResponse:
        """`authorization` is the caller's header. It is used only if this process has no API key for that server."""
        authorization = f"Bearer {self._key}" if self._key else authorization
        headers = {"Authorization": authorization} if authorization else None
        request = self.client.build_request("GET" if body is None else "POST", path, json=body, headers=headers)
        try:
            reply = await self.client.send(request, stream=True)
        except httpx2.HTTPError as error:
            raise HTTPException(502, f"{request.url.host} did not answer: {type(error).__name__}") from error

        async def content() -> AsyncIterator[bytes]:
            try:
                async for chunk in reply.aiter_bytes():
                    yield chunk
            finally:
                await reply.aclose()

        passed = {name: value for name, value in reply.headers.items() if name not in _NOT_PASSED}
        return StreamingResponse(content(), reply.status_code, passed)
