"""OpenAI's chat completions, and its older completions of plain text."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from hf_hybrid_spec.hf.constraint import grammar_of_rule
from hf_hybrid_spec.hf.errors import RequestError
from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.fields import (
    Body,
    Budget,
    Json,
    Messages,
    TopLogprobs,
    effort_options,
)
from hf_hybrid_spec.serving.logprobs import Logprob
from hf_hybrid_spec.serving.parsers import CALL, REASONING, TEXT
from hf_hybrid_spec.serving.prompts import (
    Conversation,
    ServedPrompt,
    checked,
    encode_conversation,
    encode_text,
)
from hf_hybrid_spec.serving.reply import Block, Event, Reply
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.tools import openai_tools

_INFILLING = ("<|fim_%s|>", "<fim_%s>")  # as Qwen and StarCoder name their tokens


class _OpenAIBody(Body):
    """The fields and the usage report that both kinds of completion share."""

    max_tokens: Budget | None = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] | None = None
    stream_options: Json | None = None

    def budget(self) -> int | None:
        return self.max_tokens

    def choices(self) -> int:
        return self.n or 1

    def _usage(self, replies: list[Reply]) -> Json:
        """The request's token counts. A prompt counts once, however many choices it has."""
        first_choices = replies[:: self.choices()]
        prompt = sum(len(reply.job.tokens) for reply in first_choices)
        cached = sum(reply.cached for reply in first_choices)
        new = sum(reply.tokens for reply in replies)
        offered = sum(len(reply.job.prediction[0]) for reply in replies if reply.job.prediction)
        accepted = sum(reply.predicted for reply in replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": sum(reply.reasoned for reply in replies),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": max(offered - accepted, 0),
            },
        }

    def _ending(self, head: Json, replies: list[Reply]) -> Iterator[Json | str]:
        if (self.stream_options or {}).get("include_usage"):
            yield head | {"choices": [], "usage": self._usage(replies)}
        yield "[DONE]"


class ChatBody(_OpenAIBody):
    id_prefix: ClassVar = "chatcmpl-"
    refused: ClassVar = {
        "audio": (),
        "web_search_options": (),
        "moderation": (),
        "functions": ([],),
        "function_call": ("none",),
        "modalities": (["text"],),
        "echo": (False,),
        "best_of": (1,),
    }

    messages: Messages
    max_completion_tokens: Budget | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    response_format: Json | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    def budget(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "it needs `logprobs` to be true")
        return (self.top_logprobs or 0) if self.logprobs else None

    def prompts(self, served: Served) -> list[ServedPrompt]:
        tools = openai_tools(self.tools, self.tool_choice, self.parallel_tool_calls)
        rule = self.answer_rule(self.response_format, "response_format")
        options = effort_options(self.reasoning_effort) | (self.chat_template_kwargs or {})
        conversation = Conversation(self.messages, tools, rule, options)
        return [encode_conversation(served, conversation, "messages")]

    def whole(self, head: Json, replies: list[Reply]) -> Json:
        choices = [
            self._choice(reply, reply.logprobs, reply.finish, message=_message(reply))
            for reply in replies
        ]
        head = head | {"object": "chat.completion"}
        return head | {"choices": choices, "usage": self._usage(replies)}

    def chunks(self, head: Json, replies: list[Reply], event: Event | str) -> Iterator[Json | str]:
        head = head | {"object": "chat.completion.chunk"}
        match event:
            case "begins":
                opening = {"role": "assistant"}
                for reply in replies:
                    yield head | {"choices": [self._choice(reply, (), None, delta=opening)]}
            case Event("grows", reply, block, text, logprobs):
                delta = _delta(reply, block, text)
                yield head | {"choices": [self._choice(reply, logprobs, None, delta=delta)]}
            case Event("ends", reply, logprobs=logprobs):
                yield head | {"choices": [self._choice(reply, logprobs, reply.finish, delta={})]}
            case "done":
                yield from self._ending(head, replies)

    def _choice(
        self, reply: Reply, logprobs: Sequence[Logprob], finish: Any, **fields: Json
    ) -> Json:
        reported = {"content": logprobs, "refusal": None} if self.logprobs and logprobs else None
        return {"index": reply.index, **fields, "logprobs": reported, "finish_reason": finish}


def _message(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text(TEXT), "refusal": None}
    if reply.calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [_tool_call(block) for block in reply.calls]
    if reasoning := reply.text(REASONING):
        message["reasoning_content"] = reasoning
    return message


