"""A conversation as the model's inputs, with the grammar and the parser for its answer."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from hf_hybrid_spec.data.messages import Message
from hf_hybrid_spec.dialects.history import SYSTEM_ROLES, Arranged, in_general_form, in_own_form
from hf_hybrid_spec.dialects.rules import Inexpressible
from hf_hybrid_spec.dialects.tools import Tools
from hf_hybrid_spec.dialects.turn import Turn
from hf_hybrid_spec.hf.errors import RequestError, blaming
from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.template import Template
from hf_hybrid_spec.serving.thinking import Thinking

TOO_LONG = "context_length_exceeded"
_SLICE = 2**16  # characters
_BILLING = re.compile(r"\A(.*\bcch=)\w+")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # in the form of OpenAI's chat; their parts may be any protocol's
    tools: Tools = field(default_factory=Tools)
    answer_rule: str | None = None  # in Lark's syntax
    thinking: Thinking = field(default_factory=Thinking)
    options: dict[str, Any] | None = None  # for the chat template; they win over `thinking`
    separator: str = " "  # between a message's parts
    continues: bool = False  # whether a last message of the assistant's is the start of the answer


@dataclass(frozen=True)
class UnreadMedia:
    """Media that a prompt still lacks, to be fetched and decoded apart from the text of others."""

    field: str  # of the request, that holds the messages
    urls: list[str]
    inputs: Callable[[list[bytes]], dict[str, Any]]  # the model's inputs, from the URLs' contents


@dataclass(frozen=True)
class ServedPrompt:
    ids: list[int]
    turn: Turn
    grammar: str | None = None
    media: dict[str, Any] = field(default_factory=dict)
    thinking_budget: int | None = None
    unread: UnreadMedia | None = None  # until `with_media`, the ids are only those of the text


def with_media(served: Served, prompt: ServedPrompt, contents: list[bytes]) -> ServedPrompt:
    assert prompt.unread is not None
    with blaming(prompt.unread.field):
        media = prompt.unread.inputs(contents)
    ids = checked(served, media.pop("input_ids")[0].tolist(), prompt.unread.field)
    return replace(prompt, ids=ids, media=media, unread=None)


def encode_conversation(served: Served, conversation: Conversation, name: str) -> ServedPrompt:
    """Make the prompt for a conversation. Errors blame `name`, the field with the messages."""
    with blaming(name):
        return _encode(served, conversation, name)


def _encode(served: Served, conversation: Conversation, name: str) -> ServedPrompt:
    """The model's own form of calls comes first. Whichever the prompt shows is also parsed."""
    options = conversation.thinking.variables() | (conversation.options or {})
    template, dialect = served.template(options), served.dialect(options)
    messages, begun = _read_messages(served, template, conversation, name)
    tools, rule = conversation.tools, conversation.answer_rule
    is_enforced = tools.need_grammar or rule is not None

    def prompt_of(arranged: Arranged, is_stock: bool = False) -> ServedPrompt:
        text = template.render(arranged.turns, arranged.tools, opens_reply=True) + begun
        ids = encode_text(served, text, name, adds_special_tokens=template.is_bare)
        turn = Turn(served.tokenizer, served.added, arranged.dialect, tools, text, is_stock)
        unread = None
        if template.urls:
            inputs = partial(template.inputs, served.model, arranged.turns, arranged.tools, begun)
            unread = UnreadMedia(name, template.urls, inputs)
        return ServedPrompt(
            checked(served, ids, name),
            turn,
            grammar=turn.grammar(rule) if is_enforced else None,
            thinking_budget=conversation.thinking.most_tokens(template.chat_template),
            unread=unread,
        )

    # Transformers can parse by a `response_template`, but there is no grammar for one.
    is_stock = bool(served.response_template) and not (dialect.calls or is_enforced)
    uses_tools = tools.functions or any(message.get("tool_calls") for message in messages)
    rendered = None
    if dialect.calls or is_stock or not uses_tools:
        with suppress(ValueError):
            rendered = in_own_form(template, dialect, messages, tools)
    if rendered is not None:
        with suppress(Inexpressible):
            return prompt_of(rendered, is_stock)
    return prompt_of(in_general_form(template, dialect, messages, tools))


def _read_messages(
    served: Served, template: Template, conversation: Conversation, name: str
) -> tuple[list[Message], str]:
    """The checked messages with their content as text, and any start of the answer apart."""
    messages = [
        message | {"content": template.read(message.get("content"), conversation.separator)}
        for message in conversation.messages
    ]
    if not all(message.get("role") and isinstance(message["role"], str) for message in messages):
        raise RequestError(name, "each message needs a role")
    begun = ""
    if conversation.continues and _begins_answer(messages[-1]):
        begun = messages.pop()["content"]
    if not any(message["content"] or message.get("tool_calls") for message in messages):
        raise RequestError(name, "the prompt is empty")
    _check_size(served, sum(len(message["content"]) for message in messages), name)
    if messages[0]["role"] in SYSTEM_ROLES:  # this value changes with each request of some agents
        messages[0]["content"] = _BILLING.sub(r"\g<1>00000", messages[0]["content"])
    return messages, begun


def _begins_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def encode_text(served: Served, text: str, name: str, adds_special_tokens: bool) -> list[int]:
    """Tokenize a prompt, unless it is sure not to fit the context.

    Tokenizing takes hundreds of bytes for each character, so a long text is first counted in
    slices, and only until it is sure not to fit.
    """
    _check_size(served, len(text), name)
    encode = partial(served.tokenizer.encode, verbose=False)
    if len(text) > 6 * served.context:
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(encode(text[start : start + _SLICE])) - 8  # a cut may add a few
            if count > served.context:
                raise _too_long(served, name, f"over {count} tokens")
    return encode(text, add_special_tokens=adds_special_tokens)


def checked(served: Served, ids: list[int], name: str) -> list[int]:
    """Return a prompt's `ids`, unless they are empty or leave no room for an answer."""
    if not ids:
        raise RequestError(name, "the prompt is empty")
    if len(ids) >= served.context:
        raise _too_long(served, name, f"{len(ids)} tokens")
    return ids


def _check_size(served: Served, characters: int, name: str) -> None:
    if characters > limits.CHARACTERS_PER_TOKEN * served.context:
        raise _too_long(served, name, f"{characters} characters, which make more tokens")


def _too_long(served: Served, name: str, size: str) -> RequestError:
    """The error for a long prompt. Agents know its words and code, and shorten the conversation."""
    reason = f"prompt is too long: {size} > {served.context - 1} maximum"
    return RequestError(name, reason, TOO_LONG)
