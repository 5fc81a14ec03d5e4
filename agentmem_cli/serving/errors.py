"""Failures as OpenAI's error objects."""

import traceback
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from agentmem_compilers.agent.batching import BusyError
from agentmem_stores.errors import AgentmemError, InputError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, AgentmemError):
        status, message = (
            400 if isinstance(error, InputError) else 429 if isinstance(error, BusyError) else 503,
            str(error),
        )
    else:
        traceback.print_exception(error)
        status, message = 500, "the server failed; its log has the cause"
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {"error": {"message": message, "type": kind, "param": None, "code": None}}


def error_response(error: Exception) -> Response:
    status, body = error_body(error)
    return JSONResponse(body, status, {"Retry-After": "1"} if status == 429 else None)
