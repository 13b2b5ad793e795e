"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import ClassVar

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from hf_hybrid_spec.dialects.pieces import BROKEN, CALL, REASONING, TEXT
from hf_hybrid_spec.dialects.tools import Tools
from hf_hybrid_spec.hf.errors import blaming
from hf_hybrid_spec.serving.fields import Body, BudgetFromZero, Json, Messages, Stops
from hf_hybrid_spec.serving.prompts import Conversation, ServedPrompt, encode_conversation
from hf_hybrid_spec.serving.reply import Block, Event, Reply
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.settings import Length
from hf_hybrid_spec.serving.thinking import Thinking
from hf_hybrid_spec.serving.tools import chosen_tools

_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    TEXT: ("text_delta", "text"),
    REASONING: ("thinking_delta", "thinking"),
    CALL: ("input_json_delta", "partial_json"),
}


class _ThinkingField(BaseModel):
    type: str | None = None
    budget_tokens: Length | None = None


class MessagesBody(Body):
    id_prefix: ClassVar = "msg_"
    refused: ClassVar = {"container": (), "mcp_servers": ([],)}

    messages: Messages
    system: str | list[Json] | None = None
    max_tokens: BudgetFromZero | None = None
    stop_sequences: Stops = Field([])
    tools: list[Json] = Field([])
    tool_choice: Json = Field({"type": "auto"})
    thinking: _ThinkingField = _ThinkingField(type="disabled")
    output_config: Json = Field({})
    output_format: Json | None = None  # the earlier name of `output_config.format`

    def budget(self) -> int | None:
        return self.max_tokens

    def stops(self) -> list[str]:
        return [*filter(None, self.stop_sequences), *super().stops()]

    def prompts(self, served: Served) -> list[ServedPrompt]:
        format = self.output_config.get("format") or self.output_format
        budget = self.thinking.budget_tokens
        if budget is None:
            budget = self.thinking_token_budget
        is_on, effort = self.thinking.type != "disabled", self.output_config.get("effort")
        thinking = Thinking(is_on, effort if isinstance(effort, str) else None, budget)
        turns: list[Json] = []
        if self.system:
            turns.append({"role": "system", "content": self.system})
        with blaming("messages"):
            for message in self.messages:
                turns += _turns(message)
        tools = self._tools()
        rule = self.answer_rule(format, "output_config", is_strict=True)
        options = self.chat_template_kwargs
        conversation = Conversation(
            turns, tools, rule, thinking, options, separator="\n", continues=True
        )
        return [encode_conversation(served, conversation, "messages")]

    def _tools(self) -> Tools:
        """The tools that have a schema. The others are Anthropic's, which a local model lacks."""
        functions = [
            {name: tool[name] for name in ("name", "description", "strict") if name in tool}
            | {"parameters": tool["input_schema"]}
            for tool in self.tools
            if "input_schema" in tool
        ]
        with blaming("tool_choice"):
            kind = self.tool_choice["type"]
            allowed = [self.tool_choice["name"]] if kind == "tool" else None
            parallel = not (allowed or self.tool_choice.get("disable_parallel_tool_use"))
            return chosen_tools(functions, _MODES.get(kind, f"type {kind}"), allowed, parallel)

    def whole(self, head: Json, replies: list[Reply]) -> Json:
        content = {"content": [_content(block) for block in replies[0].blocks]}
        return _begun(head, replies[0]) | content | _ending(replies[0])

    def chunks(self, head: Json, replies: list[Reply], event: Event | str) -> Iterator[Json | str]:
        match event:
            case "begins":
                yield {"type": "message_start", "message": _begun(head, replies[0])}
            case Event("opens", _, block):
                empty = _content(Block(block.kind, block.index, block.name, id=block.id))
                yield {"type": "content_block_start", "index": block.index, "content_block": empty}
            case Event("grows", _, block, text):
                kind, name = _DELTAS[block.kind]
                delta = {"type": kind, name: text}
                yield {"type": "content_block_delta", "index": block.index, "delta": delta}
            case Event("closes", _, block) if block.ending == BROKEN:
                # Anthropic's clients would complete its JSON, and run it.
                raise HTTPException(502, "The model broke off a call that had begun to stream.")
            case Event("closes", _, block):
                yield {"type": "content_block_stop", "index": block.index}
            case Event("ends", reply):
                yield {"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)}
                yield {"type": "message_stop"}

    def keep_alive(self, head: Json) -> Json:
        return {"type": "ping"}


def _turns(message: Json) -> Iterator[Json]:
    """One of Anthropic's messages as turns of OpenAI's chat, where each tool's result is a turn."""
    if isinstance(message["content"], str):
        yield {"role": message["role"], "content": message["content"]}
        return
    turn: Json = {"role": message["role"], "content": []}
    for part in message["content"]:
        if part["type"] == "tool_result":
            yield _tool_result(part)
        elif part["type"] == "tool_use":
            function = {"name": part["name"], "arguments": part["input"]}
            call = {"id": part["id"], "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(call)
        elif part["type"] == "thinking":
            turn["reasoning_content"] = part["thinking"]
        elif part["type"] != "redacted_thinking":
            turn["content"].append(part)
    if turn["content"] or "tool_calls" in turn:
        yield turn


def _tool_result(part: Json) -> Json:
    content = part.get("content") or []
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    heading = [{"type": "text", "text": "Error:"}] if part.get("is_error") else []
    content = heading + content  # unlike unpacking, this refuses what is no list
    return {"role": "tool", "tool_call_id": part["tool_use_id"], "content": content}


def _content(block: Block) -> Json:
    if block.kind == CALL:
        call = {"name": block.name, "input": json.loads(block.text or "{}")}
        return {"type": "tool_use", "id": f"toolu_{block.id}", **call}
    if block.kind == TEXT:
        return {"type": "text", "text": block.text}
    return {"type": "thinking", "thinking": block.text, "signature": ""}


def _begun(head: Json, reply: Reply) -> Json:
    return {
        "id": head["id"],
        "type": "message",
        "role": "assistant",
        "model": head["model"],
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(reply),
    }


def _ending(reply: Reply) -> Json:
    reason = "stop_sequence" if reply.stop else _STOP_REASONS[reply.finish or "stop"]
    if reply.finish == "length" and reply.bounds.is_context:
        reason = "model_context_window_exceeded"
    return {"stop_reason": reason, "stop_sequence": reply.stop}


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": len(reply.job.tokens) - reply.cached,
        "cache_read_input_tokens": reply.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.tokens,
    }
