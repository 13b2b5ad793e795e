"""A conversation as the model's inputs, with the grammar and the parser for its answer."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from hf_hybrid_spec.data.messages import Message, fitted
from hf_hybrid_spec.hf.errors import RequestError, blaming
from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.parsers import REASONING_FIELDS, TagParser, TemplateParser
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.template import Template
from hf_hybrid_spec.serving.tools import OPEN, Tools, grammar_for, in_general_form

_SYSTEM = ("system", "developer")
_SLICE = 2**16  # characters
_BILLING = re.compile(r"\A(.*\bcch=)\w+")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # in the form of OpenAI's chat; their parts may be any protocol's
    tools: Tools = field(default_factory=Tools)
    answer_rule: str | None = None  # in Lark's syntax
    options: dict[str, Any] = field(default_factory=dict)  # for the chat template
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
    new_parser: Callable[[], TagParser | TemplateParser] = TagParser
    grammar: str | None = None
    media: dict[str, Any] = field(default_factory=dict)
    most_calls: int | None = None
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
    template = Template(served, conversation.options)
    tools = conversation.tools
    messages, begun = _read_messages(served, template, conversation, name)
    is_enforced = tools.need_grammar or conversation.answer_rule is not None
    has_general_form = _has_general_form(template, tools)
    # A model is left to its own form of calls where we can parse that, and need no grammar for it.
    has_own_form = bool(served.response_template) and not (is_enforced or has_general_form)
    uses_tools = tools.functions or any(message.get("tool_calls") for message in messages)
    is_native = has_own_form or not uses_tools or (has_general_form and template.shows_calls)
    turns, offered = _arranged(template, messages, tools, is_native)

    text = template.apply_chat_template(turns, tools=offered) + begun
    ids = encode_text(served, text, name, adds_special_tokens=template.is_bare)
    ids = checked(served, ids, name)
    unread = None
    if template.urls:
        unread = UnreadMedia(name, template.urls, partial(template.inputs, turns, offered, begun))

    reasoning = _reasoning_tags(served, template, text)
    new_parser: Callable[[], TagParser | TemplateParser]
    if has_own_form:
        new_parser = partial(
            TemplateParser, served.tokenizer, served.response_template, text, tools.for_template
        )
    else:
        new_parser = partial(TagParser, reasoning, bool(tools.functions))
    grammar = None
    if is_enforced:
        special_token = partial(_special_token, served)
        grammar = grammar_for(tools, conversation.answer_rule, reasoning, special_token)
    most_calls = None if tools.parallel else 1
    return ServedPrompt(ids, new_parser, grammar, most_calls=most_calls, unread=unread)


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
    if messages[0]["role"] in _SYSTEM:  # this value changes with each request of some agents
        messages[0]["content"] = _BILLING.sub(r"\g<1>00000", messages[0]["content"])
    return messages, begun


def _begins_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _has_general_form(template: Template, tools: Tools) -> bool:
    """Whether there are tools, and the template itself asks for calls in the general form."""
    shown = template.shown_with_tools() if tools.functions else None
    return shown is not None and OPEN in shown and '"arguments":' in shown


def _arranged(
    template: Template, messages: list[Message], tools: Tools, is_native: bool
) -> tuple[list[Message], Any]:
    """The turns and tools for the template, in the richest form of which it shows everything."""
    with suppress(ValueError):
        if is_native:
            return fitted(template, messages, tools.for_template), tools.for_template
    turns = _joined(in_general_form(messages, tools))
    with suppress(ValueError):
        return fitted(template, turns, None), None
    turns = [turn | {"role": "user"} if turn["role"] in _SYSTEM else turn for turn in turns]
    return fitted(template, _joined(turns), None), None


def _joined(turns: list[Message]) -> list[Message]:
    """Join neighbouring turns of one role, since many templates insist that the roles alternate."""
    joined = []
    runs = groupby(turns, lambda turn: "system" if turn["role"] in _SYSTEM else turn["role"])
    for role, group in runs:
        run = list(group)
        content = "\n\n".join(turn["content"] for turn in run)
        joined.append(run[0] | {"role": role, "content": content})
    return joined


def _reasoning_tags(served: Served, template: Template, prompt: str) -> tuple[str, str] | None:
    """The tags around the model's reasoning, as `grammar_for` takes them.

    They are None if the model does not reason, or is told not to.
    """
    tags = ("<think>", "</think>") if "</think>" in template.chat_template else None
    for name, region in (served.response_template or {}).get("fields", {}).items():
        if name not in REASONING_FIELDS:
            continue
        opening, closing = region.get("open"), region.get("close")
        if isinstance(opening, str) and isinstance(closing, str):
            tags = opening.strip(), closing.strip()
    if tags is None or prompt.rstrip().endswith(tags[1]):
        return None
    return ("", tags[1]) if prompt.rstrip().endswith(tags[0]) else tags


def _special_token(served: Served, text: str) -> int | None:
    token, *more = served.vocabulary.spellings.tokenize_str(text, parse_special=True)
    return token if served.vocabulary.spellings.is_special_token(token) and not more else None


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
    return RequestError(name, reason, "context_length_exceeded")
