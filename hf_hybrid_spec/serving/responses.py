"""OpenAI's Responses API, without stored state: a client sends the whole conversation each time."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from hf_hybrid_spec.dialects.history import SYSTEM_ROLES
from hf_hybrid_spec.dialects.pieces import CALL, TEXT, WHOLE
from hf_hybrid_spec.hf.errors import RequestError, blaming
from hf_hybrid_spec.serving.fields import (
    Body,
    Budget,
    Json,
    Messages,
    TopLogprobs,
)
from hf_hybrid_spec.serving.prompts import TOO_LONG, Conversation, ServedPrompt, encode_conversation
from hf_hybrid_spec.serving.reply import Block, Event, Reply
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.thinking import Thinking
from hf_hybrid_spec.serving.tools import custom_call, openai_tools

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
}


class ResponsesBody(Body):
    id_prefix: ClassVar = "resp_"
    refused: ClassVar = {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "moderation": (),
        "background": (False,),
        "context_management": ([],),
        "image": (),
    }

    input: Annotated[str | Messages, Field(union_mode="left_to_right")]
    instructions: str | None = None
    max_output_tokens: Budget | None = None
    text: Json = Field({"format": {"type": "text"}})
    tools: list[Json] = Field([])
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json | None = None
    include: list[str] = Field([])
    top_logprobs: TopLogprobs | None = None
    metadata: Json = Field({})
    truncation: Literal["auto", "disabled"] = "disabled"
    _events_sent: int = 0

    def budget(self) -> int | None:
        return self.max_output_tokens

    def alternatives(self) -> int | None:
        is_asked = self.top_logprobs or "message.output_text.logprobs" in self.include
        return (self.top_logprobs or 0) if is_asked else None

    def prompts(self, served: Served) -> list[ServedPrompt]:
        tools = openai_tools(self.tools, self.tool_choice, self.parallel_tool_calls)
        rule = self.answer_rule(self.text.get("format"), "text")
        effort = (self.reasoning or {}).get("effort")
        if not isinstance(effort, str | None):
            raise RequestError("reasoning", "its `effort` must be text")
        thinking = Thinking.of_effort(effort, self.thinking_token_budget)
        with blaming("input"):
            messages = _messages(self.input)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        conversation = Conversation(messages, tools, rule, thinking, self.chat_template_kwargs)
        if self.truncation == "auto":
            return [_truncated(served, conversation)]
        return [encode_conversation(served, conversation, "input")]

    def whole(self, head: Json, replies: list[Reply]) -> Json:
        (reply,) = replies
        prompt = len(reply.job.tokens)
        is_cut = reply.finish == "length"
        return self._begun(head) | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(reply, block) for block in reply.blocks],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": reply.cached, "cache_write_tokens": 0},
                "output_tokens": reply.tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoned},
                "total_tokens": prompt + reply.tokens,
            },
        }

    def _begun(self, head: Json) -> Json:
        return self.model_dump(include=_ECHOED) | {
            "id": head["id"],
            "object": "response",
            "created_at": head["created"],
            "model": head["model"],
            "status": "in_progress",
            "output": [],
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _item(self, reply: Reply, block: Block) -> Json:
        is_cut = reply.finish == "length" and block is reply.blocks[-1]
        if block.kind == CALL:
            is_cut = block.ending != WHOLE
        item = {"id": f"item_{block.id}", "status": "incomplete" if is_cut else "completed"}
        if block.kind == CALL:
            kind, field = _call_fields(block)
            call = {"call_id": f"call_{block.id}", "name": block.name, field: block.text}
            return item | {"type": kind, **call, **self._namespace(block.name)}
        if block.kind == TEXT:
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}

    def _namespace(self, name: str) -> Json:
        """The field that names the namespace of the function `name`, if it is in one."""
        for tool in self.tools:
            if tool.get("type") != "namespace":
                continue
            if any(function.get("name") == name for function in tool["tools"]):
                return {"namespace": tool.get("name")}
        return {}

    def chunks(self, head: Json, replies: list[Reply], event: Event | str) -> Iterator[Json | str]:
        if event == "begins":
            for name in "created", "in_progress":
                yield self._event(name, response=self._begun(head))
        elif isinstance(event, str):
            response = self.whole(head, replies)
            yield self._event(response["status"], response=response)
        elif event.what != "ends":
            yield from self._block_events(event)

    def _block_events(self, event: Event) -> Iterator[Json]:
        what, reply, block, text, logprobs = event
        item = self._item(reply, block)
        is_call = block.kind == CALL
        place: Json = {"item_id": item["id"], "output_index": block.index}
        if not is_call:
            place["content_index"] = 0
        kind, field = _call_fields(block)
        topic = f"{kind}_{field}" if is_call else item["content"][0]["type"]
        if what == "opens":
            empty: Json = {field: ""} if is_call else {"content": []}
            empty["status"] = "in_progress"
            yield self._event("output_item.added", output_index=block.index, item=item | empty)
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(Block(block.kind, 0)))
        elif what == "grows":
            yield self._event(f"{topic}.delta", **place, delta=text, logprobs=logprobs)
        elif is_call and block.ending != WHOLE:
            return  # agents run every call that is said to be done
        elif is_call:
            yield self._event(f"{topic}.done", **place, **{field: block.text}, name=block.name)
        else:
            yield self._event(f"{topic}.done", **place, text=block.text, logprobs=block.logprobs)
            yield self._event("content_part.done", **place, part=_part(block))
        if what == "closes":
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, **fields: Any) -> Json:
        event = {"type": f"response.{kind}", "sequence_number": self._events_sent, **fields}
        self._events_sent += 1
        return event

    def keep_alive(self, head: Json) -> Json:
        return self._event("in_progress", response=self._begun(head))

    def failure(self, head: Json, body: Json) -> Json:
        error = {"code": "server_error", "message": body["error"]["message"]}
        response = self._begun(head) | {"status": "failed", "error": error}
        return self._event("failed", response=response)


def _truncated(served: Served, conversation: Conversation) -> ServedPrompt:
    """Drop the oldest turns but the system's, up to a turn of the user's, until the rest fits."""
    messages = conversation.messages
    starts = [0, *(n for n, message in enumerate(messages) if n and message["role"] == "user")]

    def from_turn(start: int) -> ServedPrompt:
        kept = [message for message in messages[:start] if message["role"] in SYSTEM_ROLES]
        shortened = replace(conversation, messages=kept + messages[start:])
        return encode_conversation(served, shortened, "input")

    def fitting(start: int) -> ServedPrompt | None:
        try:
            return from_turn(start)
        except RequestError as error:
            if error.reason_code != TOO_LONG:
                raise
            return None

    if (whole := fitting(0)) is not None:
        return whole
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda n: fitting(n) is not None)
    return from_turn(starts[first])


def _call_fields(block: Block) -> tuple[str, str]:
    """The type of a call's item, and the field that holds its text."""
    return ("custom_tool_call", "input") if block.is_custom else ("function_call", "arguments")


