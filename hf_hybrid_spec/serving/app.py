"""The server's routes, and the uvicorn server that runs them."""

from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from hf_hybrid_spec.generator.generator import setup_of
from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.chat import ChatBody, CompletionBody
from hf_hybrid_spec.serving.exchange import Exchanges, read_json, sse
from hf_hybrid_spec.serving.fetching import MediaAccess
from hf_hybrid_spec.serving.fields import Body, Json
from hf_hybrid_spec.serving.gate import Gate, error_response
from hf_hybrid_spec.serving.messages import MessagesBody
from hf_hybrid_spec.serving.metrics import Metrics
from hf_hybrid_spec.serving.responses import ResponsesBody
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.transcription import transcribe
from hf_hybrid_spec.serving.worker import Worker

_PROTOCOLS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_GRACE_SECONDS = 2  # for the last errors to reach their clients


def build_app(served: Served, worker: Worker, key: str | None, access: MediaAccess) -> FastAPI:
    app = FastAPI(openapi_url=None)
    metrics = Metrics()
    exchanges = Exchanges(served, worker, metrics, access)
    room = worker.rows + limits.WAITING_ANSWERS
    app.add_middleware(Gate, key=key, room=room, note=metrics.note_request)
    app.exception_handler(HTTPException)(
        lambda request, error: error_response(request.url.path, error)
    )
    for path, body_class in _PROTOCOLS.items():
        app.add_route(path, partial(exchanges.answer, body_class), ["POST"])
    app.add_route("/v1/audio/transcriptions", partial(transcribe, served, worker), ["POST"])
    model = _model_entry(served)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Json:
        return {"input_tokens": await exchanges.count_tokens(MessagesBody, request)}

    @app.api_route("/v1/models", methods=["GET", "OPTIONS"])
    async def models() -> Json:
        page = {"has_more": False, "first_id": served.name, "last_id": served.name}
        return {"object": "list", "data": [model], **page}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        if name != served.name:
            raise HTTPException(404, f"This server has only the model {served.name!r}.")
        return model

    @app.get("/health")
    async def health() -> Json:
        if worker.is_stopped:
            raise HTTPException(503, "The server is shutting down.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.post("/load_model")
    async def load_model(request: Request) -> Response:
        """`transformers chat` does not start unless the server answers this."""
        served.check_name(read_json(await request.body()).get("model"))
        ready = {"status": "ready", "model": served.name, "cached": True}
        return Response(sse(ready), media_type="text/event-stream")

    @app.post("/reset")
    async def reset() -> Json:
        worker.forget()
        return {"status": "ok"}

    return app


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
    """An HTTP server that stops when its worker does. A signal stops both."""

    def __init__(
        self,
        served: Served,
        worker: Worker,
        key: str | None,
        access: MediaAccess | None = None,
        **address: Any,
    ) -> None:
        self._worker = worker
        app = build_app(served, worker, key, access or MediaAccess())
        super().__init__(uvicorn.Config(app, **address, timeout_graceful_shutdown=_GRACE_SECONDS))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._worker.stop()
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: Any = None) -> None:
        """Flush the saved state now: uvicorn next raises the signal again, ending the process."""
        await super().shutdown(sockets)
        if (warm := setup_of(self._worker.generator).warm) is not None:
            warm.folder.flush()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._worker.is_stopped
