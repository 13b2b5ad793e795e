"""One request from its body to its response, whole or streamed."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress
from functools import partial

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic_core import from_json

from hf_hybrid_spec.hf.requests import RequestError, blaming
from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.fields import Call, Json
from hf_hybrid_spec.serving.gate import BUSY, described
from hf_hybrid_spec.serving.metrics import Metrics
from hf_hybrid_spec.serving.reply import Event, Reply
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.worker import Order, Stopped, Worker
from hf_hybrid_spec.session.job import Update

Queue = asyncio.Queue[list[Event] | Exception]


def read_json(body: bytes) -> Json:
    try:
        found = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(None, f"The body is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise RequestError(None, "The body must be a JSON object.")
    return found


class Exchanges:
    """It is used from the event loop alone. Tokenizing and compiling run in other threads."""

    def __init__(self, served: Served, worker: Worker, metrics: Metrics) -> None:
        self._served, self._worker, self._metrics = served, worker, metrics
        self._open: dict[Reply, Order] = {}
        metrics.running.set_function(lambda: min(len(self._open), worker.rows))
        metrics.waiting.set_function(lambda: max(len(self._open) - worker.rows, 0))

    def read(self, kind: type[Call], body: bytes) -> Call:
        call = kind.read(read_json(body))
        self._served.check_name(call.model)
        return call

    async def answer(self, kind: type[Call], request: Request) -> Response:
        """A stream opens with its first token, so that a refusal still has a status of its own."""
        start, queue = time.perf_counter(), Queue()
        call, replies = await asyncio.to_thread(self._prepare, kind, await request.body())
        self._submit(replies, queue, request.state.cleanup)
        events = _events(call, queue, len(replies))
        first = await anext(events)
        self._metrics.first_token.observe(time.perf_counter() - start)
        id = f"{call.id_prefix}{secrets.token_hex(12)}"
        head = {"id": id, "created": int(time.time()), "model": self._served.name}
        if not call.stream:
            async for _ in events:
                pass
            return JSONResponse(call.whole(head, replies))

        def sent(*events: Event | str) -> str:
            return "".join(sse(own) for e in events for own in call.chunks(head, replies, e))

        async def stream() -> AsyncIterator[str]:
            try:
                yield sent("begins", *first)
                async for new in events:
                    yield sent(*new)
                yield sent("done")
            except Exception as error:
                yield sse(call.failure(head, described(request.url.path, error)[1]))

        return StreamingResponse(stream(), media_type="text/event-stream")

    def _prepare(self, kind: type[Call], body: bytes) -> tuple[Call, list[Reply]]:
        call, served, replies = self.read(kind, body), self._served, list[Reply]()
        if served.model.main_input_name == "input_features":
            raise RequestError("model", "it only transcribes, at /v1/audio/transcriptions")
        options = call.stops(), call.alternatives(), call.continues_prompt
        for prompt in call.prompts(served):
            for request in call.requests(served, prompt):
                with blaming(None):
                    task = served.tasks(request, key=len(replies))
                with blaming("generation_config"):  # its `eos_token_id` is read here
                    replies.append(Reply(served, prompt, task, *options))
        return call, replies

    def _submit(self, replies: list[Reply], queue: Queue, cleanup: ExitStack) -> None:
        def deliver(reply: Reply, update: Update) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._read_update, reply, update, queue)

        if self._worker.is_stopped:
            raise Stopped
        if len(self._open) + len(replies) > self._worker.rows + limits.WAITING_ANSWERS:
            raise HTTPException(429, BUSY)
        loop = asyncio.get_running_loop()
        for reply in replies:
            self._open[reply] = Order(reply.task, partial(deliver, reply))
            cleanup.callback(self._end, reply)
            self._worker.submit(self._open[reply])

    def _read_update(self, reply: Reply, update: Update, queue: Queue) -> None:
        """At once, and not when a slow client comes to read, since a stop text frees a row."""
        if reply not in self._open:
            return
        try:
            queue.put_nowait(update.error or [*reply.read(update)])
        except Exception as error:
            queue.put_nowait(error)
        if reply.finish or update.is_last:
            self._end(reply)

    def _end(self, reply: Reply) -> None:
        if (order := self._open.pop(reply, None)) is not None:
            order.is_cancelled = True
            self._metrics.note_reply(reply)


async def _events(call: Call, queue: Queue, replies: int) -> AsyncIterator[list[Event]]:
    while replies:
        events = await queue.get()
        if isinstance(events, Exception):
            if call.generation_config and not isinstance(events, Stopped):  # any value may be there
                raise RequestError("generation_config", f"{events!s:.500}") from events
            raise events
        replies -= sum(event.what == "ends" for event in events)
        yield events


def sse(chunk: Json | str) -> str:
    """A server-sent event. It is named where the protocol's chunks have a type."""
    if isinstance(chunk, str):
        return "".join(f"data: {line}\n" for line in chunk.split("\n")) + "\n"
    name = f"event: {chunk['type']}\n" if "type" in chunk else ""
    return f"{name}data: {json.dumps(chunk)}\n\n"
