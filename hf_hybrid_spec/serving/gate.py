"""What every request passes first: the key, the limits on its size and on the queue, and a watch
for the client's hanging up. Errors take the shape of the route's protocol.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hf_hybrid_spec.hf.errors import RequestError
from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.worker import Stopped

_KINDS = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_UNANSWERED = 499  # the status until a response begins; proxies log a hang-up as this
BUSY = "Too many requests are waiting. Try again shortly."


def error_response(path: str, error: Exception) -> JSONResponse:
    status, body = described(path, error)
    return JSONResponse(body, status, {"retry-after": "1"} if status == 429 else None)


def described(path: str, error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status for an error, and its body in the protocol of the route at `path`."""
    if isinstance(error, ValidationError):
        first = max(error.errors(), key=lambda detail: not detail["type"].endswith("_type"))
        error = RequestError(str(first["loc"][0]), first["msg"])
    if isinstance(error, HTTPException):
        status, text = error.status_code, error.detail
    elif isinstance(error, RequestError):
        status, text = 400, str(error)
    elif isinstance(error, Stopped):
        status, text = 503, str(error)
    else:
        logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
        status, text = 500, f"{error!r:.500}"
    fields = {"type": _KINDS.get(status, "api_error"), "message": text}
    if path.startswith("/v1/messages"):
        return status, {"type": "error", "error": fields}
    blamed = {"param": getattr(error, "field", None), "code": getattr(error, "reason_code", None)}
    return status, {"error": fields | blamed, "detail": text}


class Gate:
    """Middleware that admits or refuses a request, and cancels it if its client hangs up.

    A handler may leave callbacks on `request.state.cleanup`. They run however it ends.
    """

    def __init__(
        self, app: ASGIApp, key: str | None, room: int, note: Callable[[Scope, int, float], None]
    ) -> None:
        """`room` is the most POST requests at once. `note` is told each status and duration."""
        self._app = app
        self._key = key
        self._room = room
        self._note = note

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        start = time.perf_counter()
        status = _UNANSWERED
        is_post = scope["method"] == "POST"

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                request_id = headers.get("x-request-id") or secrets.token_hex(12)
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        if is_post:
            self._room -= 1
        try:
            with ExitStack() as cleanup:
                scope.setdefault("state", {})["cleanup"] = cleanup
                self._check(scope["path"], headers, is_post)
                await self._until_hang_up(scope, await _body(receive), receive, sending)
        except Exception as error:
            if status != _UNANSWERED:  # the response has begun
                raise
            await error_response(scope["path"], error)(scope, receive, sending)
        finally:
            if is_post:
                self._room += 1
            self._note(scope, status, time.perf_counter() - start)

    def _check(self, path: str, headers: Headers, is_post: bool) -> None:
        if self._key is not None and path != "/health":
            given = headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")
            if not any(secrets.compare_digest(key.encode(), self._key.encode()) for key in given):
                raise HTTPException(401, "The API key is missing or wrong.")
        _check_size(int(headers.get("content-length", 0)))
        if is_post and self._room < 0:
            raise HTTPException(429, BUSY)

    async def _until_hang_up(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread = asyncio.Queue[Message]()
        unread.put_nowait({"type": "http.request", "body": body})
        handling = asyncio.ensure_future(self._app(scope, unread.get, send))
        leaving = asyncio.ensure_future(receive())  # also once the response is complete
        try:
            await asyncio.wait([handling, leaving], return_when=asyncio.FIRST_COMPLETED)
            if handling.done():
                handling.result()
        finally:
            handling.cancel()
            leaving.cancel()


async def _body(receive: Receive) -> bytes:
    body = bytearray()
    has_more = True
    while has_more:
        message = await receive()
        body += message.get("body", b"")
        has_more = message.get("more_body", False)
        _check_size(len(body))
    return bytes(body)


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise HTTPException(413, f"A request may have at most {limits.BODY_BYTES:,} bytes.")