def _delta(reply: Reply, block: Block, text: str) -> Json:
    """What a stream sends when `block` grows by `text`. A tool call is sent whole."""
    if block.kind == CALL:
        return {"tool_calls": [_tool_call(block) | {"index": reply.calls.index(block)}]}
    return {"content" if block.kind == TEXT else "reasoning_content": text}


def _tool_call(block: Block) -> Json:
    function = {"name": block.name, "arguments": block.text}
    return {"id": f"call_{block.id}", "type": "function", "function": function}


class CompletionBody(_OpenAIBody):
    id_prefix: ClassVar = "cmpl-"
    default_budget: ClassVar = 1024
    continues_prompt: ClassVar = True

    prompt: str | list[Any]
    suffix: str | None = None
    echo: bool | None = None
    logprobs: TopLogprobs | None = None
    best_of: int | None = None
    response_format: Json | None = None
    _echoes: list[str]  # what goes before each prompt's answers

    def alternatives(self) -> int | None:
        return self.logprobs

    def prompts(self, served: Served) -> list[ServedPrompt]:
        if self.best_of not in (None, self.choices()):
            raise RequestError("best_of", "it must equal `n`")
        if self.echo and self.logprobs is not None:
            raise RequestError("echo", "the `logprobs` of a prompt are not computed")
        is_single = isinstance(self.prompt, str) or all(type(part) is int for part in self.prompt)
        given: list[Any] = [self.prompt] if is_single else list(self.prompt)
        if len(given) * self.choices() > limits.CHOICES:
            raise RequestError("prompt", f"its number, times `n`, may be at most {limits.CHOICES}")
        grammar = grammar_of_rule(self.answer_rule(self.response_format, "response_format"))
        rows = [checked(served, self._ids(served, prompt), "prompt") for prompt in given]
        self._echoes = [_as_text(served, prompt) if self.echo else "" for prompt in given]
        return [ServedPrompt(ids, grammar=grammar) for ids in rows]

    def _ids(self, served: Served, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            text = self._with_suffix(served, prompt) if self.suffix else prompt
            return encode_text(served, text, "prompt", adds_special_tokens=True) if text else []
        if not (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
            raise RequestError("prompt", "it must be text, token ids, or a list of either")
        if self.suffix:
            raise RequestError("suffix", "it needs a `prompt` that is text")
        served.vocabulary.check_tokens("prompt", prompt)
        return prompt

    def _with_suffix(self, served: Served, prompt: str) -> str:
        for name in _INFILLING:
            if name % "middle" in served.tokenizer.get_added_vocab():
                return f"{name % 'prefix'}{prompt}{name % 'suffix'}{self.suffix}{name % 'middle'}"
        raise RequestError("suffix", "this model has no tokens for filling in the middle of a text")

    def whole(self, head: Json, replies: list[Reply]) -> Json:
        choices = [
            self._choice(reply, self._echo(reply) + reply.text(TEXT), reply.logprobs, reply.finish)
            for reply in replies
        ]
        head = head | {"object": "text_completion"}
        return head | {"choices": choices, "usage": self._usage(replies)}

    def chunks(self, head: Json, replies: list[Reply], event: Event | str) -> Iterator[Json | str]:
        head = head | {"object": "text_completion"}
        match event:
            case "begins" if self.echo:
                for reply in replies:
                    yield head | {"choices": [self._choice(reply, self._echo(reply), (), None)]}
            case Event("grows" | "ends" as what, reply, _, text, logprobs):
                finish = reply.finish if what == "ends" else None
                yield head | {"choices": [self._choice(reply, text, logprobs, finish)]}
            case "done":
                yield from self._ending(head, replies)

    def _echo(self, reply: Reply) -> str:
        return self._echoes[reply.index // self.choices()]

    def _choice(self, reply: Reply, text: str, logprobs: Sequence[Logprob], finish: Any) -> Json:
        reported = {
            "tokens": [logprob["token"] for logprob in logprobs],
            "token_logprobs": [logprob["logprob"] for logprob in logprobs],
            "top_logprobs": [
                {entry["token"]: entry["logprob"] for entry in (*logprob["top_logprobs"], logprob)}
                for logprob in logprobs
            ],
            "text_offset": [logprob.offset for logprob in logprobs],
        }
        shown = None if self.logprobs is None else reported
        return {"index": reply.index, "text": text, "logprobs": shown, "finish_reason": finish}


def _as_text(served: Served, prompt: str | list[int]) -> str:
    return prompt if isinstance(prompt, str) else served.tokenizer.decode(prompt)
