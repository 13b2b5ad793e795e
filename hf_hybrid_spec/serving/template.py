"""The chat template for one request, whose messages may hold images, audio and video."""

import inspect
import secrets
from contextlib import ExitStack, suppress
from typing import Any

from hf_hybrid_spec.data.messages import Message
from hf_hybrid_spec.hf.errors import RequestError
from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.media import VIDEO_FRAMES, MediaDecoder
from hf_hybrid_spec.serving.thinking import EFFORTS
from hf_hybrid_spec.target import compat

_TRANSCRIPT = (  # for a model that has no template
    "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content }}\n\n{% endfor %}"
    "Assistant:"
)


class Template:
    """The model's chat template, with the options and the media of one request.

    It stands in for a tokenizer in data/messages.py, where a message's content is text. Each
    medium is therefore a mark in that text, until the template is applied.
    """

    def __init__(self, tokenizer: Any, processor: Any, options: dict[str, Any]) -> None:
        self._tokenizer, self._processor = tokenizer, processor
        self._media: list[dict[str, Any]] = []  # as parts of a message
        self.urls: list[str] = []  # of the same
        self._mark = secrets.token_hex(8)
        processor_has_template = getattr(processor, "chat_template", None) is not None
        self._owner = processor if processor_has_template else tokenizer
        self.is_bare = self._owner.chat_template is None
        self.chat_template = str(self._owner.chat_template or _TRANSCRIPT)
        self._options = self._variables_among(options)
        if "reasoning_effort" in self.chat_template:
            self._settle_effort()

    def _settle_effort(self) -> None:
        """Templates know only some efforts, and may refuse others. Take the nearest that works."""
        asked = self._options.get("reasoning_effort")
        if asked not in EFFORTS:
            return
        place = EFFORTS.index(asked)
        # Any effort is nearer to another than to none.
        nearest = sorted(EFFORTS[1:], key=lambda effort: abs(EFFORTS.index(effort) - place))
        for effort in asked, *nearest:
            self._options["reasoning_effort"] = effort
            with suppress(Exception):  # a template is a program, and may raise anything
                self.render([{"role": "user", "content": "?"}], None, opens_reply=True)
                return
        del self._options["reasoning_effort"]

    def _variables_among(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options that may reach the template as its variables.

        A processor would take any other option for its own, such as `images` to load.
        """
        arguments = inspect.signature(self._owner.apply_chat_template).parameters.keys()
        reserved = {*arguments, *self._tokenizer.special_tokens_map, "messages", "self"}
        if taken := options.keys() & (reserved - {"documents", "kwargs"}):
            raise RequestError("chat_template_kwargs", f"`{min(taken)}` cannot be set")
        if self._owner is not self._processor:
            return dict(options)
        variables = compat.template_variables(self.chat_template)
        return {name: value for name, value in options.items() if name in variables}

    def read(self, content: Any, separator: str) -> str:
        """A message's content as one text. It may come as parts, in the form of any protocol."""
        if content is None or isinstance(content, str):
            return content or ""
        text = ""
        for part in map(self._part, content):
            is_apart = text and not (text.endswith(self._mark) or part.startswith(self._mark))
            text += separator + part if is_apart else part
        return text

    def _part(self, part: dict[str, Any]) -> str:
        """A part's text, or a mark for its medium. `"" +` refuses a value that is no text."""
        kind = part["type"]
        source = part.get("source") or {}
        if kind in ("text", "input_text", "output_text", "refusal"):
            return "" + part["refusal" if kind == "refusal" else "text"]
        if kind == "tool_reference":
            return f"The tool {part['tool_name']} can now be called."
        if kind == "document" and source.get("type") == "text":
            return "" + source["data"]
        if kind == "image":
            url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
        elif kind == "input_audio":
            data = part[kind]["data"] if isinstance(part[kind], dict) else part[kind]
            url = data if ":" in data[:8] else f"data:;base64,{data}"
        elif kind in ("image_url", "input_image", "audio_url", "video_url"):
            url = part["image_url" if kind == "input_image" else kind]
            url = url["url"] if isinstance(url, dict) else url
        else:
            raise ValueError(f"a part of type {kind!r:.40} is not supported")
        return self._add_medium(kind.removeprefix("input_").removesuffix("_url"), url)

    def _add_medium(self, medium: str, url: Any) -> str:
        """Note an image, a sound or a video, and return the mark that stands for it."""
        reader = "feature_extractor" if medium == "audio" else f"{medium}_processor"
        if getattr(self._owner, reader, None) is None:
            raise ValueError(f"this model takes no {medium}")
        if len(self._media) == limits.MEDIA:
            raise ValueError(f"a request may have at most {limits.MEDIA} images, sounds or videos")
        self._media.append({"type": medium})
        self.urls.append("" + url)
        return f"{self._mark}{len(self._media) - 1}{self._mark}"

    def apply_chat_template(self, turns: list[Message], **given: Any) -> Any:
        if self._owner is self._processor:
            turns = [turn | {"content": self._parts(turn["content"])} for turn in turns]
        options = {"add_generation_prompt": True, "tokenize": False, **given, **self._options}
        if self.is_bare:
            options["chat_template"] = _TRANSCRIPT
        return self._owner.apply_chat_template(turns, **options)

    def _parts(self, text: str) -> list[dict[str, Any]]:
        """Split a text into parts again. Every second piece between marks is a medium's number."""
        return [
            dict(self._media[int(piece)]) if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(text.split(self._mark))
            if piece
        ]

    def render(self, turns: list[Message], tools: Any, opens_reply: bool) -> str:
        return self.apply_chat_template(turns, tools=tools, add_generation_prompt=opens_reply)

    def inputs(
        self, model: Any, turns: list[Message], tools: Any, begun: str, contents: list[bytes]
    ) -> dict[str, Any]:
        """All of the model's inputs. `contents` are the bytes behind `urls`."""
        kinds = [medium["type"] for medium in self._media]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "tools": tools}
        if begun:
            turns = [*turns, {"role": "assistant", "content": begun}]
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        if "video" in kinds:
            hears = getattr(self._owner, "feature_extractor", None) is not None
            options |= {"num_frames": VIDEO_FRAMES, "load_audio_from_video": hears}
        try:
            with ExitStack() as stack:
                self._media = MediaDecoder(self._owner, stack).parts(kinds, contents)
                inputs = self.apply_chat_template(turns, **options)
        except Exception as error:  # each library that decodes has errors of its own
            raise ValueError(f"its media cannot be read: {error}") from error
        finally:
            self._media = [{"type": kind} for kind in kinds]
        return dict(inputs.to(model.device, dtype=model.dtype))
