"""One request from its body to its response, whole or streamed."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic_core import from_json

from hf_hybrid_spec.hf.constraint import Unenforceable
from hf_hybrid_spec.hf.errors import RequestError, blaming
from hf_hybrid_spec.machine.memory import is_out_of_memory
from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.fetching import MediaAccess
from hf_hybrid_spec.serving.fields import Body, Json
from hf_hybrid_spec.serving.gate import BUSY, described
from hf_hybrid_spec.serving.metrics import Metrics
from hf_hybrid_spec.serving.prompts import ServedPrompt, with_media
from hf_hybrid_spec.serving.reply import Event, Reply
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.worker import Stopped, Worker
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
    """Answers requests: reads each body, gives its jobs to the worker and sends their replies.

    It is used from the event loop alone. Reading a body and making jobs run in other threads.
    """

    def __init__(
        self, served: Served, worker: Worker, metrics: Metrics, access: MediaAccess
    ) -> None:
        self._served = served
        self._worker = worker
        self._metrics = metrics
        self._access = access
        self._open = set[Reply]()  # the replies that are still being written
        # Media have a thread of their own, so that no text waits for them.
        self._media_thread = ThreadPoolExecutor(1)
        self._decoded_requests = asyncio.Semaphore(limits.DECODED_REQUESTS)
        metrics.running.set_function(lambda: min(len(self._open), worker.rows))
        metrics.waiting.set_function(lambda: max(len(self._open) - worker.rows, 0))

    async def count_tokens(self, body_class: type[Body], request: Request) -> int:
        _, prompts = await self._read(body_class, request, request.state.cleanup)
        return len(prompts[0].ids)

    async def answer(self, body_class: type[Body], request: Request) -> Response:
        """Answer a request, whole or as a stream.

        A stream opens with its first token, so that a refusal still has a status of its own.
        """
        start = time.perf_counter()
        queue = Queue()
        # This closes once the answers are written, however slowly the client then reads them.
        writing = request.state.cleanup.enter_context(ExitStack())
        body, prompts = await self._read(body_class, request, writing)
        make_job = self._worker.make_job
        replies = await asyncio.to_thread(body.replies, self._served, make_job, prompts)
        await self._submit(replies, queue, writing)
        events = _events(body, queue, len(replies))
        first = await anext(events)
        self._metrics.first_token.observe(time.perf_counter() - start)
        id = f"{body.id_prefix}{secrets.token_hex(12)}"
        head = {"id": id, "created": int(time.time()), "model": self._served.name}
        if not body.stream:
            async for _ in events:
                pass
            return JSONResponse(body.whole(head, replies))
        stream = _stream(body, head, replies, first, events, request.url.path)
        return StreamingResponse(stream, media_type="text/event-stream")

    async def _read(
        self, body_class: type[Body], request: Request, writing: ExitStack
    ) -> tuple[Body, list[ServedPrompt]]:
        body, prompts = await asyncio.to_thread(self._read_text, body_class, await request.body())
        return body, [await self._read_media(prompt, writing) for prompt in prompts]

    def _read_text(self, body_class: type[Body], content: bytes) -> tuple[Body, list[ServedPrompt]]:
        body = body_class.read(read_json(content), self._served)
        if self._served.model.main_input_name == "input_features":
            raise RequestError("model", "it only transcribes, at /v1/audio/transcriptions")
        return body, body.prompts(self._served)

    async def _read_media(self, prompt: ServedPrompt, writing: ExitStack) -> ServedPrompt:
        """Fetch and decode a prompt's media, which are then held until `writing` closes."""
        if prompt.unread is None:
            return prompt
        with blaming(prompt.unread.field):
            contents = await self._access.read(prompt.unread.urls)
        await self._decoded_requests.acquire()
        writing.callback(self._decoded_requests.release)
        decoded = self._media_thread.submit(with_media, self._served, prompt, contents)
        prompt = await asyncio.wrap_future(decoded)
        writing.callback(prompt.media.clear)
        return prompt

    async def _submit(self, replies: list[Reply], queue: Queue, writing: ExitStack) -> None:
        """Start the replies' jobs. Their events go to `queue`, and the last closes `writing`."""
        loop = asyncio.get_running_loop()

        def submit_all() -> None:
            for reply in replies:
                self._worker.submit(reply.job, partial(deliver, reply))

        def deliver(reply: Reply, update: Update) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(receive, reply, update)

        def receive(reply: Reply, update: Update) -> None:
            self._read_update(reply, update, queue)
            if reply not in self._open and self._open.isdisjoint(replies):
                writing.close()

        if len(self._open) + len(replies) > self._worker.rows + limits.WAITING_ANSWERS:
            raise HTTPException(429, BUSY)
        for reply in replies:
            self._open.add(reply)
            writing.callback(self._end, reply)
        await asyncio.to_thread(submit_all)

    def _read_update(self, reply: Reply, update: Update, queue: Queue) -> None:
        """Turn an update into events, and end the reply if it is complete.

        This does not wait until a slow client comes to read, since a stop text frees a row.
        """
        if reply not in self._open:
            return
        try:
            queue.put_nowait(update.error or [*reply.read(update)])
        except Exception as error:
            queue.put_nowait(error)
        if reply.finish or update.is_last:
            self._end(reply)

    def _end(self, reply: Reply) -> None:
        if reply in self._open:
            self._open.remove(reply)
            reply.job.is_cancelled = True
            self._metrics.note_reply(reply)


async def _events(body: Body, queue: Queue, unfinished: int) -> AsyncIterator[list[Event]]:
    """The events of each update, until so many replies have ended. An error ends them all."""
    while unfinished:
        events = await queue.get()
        if isinstance(events, Unenforceable):
            raise RequestError(None, str(events)) from events
        if isinstance(events, Exception):
            # Sound settings can still go badly together, as when they forbid every token.
            is_servers_fault = isinstance(events, Stopped) or is_out_of_memory(events)
            if body.generation_config.model_fields_set and not is_servers_fault:
                raise RequestError("generation_config", f"{events!s:.500}") from events
            raise events
        unfinished -= sum(event.what == "ends" for event in events)
        yield events


async def _stream(
    body: Body,
    head: Json,
    replies: list[Reply],
    first: list[Event],
    later: AsyncIterator[list[Event]],
    path: str,
) -> AsyncIterator[str]:
    """The text of a streamed response. An error ends it with a chunk in the form for `path`."""

    def encoded(*events: Event | str) -> str:
        chunks = (chunk for event in events for chunk in body.chunks(head, replies, event))
        return "".join(map(sse, chunks))

    try:
        yield encoded("begins", *first)
        async for events in later:
            yield encoded(*events)
        yield encoded("done")
    except Exception as error:
        _, error_body = described(path, error)
        yield sse(body.failure(head, error_body))


def sse(chunk: Json | str) -> str:
    """A server-sent event. It is named where the protocol's chunks have a type."""
    if isinstance(chunk, str):
        return "".join(f"data: {line}\n" for line in chunk.split("\n")) + "\n"
    name = f"event: {chunk['type']}\n" if "type" in chunk else ""
    return f"{name}data: {json.dumps(chunk)}\n\n"
