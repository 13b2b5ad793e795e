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
from hf_hybrid_spec.serving.lanes import Lane, Lanes
from hf_hybrid_spec.serving.metrics import Metrics
from hf_hybrid_spec.serving.prompts import ServedPrompt, with_media
from hf_hybrid_spec.serving.reply import Event, Reply
from hf_hybrid_spec.serving.worker import Stopped
from hf_hybrid_spec.session.job import Update

Queue = asyncio.Queue[list[Event] | Exception]
KEEP_ALIVE_SECONDS = 5.0
_COMMENT = ": keep-alive\n\n"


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

    def __init__(self, lanes: Lanes, metrics: Metrics, access: MediaAccess) -> None:
        self._lanes = lanes
        self._metrics = metrics
        self._access = access
        self._open: dict[Reply, str] = {}  # that are still being written, with their model
        # Media have a thread of their own, so that no text waits for them.
        self._media_thread = ThreadPoolExecutor(1)
        self._decoded_requests = asyncio.Semaphore(limits.DECODED_REQUESTS)
        metrics.running.set_function(lambda: min(len(self._open), lanes.rows))
        metrics.waiting.set_function(lambda: max(len(self._open) - lanes.rows, 0))

    async def count_tokens(self, body_class: type[Body], request: Request) -> int:
        _, _, prompts = await self._read(body_class, request, request.state.cleanup)
        return len(prompts[0].ids)

    async def answer(self, body_class: type[Body], request: Request) -> Response:
        """Answer a request, whole or as a stream.

        A stream opens with its first token, so that a refusal still has a status of its own. If
        that takes long, it opens earlier, to be kept alive.
        """
        start = time.perf_counter()
        queue = Queue()
        # This closes once the answers are written, however slowly the client then reads them.
        writing = request.state.cleanup.enter_context(ExitStack())
        lane, body, prompts = await self._read(body_class, request, writing)
        replies = await asyncio.to_thread(body.replies, lane.served, lane.worker.make_job, prompts)
        for prompt in prompts if body.scores_prompts() else ():
            scored = lane.worker.score(prompt.ids, body.alternatives() or 0, body.cache_salt)
            body.take_scores(await asyncio.wrap_future(scored))
        await self._submit(lane, replies, queue, writing)
        events = self._events(body, queue, len(replies), start)
        first = await anext(events)
        id = f"{body.id_prefix}{secrets.token_hex(12)}"
        head = {"id": id, "created": int(time.time()), "model": lane.served.name}
        if not body.stream:
            async for _ in events:
                pass
            return JSONResponse(body.whole(head, replies))
        stream = _stream(body, head, replies, first, events, request.url.path)
        return StreamingResponse(stream, media_type="text/event-stream")

    async def _events(
        self, body: Body, queue: Queue, unfinished: int, start: float
    ) -> AsyncIterator[list[Event]]:
        """The events of each update, until so many replies have ended. An error ends them all.

        When there have been none for long, it gives an empty list.
        """
        has_begun, deadline = False, time.monotonic() + KEEP_ALIVE_SECONDS
        while unfinished:
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    news = await queue.get()
            except TimeoutError:
                events = []
            else:
                events = _unless_error(body, news)
                if not has_begun:
                    self._metrics.first_token.observe(time.perf_counter() - start)
                elif not events:  # its tokens are held back
                    continue
                has_begun = True
            unfinished -= sum(event.what == "ends" for event in events)
            yield events
            deadline = time.monotonic() + KEEP_ALIVE_SECONDS

    async def _read(
        self, body_class: type[Body], request: Request, writing: ExitStack
    ) -> tuple[Lane, Body, list[ServedPrompt]]:
        content = await request.body()
        lane, body, prompts = await asyncio.to_thread(self._read_text, body_class, content)
        return lane, body, [await self._read_media(lane, prompt, writing) for prompt in prompts]

    def _read_text(
        self, body_class: type[Body], content: bytes
    ) -> tuple[Lane, Body, list[ServedPrompt]]:
        given = read_json(content)
        lane = self._lanes.named(given.get("model"))
        body = body_class.read(given, lane.served)
        if lane.served.model.main_input_name == "input_features":
            raise RequestError("model", "it only transcribes, at /v1/audio/transcriptions")
        return lane, body, body.prompts(lane.served)

    async def _read_media(
        self, lane: Lane, prompt: ServedPrompt, writing: ExitStack
    ) -> ServedPrompt:
        """Fetch and decode a prompt's media, which are then held until `writing` closes."""
        if prompt.unread is None:
            return prompt
        with blaming(prompt.unread.field):
            contents = await self._access.read(prompt.unread.urls)
        await self._decoded_requests.acquire()
        writing.callback(self._decoded_requests.release)
        decoded = self._media_thread.submit(with_media, lane.served, prompt, contents)
        prompt = await asyncio.wrap_future(decoded)
        writing.callback(prompt.media.clear)
        return prompt

    async def _submit(
        self, lane: Lane, replies: list[Reply], queue: Queue, writing: ExitStack
    ) -> None:
        """Start the replies' jobs. Their events go to `queue`, and the last closes `writing`."""
        loop = asyncio.get_running_loop()

        def submit_all() -> None:
            for reply in replies:
                lane.worker.submit(reply.job, partial(deliver, reply))

        def deliver(reply: Reply, update: Update) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(receive, reply, update)

        def receive(reply: Reply, update: Update) -> None:
            self._read_update(reply, update, queue)
            if reply not in self._open and self._open.keys().isdisjoint(replies):
                writing.close()

        if len(self._open) + len(replies) > self._lanes.rows + limits.WAITING_ANSWERS:
            raise HTTPException(429, BUSY)
        for reply in replies:
            self._open[reply] = lane.served.name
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
            reply.job.is_cancelled = True
            self._metrics.note_reply(reply, self._open.pop(reply))


def _unless_error(body: Body, news: list[Event] | Exception) -> list[Event]:
    if isinstance(news, Unenforceable):
        raise RequestError(None, str(news)) from news
    if isinstance(news, Exception):
        # Sound settings can still go badly together, as when they forbid every token.
        is_servers_fault = isinstance(news, Stopped) or is_out_of_memory(news)
        if body.generation_config.model_fields_set and not is_servers_fault:
            raise RequestError("generation_config", f"{news!s:.500}") from news
        raise news
    return news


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
            if events:
                yield encoded(*events)
            else:
                yield _COMMENT if (sign := body.keep_alive(head)) is None else sse(sign)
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
