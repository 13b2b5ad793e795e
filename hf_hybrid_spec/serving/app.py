"""The server's routes, and the uvicorn server that runs them."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from hf_hybrid_spec.generator.generator import setup_of
from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.chat import ChatBody, CompletionBody
from hf_hybrid_spec.serving.exchange import Exchanges, read_json, sse
from hf_hybrid_spec.serving.fetching import MediaAccess
from hf_hybrid_spec.serving.fields import Body, Json
from hf_hybrid_spec.serving.gate import Gate, error_response
from hf_hybrid_spec.serving.lanes import Lane, Lanes
from hf_hybrid_spec.serving.messages import MessagesBody
from hf_hybrid_spec.serving.metrics import Metrics
from hf_hybrid_spec.serving.responses import ResponsesBody
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.tokenizing import detokenize, tokenize, tokenizer_info
from hf_hybrid_spec.serving.transcription import transcribe
from hf_hybrid_spec.serving.worker import Worker

_PROTOCOLS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_GRACE_SECONDS = 2  # for the last errors to reach their clients


def build_app(lanes: Lanes, key: str | None, access: MediaAccess) -> FastAPI:
    app = FastAPI(openapi_url=None)
    metrics = Metrics()
    exchanges = Exchanges(lanes, metrics, access)
    room = lanes.rows + limits.WAITING_ANSWERS
    app.add_middleware(Gate, key=key, room=room, note=metrics.note_request)
    app.exception_handler(HTTPException)(
        lambda request, error: error_response(request.url.path, error)
    )
    for path, body_class in _PROTOCOLS.items():
        app.add_route(path, partial(exchanges.answer, body_class), ["POST"])
    app.add_route("/v1/audio/transcriptions", partial(transcribe, lanes), ["POST"])
    for path, convert in ("/tokenize", tokenize), ("/detokenize", detokenize):
        app.add_route(path, partial(_converted, lanes, convert), ["POST"])
    entries = {lane.served.name: _model_entry(lane.served) for lane in lanes}

    @app.get("/tokenizer_info")
    async def describe_tokenizer() -> Json:
        return tokenizer_info(lanes.base.served)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Json:
        return {"input_tokens": await exchanges.count_tokens(MessagesBody, request)}

    @app.api_route("/v1/models", methods=["GET", "OPTIONS"])
    async def models() -> Json:
        names = list(entries)
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return {"object": "list", "data": list(entries.values()), **page}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        if name not in entries:
            raise HTTPException(404, f"This server has only {', '.join(map(repr, entries))}.")
        return entries[name]

    @app.get("/health")
    async def health() -> Json:
        if lanes.is_stopped:
            raise HTTPException(503, "The server is shutting down.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.post("/load_model")
    async def load_model(request: Request) -> Response:
        """`transformers chat` does not start unless the server answers this."""
        served, _ = lanes.named(read_json(await request.body()).get("model"))
        ready = {"status": "ready", "model": served.name, "cached": True}
        return Response(sse(ready), media_type="text/event-stream")

    @app.post("/reset")
    async def reset() -> Json:
        lanes.base.worker.forget()  # all lanes have one generator
        return {"status": "ok"}

    return app


async def _converted(
    lanes: Lanes, convert: Callable[[Served, Json], Json], request: Request
) -> Response:
    def work(content: bytes) -> Response:
        given = read_json(content)
        return JSONResponse(convert(lanes.named(given.get("model")).served, given))

    return await asyncio.to_thread(work, await request.body())


def _model_entry(served: Served) -> Json:
    """The model as `/v1/models` lists it, for OpenAI's clients and Anthropic's alike."""
    owner = "local" if Path(served.name).exists() else served.name.rpartition("/")[0]
    return {
        "id": served.name,
        "object": "model",
        "created": 0,
        "owned_by": owner,
        "status": {"value": "loaded"},
        "max_model_len": served.context,
        # The rest are Anthropic's.
        "lifecycle": "active",
        "type": "model",
        "display_name": served.name,
        "created_at": "1970-01-01T00:00:00Z",
    }


class Server(uvicorn.Server):
    """An HTTP server that stops when one of its workers does. A signal stops them all."""

    def __init__(
        self,
        served: Served,
        worker: Worker,
        key: str | None,
        access: MediaAccess | None = None,
        adapters: Sequence[Lane] = (),
        **address: Any,
    ) -> None:
        self._lanes = Lanes(Lane(served, worker), adapters)
        app = build_app(self._lanes, key, access or MediaAccess())
        super().__init__(uvicorn.Config(app, **address, timeout_graceful_shutdown=_GRACE_SECONDS))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        for lane in self._lanes:
            lane.worker.stop()
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: Any = None) -> None:
        """Flush the saved state now: uvicorn next raises the signal again, ending the process."""
        await super().shutdown(sockets)
        if (warm := setup_of(self._lanes.base.worker.generator).warm) is not None:
            warm.folder.flush()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._lanes.is_stopped
