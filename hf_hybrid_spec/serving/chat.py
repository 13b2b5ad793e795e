"""OpenAI's chat completions, and its older completions of plain text."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field, PrivateAttr

from hf_hybrid_spec.dialects.pieces import CALL, REASONING, TEXT
from hf_hybrid_spec.dialects.turn import Turn
from hf_hybrid_spec.hf.constraint import grammar_of_rule
from hf_hybrid_spec.hf.errors import RequestError, blaming
from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.fields import (
    Body,
    Budget,
    BudgetFromZero,
    Json,
    Messages,
    TopLogprobs,
)
from hf_hybrid_spec.serving.logprobs import Logprob
from hf_hybrid_spec.serving.prompts import (
    Conversation,
    ServedPrompt,
    checked,
    encode_conversation,
    encode_text,
)
from hf_hybrid_spec.serving.reply import Block, Event, Reply
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.thinking import Thinking
from hf_hybrid_spec.serving.tools import custom_call, openai_tools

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
        thinking = Thinking.of_effort(self.reasoning_effort, self.thinking_token_budget)
        with blaming("messages"):
            messages = list(map(_with_function_calls, self.messages))
        conversation = Conversation(messages, tools, rule, thinking, self.chat_template_kwargs)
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
            case Event("opens", reply, block) if block.kind == CALL:
                delta: Json = {"tool_calls": [_tool_call(block, "") | _place(reply, block)]}
                yield head | {"choices": [self._choice(reply, (), None, delta=delta)]}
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
        message["tool_calls"] = [_tool_call(block, block.text) for block in reply.calls]
    if reasoning := reply.text(REASONING):
        message["reasoning_content"] = reasoning
    return message


def _delta(reply: Reply, block: Block, text: str) -> Json:
    """What a stream sends when `block` grows by `text`."""
    if block.kind != CALL:
        return {"content" if block.kind == TEXT else "reasoning_content": text}
    kind, field = _call_fields(block)
    return {"tool_calls": [{kind: {field: text}, **_place(reply, block)}]}


def _place(reply: Reply, call: Block) -> Json:
    return {"index": sum(block.kind == CALL for block in reply.blocks[: call.index])}


def _tool_call(block: Block, text: str) -> Json:
    kind, field = _call_fields(block)
    return {"id": f"call_{block.id}", "type": kind, kind: {"name": block.name, field: text}}


def _call_fields(block: Block) -> tuple[str, str]:
    """The type of a call, and the field that holds its text."""
    return ("custom", "input") if block.is_custom else ("function", "arguments")


def _with_function_calls(message: Json) -> Json:
    calls = [
        custom_call(call.get("id"), call["custom"]["name"], call["custom"]["input"])
        if call.get("type") == "custom"
        else call
        for call in message.get("tool_calls") or ()
    ]
    return message | {"tool_calls": calls} if calls else message


class CompletionBody(_OpenAIBody):
    id_prefix: ClassVar = "cmpl-"
    default_budget: ClassVar = 1024
    continues_prompt: ClassVar = True

    prompt: str | list[Any]
    max_tokens: BudgetFromZero | None = None
    suffix: str | None = None
    echo: bool | None = None
    logprobs: TopLogprobs | None = None
    best_of: int | None = None
    response_format: Json | None = None
    _echoes: list[str]  # what goes before each prompt's answers
    _scores: list[list[Logprob]] = PrivateAttr([])  # of their tokens, if those are asked for

    def alternatives(self) -> int | None:
        return self.logprobs

    def scores_prompts(self) -> bool:
        return bool(self.echo) and self.logprobs is not None

    def take_scores(self, logprobs: list[Logprob]) -> None:
        self._scores.append(logprobs)

    def prompts(self, served: Served) -> list[ServedPrompt]:
        if self.best_of not in (None, self.choices()):
            raise RequestError("best_of", "it must equal `n`")
        if self.scores_prompts() and served.model.config.is_encoder_decoder:
            raise RequestError("echo", "a model with an encoder gives its prompt no `logprobs`")
        is_single = isinstance(self.prompt, str) or all(type(part) is int for part in self.prompt)
        given: list[Any] = [self.prompt] if is_single else list(self.prompt)
        if len(given) * self.choices() > limits.CHOICES:
            raise RequestError("prompt", f"its number, times `n`, may be at most {limits.CHOICES}")
        grammar = grammar_of_rule(self.answer_rule(self.response_format, "response_format"))
        rows = [checked(served, self._ids(served, prompt), "prompt") for prompt in given]
        self._echoes = [_as_text(served, prompt) if self.echo else "" for prompt in given]
        return [ServedPrompt(ids, Turn(served.tokenizer, served.added), grammar) for ids in rows]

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
            self._choice(reply, reply.text(TEXT), reply.logprobs, reply.finish, echoes=True)
            for reply in replies
        ]
        head = head | {"object": "text_completion"}
        return head | {"choices": choices, "usage": self._usage(replies)}

    def chunks(self, head: Json, replies: list[Reply], event: Event | str) -> Iterator[Json | str]:
        head = head | {"object": "text_completion"}
        match event:
            case "begins" if self.echo:
                for reply in replies:
                    yield head | {"choices": [self._choice(reply, "", (), None, echoes=True)]}
            case Event("grows" | "ends" as what, reply, _, text, logprobs):
                finish = reply.finish if what == "ends" else None
                yield head | {"choices": [self._choice(reply, text, logprobs, finish)]}
            case "done":
                yield from self._ending(head, replies)

    def _choice(
        self,
        reply: Reply,
        text: str,
        logprobs: Sequence[Logprob],
        finish: Any,
        echoes: bool = False,
    ) -> Json:
        """With `echoes`, it begins with whatever is to be repeated of its prompt."""
        prompt = reply.index // self.choices()
        echo = self._echoes[prompt]
        offsets = [len(echo) + logprob.offset for logprob in logprobs]
        if echoes and self._scores:
            offsets = [logprob.offset for logprob in self._scores[prompt]] + offsets
            logprobs = [*self._scores[prompt], *logprobs]
        reported = {
            "tokens": [logprob["token"] for logprob in logprobs],
            "token_logprobs": [logprob["logprob"] for logprob in logprobs],
            "top_logprobs": list(map(_by_token, logprobs)),
            "text_offset": offsets,
        }
        return {
            "index": reply.index,
            "text": echo + text if echoes else text,
            "logprobs": None if self.logprobs is None else reported,
            "finish_reason": finish,
        }


def _by_token(logprob: Logprob) -> dict[str, float] | None:
    """The token and its alternatives. Of those that are spelled alike, the likeliest stands."""
    if logprob["logprob"] is None:
        return None
    listed: dict[str, float] = {}
    for entry in *logprob["top_logprobs"], logprob:
        listed.setdefault(entry["token"], entry["logprob"])
    return listed


def _as_text(served: Served, prompt: str | list[int]) -> str:
    return prompt if isinstance(prompt, str) else served.tokenizer.decode(prompt)
