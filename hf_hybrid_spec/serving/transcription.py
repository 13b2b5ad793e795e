"""OpenAI's transcriptions, for a speech model."""

import asyncio
from contextlib import ExitStack
from typing import Any

import torch
from fastapi import Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response

from hf_hybrid_spec.hf.errors import RequestError, blaming
from hf_hybrid_spec.serving.exchange import sse
from hf_hybrid_spec.serving.lanes import Lanes
from hf_hybrid_spec.serving.media import MediaDecoder
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.worker import Worker

_REFUSED = ("include", "timestamp_granularities", "known_speaker_names", "known_speaker_references")


async def transcribe(lanes: Lanes, request: Request) -> Response:
    if getattr(lanes.base.served.processor, "feature_extractor", None) is None:
        raise RequestError("model", "it takes no audio")
    async with request.form() as form:
        fields = {name.removesuffix("[]"): value for name, value in form.items()}
        file = fields.get("file", "")
        if isinstance(file, str):
            raise RequestError("file", "it must be an uploaded file")
        content = await file.read()
    served, worker = lanes.named(fields.get("model"))
    if refused := fields.keys() & _REFUSED:
        raise RequestError(refused.pop(), "this server does not support it")
    response_format = fields.get("response_format", "json")
    if response_format not in ("json", "text"):
        raise RequestError("response_format", 'it must be "json" or "text"')
    text = await asyncio.wrap_future(
        worker.lone_calls.submit(_text, served, worker, content, fields)
    )
    if str(fields.get("stream")).lower() == "true":
        delta = sse({"type": "transcript.text.delta", "delta": text})
        done = sse({"type": "transcript.text.done", "text": text})
        return Response(delta + done, media_type="text/event-stream")
    return JSONResponse({"text": text}) if response_format == "json" else PlainTextResponse(text)


def _text(served: Served, worker: Worker, content: bytes, fields: dict[str, Any]) -> str:
    model, processor = served.model, served.processor
    options: dict[str, Any] = {}
    rate = processor.feature_extractor.sampling_rate
    try:
        audio = MediaDecoder(processor, ExitStack()).sound(content)
    except Exception as error:  # each decoder has errors of its own
        raise RequestError("file", f"it cannot be read as audio: {error!s:.300}") from error
    extraction: dict[str, Any] = {"sampling_rate": rate, "return_tensors": "pt"}
    if len(audio) > getattr(processor.feature_extractor, "n_samples", len(audio)):
        # Whisper would otherwise hear only the first 30 seconds.
        extraction |= {"truncation": False, "padding": "longest", "return_attention_mask": True}
        options["return_timestamps"] = True
    inputs = processor(audio, **extraction).to(model.device, dtype=model.dtype)
    options |= _requested_options(served, fields)
    with blaming("language" if "language" in options else None):
        output = model.generate(**inputs, **options, candidate_generator=worker.generator)
    return processor.batch_decode(output, skip_special_tokens=True)[0]


def _requested_options(served: Served, fields: dict[str, Any]) -> dict[str, Any]:
    """generate()'s arguments for the request's temperature, prompt and language."""
    options: dict[str, Any] = {}
    with blaming("temperature"):
        temperature = float(fields.get("temperature") or 0)
        if temperature > 0:
            options |= {"temperature": temperature, "do_sample": True}
            torch.seed()  # or it would go on from the seed of another client's request
    with blaming("prompt"):
        if fields.get("prompt"):
            ids = served.processor.get_prompt_ids(fields["prompt"], return_tensors="pt")
            options["prompt_ids"] = ids.to(served.model.device)
    if fields.get("language"):
        options["language"] = fields["language"]
    return options
