"""What a request must pass before any of it is parsed: who sends it, its size, and the queue."""

import asyncio
import re
import secrets
import time
from collections.abc import Collection

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plmforge.server import limits
from plmforge.server.errors import Refusal, refusal
from plmforge.server.limits import QUEUED_BODIES, Limits
from plmforge.server.metrics import Metrics

# They tell nothing of the model.
OPEN_ROUTES = "/", "/health"
LOOPBACK = re.compile(rb"(localhost\.?|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)
GONE = 499


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        key: str | None,
        limits: Limits,
        metrics: Metrics,
        routes: Collection[str],
    ) -> None:
        self.app, self.limits, self.metrics, self.routes = app, limits, metrics, routes
        self._key = key and key.encode()
        self._requests = self._bytes = 0
        metrics.queue.set_function(lambda: self._requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        began, status, path = time.perf_counter(), GONE, scope["path"]

        async def noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            headers = dict(scope["headers"])
            self._check_sender(headers, path)
            if scope["method"] == "POST":
                await self._queued(scope, headers, receive, noted)
            else:
                await self.app(scope, receive, noted)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = refusal(error, path)
            if status == GONE:
                await response(scope, receive, noted)
        route = path if path in self.routes else "other"
        self.metrics.requests.labels(route, status).inc()
        self.metrics.seconds.labels(route).observe(time.perf_counter() - began)
        return None

    def _check_sender(self, headers: dict[bytes, bytes], path: str) -> None:
        if self._key:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            fits = scheme.lower() == b"bearer" and secrets.compare_digest(given.strip(), self._key)
            if not (fits or path in OPEN_ROUTES):
                raise Refusal(401, "Send the API key, as in 'Authorization: Bearer KEY'.")
            return
        # Without a key, any web page could reach the server through the user's own browser.
        host = headers.get(b"host", b"")
        if not LOOPBACK.fullmatch(host):
            raise Refusal(403, "The Host must be localhost. For any other, serve with an API key.")
        if headers.get(b"origin", b"://" + host).partition(b"://")[2] != host:
            raise Refusal(403, "The Origin is another site, and pages from there may not call.")

    async def _queued(
        self, scope: Scope, headers: dict[bytes, bytes], receive: Receive, send: Send
    ) -> None:
        self._check_body(int(headers.get(b"content-length", 0)))
        if self._requests >= self.limits.max_queue:
            raise _full()
        body, more = bytearray(), True
        self._requests += 1
        try:
            try:
                async with asyncio.timeout(limits.BODY_SECONDS):
                    while more:
                        if (message := await receive())["type"] == "http.disconnect":
                            raise ClientDisconnect
                        body += (part := message.get("body", b""))
                        self._bytes, more = self._bytes + len(part), message.get("more_body", False)
                        self._check_body(len(body))
                        if self._bytes > QUEUED_BODIES * self.limits.max_body:
                            raise _full()
            except TimeoutError:
                raise Refusal(408, f"The body took over {limits.BODY_SECONDS:g} s.") from None
            await self.app(scope | {"body": body}, receive, send)  # type: ignore[operator]
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - len(body)

    def _check_body(self, size: int) -> None:
        if size > self.limits.max_body:
            raise Refusal(
                413,
                f"The body has over {self.limits.max_body:,} bytes. Split it, or serve with a "
                "larger --max-body.",
            )


def _full() -> Refusal:
    return Refusal(429, "The queue is full. Try again shortly.")
