"""Who may call the server, and how large a request may be."""

import ipaddress
import json
import secrets
from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException, Request

from agentmem_stores.errors import InputError

KEY_VARIABLE = "AGENTMEM_API_KEY"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Guards:
    key: str | None
    max_bytes: int

    def admit(self, request: Request) -> None:
        if self.key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), self.key.encode()):
                raise HTTPException(401, "give the server's key as `Authorization: Bearer KEY`")
        elif not is_loopback(request.url.hostname or ""):  # a web page can rebind its own DNS name to this machine
            raise HTTPException(403, f"call this server as localhost, or start it with {KEY_VARIABLE} set")

    async def body(self, request: Request) -> dict[str, Any]:
        # A web page may post forms and plain text anywhere, but not JSON.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "send the body with `Content-Type: application/json`")
        data = bytearray()
        async for chunk in request.stream():
            if len(data) + len(chunk) > self.max_bytes:
                raise HTTPException(413, f"the body is over the limit of {self.max_bytes:,} bytes (--max-body)")
            data += chunk
        try:
            body = json.loads(data)
            json.dumps(body, ensure_ascii=False, allow_nan=False).encode()  # finds half a surrogate pair, and NaN
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not valid JSON text: {str(error)[:200]}") from error
        if not isinstance(body, dict):
            raise InputError("the body must be a JSON object")
        return body