def _part(block: Block) -> Json:
    if block.kind != TEXT:
        return {"type": "reasoning_text", "text": block.text}
    return {
        "type": "output_text",
        "text": block.text,
        "annotations": [],
        "logprobs": block.logprobs,
    }


def _messages(items: str | list[Json]) -> list[Json]:
    """A request's `input` as chat messages.

    The reasoning, text and calls of one answer are several items, but one message.
    """
    if isinstance(items, str) or str(items[0].get("type")).startswith("input_"):
        return [{"role": "user", "content": items}]
    messages = list[Json]()

    def answer() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        kind = item.get("type") or "message"
        if kind == "message" and item["role"] == "assistant" and "content" not in answer():
            answer()["content"] = item.get("content")
        elif kind == "message":
            messages.append({"role": item["role"], "content": item.get("content")})
        elif kind == "reasoning":
            parts = item.get("content") or item.get("summary") or ()
            answer()["reasoning_content"] = "".join(part["text"] for part in parts)
        elif kind == "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            answer().setdefault("tool_calls", []).append(call)
        elif kind == "custom_tool_call":
            call = custom_call(item["call_id"], item["name"], item["input"])
            answer().setdefault("tool_calls", []).append(call)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = {"tool_call_id": item["call_id"], "content": item["output"]}
            messages.append({"role": "tool", **result})
        else:
            raise ValueError(f"an item of type {kind!r:.40} is not supported")
    return messages
