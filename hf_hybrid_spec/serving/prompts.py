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
    """What a prompt still lacks. It is fetched and decoded apart from the text of others."""

    field: str  # of the request, that holds the messages
    urls: list[str]
    inputs: Callable[[list[bytes]], dict[str, Any]]  # from their contents, all of the model's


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


def encode_conversation(served: Served, given: Conversation, name: str) -> ServedPrompt:
    """`name` is the field that holds the messages."""
    with blaming(name):
        return _encode(served, given, name)


def _encode(served: Served, given: Conversation, name: str) -> ServedPrompt:
    template, tools, begun = Template(served, given.options), given.tools, ""
    read = partial(template.read, separator=given.separator)
    messages = [own | {"content": read(own.get("content"))} for own in given.messages]
    if not all(own.get("role") and isinstance(own["role"], str) for own in messages):
        raise RequestError(name, "each message needs a role")
    if given.continues and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        begun = messages.pop()["content"]
    if not any(own["content"] or own.get("tool_calls") for own in messages):
        raise RequestError(name, "the prompt is empty")
    _check_size(served, sum(len(own["content"]) for own in messages), name)
    if messages[0]["role"] in _SYSTEM:  # this value changes with each request of some agents
        messages[0]["content"] = _BILLING.sub(r"\g<1>00000", messages[0]["content"])
    is_enforced = tools.need_grammar or given.answer_rule is not None
    shown = template.shown_with_tools() if tools.functions else None
    # A model is left to its own form of calls where we can parse that, and need no grammar for it.
    has_general_form = shown is not None and OPEN in shown and '"arguments":' in shown
    has_own_form = bool(served.response_template) and not (is_enforced or has_general_form)
    uses_tools = tools.functions or any(own.get("tool_calls") for own in messages)
    is_native = has_own_form or not uses_tools or (has_general_form and template.shows_calls)
    turns, offered = _arranged(template, messages, tools, is_native)
    text = template.apply_chat_template(turns, tools=offered) + begun
    ids = encode_text(served, text, name, adds_special_tokens=template.is_bare)
    ids, unread = checked(served, ids, name), None
    if template.urls:
        unread = UnreadMedia(name, template.urls, partial(template.inputs, turns, offered, begun))
    reasoning, grammar = _reasoning_tags(served, template, text), None
    new_parser: Any = partial(TagParser, reasoning, bool(tools.functions))
    if has_own_form:
        own = served.tokenizer, served.response_template, text, tools.for_template
        new_parser = partial(TemplateParser, *own)
    if is_enforced:
        grammar = grammar_for(tools, given.answer_rule, reasoning, partial(_special_token, served))
    return ServedPrompt(
        ids, new_parser, grammar, most_calls=None if tools.parallel else 1, unread=unread
    )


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
    turns = [own | {"role": "user"} if own["role"] in _SYSTEM else own for own in turns]
    return fitted(template, _joined(turns), None), None


def _joined(turns: list[Message]) -> list[Message]:
    """Many templates insist that the roles alternate."""
    runs = groupby(turns, lambda own: "system" if own["role"] in _SYSTEM else own["role"])
    return [
        run[0] | {"role": role, "content": "\n\n".join(own["content"] for own in run)}
        for role, run in ((role, [*run]) for role, run in runs)
    ]


def _reasoning_tags(served: Served, template: Template, prompt: str) -> tuple[str, str] | None:
    """As `grammar_for` takes them. None if the model does not reason, or is told not to."""
    tags = ("<think>", "</think>") if "</think>" in template.chat_template else None
    for name, own in (served.response_template or {}).get("fields", {}).items():
        if name in REASONING_FIELDS and {type(own.get("open")), type(own.get("close"))} == {str}:
            tags = own["open"].strip(), own["close"].strip()
    if tags is None or prompt.rstrip().endswith(tags[1]):
        return None
    return ("", tags[1]) if prompt.rstrip().endswith(tags[0]) else tags


def _special_token(served: Served, text: str) -> int | None:
    token, *more = served.vocabulary.spellings.tokenize_str(text, parse_special=True)
    return token if served.vocabulary.spellings.is_special_token(token) and not more else None


def encode_text(served: Served, text: str, name: str, adds_special_tokens: bool) -> list[int]:
    """Tokenizing takes hundreds of bytes for each character, so a long text is first counted in
    slices, and only until it is sure not to fit.
    """
    _check_size(served, len(text), name)
    encode, count = partial(served.tokenizer.encode, verbose=False), 0
    for start in range(0, len(text) * (len(text) > 6 * served.context), _SLICE):
        count += len(encode(text[start : start + _SLICE])) - 8  # a cut may add a few
        if count > served.context:
            raise _too_long(served, name, f"over {count} tokens")
    return encode(text, add_special_tokens=adds_special_tokens)


def checked(served: Served, ids: list[int], name: str) -> list[int]:
    if not ids:
        raise RequestError(name, "the prompt is empty")
    if len(ids) >= served.context:
        raise _too_long(served, name, f"{len(ids)} tokens")
    return ids


def _check_size(served: Served, characters: int, name: str) -> None:
    if characters > limits.CHARACTERS_PER_TOKEN * served.context:
        raise _too_long(served, name, f"{characters} characters, which make more tokens")


def _too_long(served: Served, name: str, size: str) -> RequestError:
    """Agents know these words and this code, and shorten their conversation."""
    reason = f"prompt is too long: {size} > {served.context - 1} maximum"
    return RequestError(name, reason, "context_length_exceeded")
