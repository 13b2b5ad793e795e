"""One answer as it is written: its tokens become text, and that becomes blocks."""

import math
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from hf_hybrid_spec.hf.batcher import Task
from hf_hybrid_spec.hf.text import AnswerText, StopTexts
from hf_hybrid_spec.policy.draft import PREDICTION, TARGET
from hf_hybrid_spec.serving.parsers import CALL, TEXT, Piece
from hf_hybrid_spec.serving.prompts import Prompt
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.session.job import Update

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Logprob(dict[str, Any]):
    """Of one token, in the form of OpenAI's chat."""

    offset = 0  # where the token begins in the reply's text


@dataclass
class Block:
    """A stretch of text or reasoning, or a tool call."""

    kind: str
    index: int  # among the reply's blocks
    name: str = ""
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))


class Event(NamedTuple):
    """A block "opens", "grows" by some text and "closes"; a reply "ends"."""

    what: str
    reply: "Reply"
    block: Block = Block(TEXT, 0)
    text: str = ""
    logprobs: Sequence[Logprob] = ()


class Distributions:
    """A logits processor that keeps each new token's distribution until the reply takes it."""

    def __init__(self) -> None:
        self.kept, self._start = dict[int, Tensor](), math.inf

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._start = min(self._start, ids.shape[1])
        self.kept[int(ids.shape[1] - self._start)] = scores[0].log_softmax(0)
        return scores


class Reply:
    def __init__(
        self,
        served: Served,
        prompt: Prompt,
        task: Task,
        stops: StopTexts,
        top_logprobs: int | None,
        continues_prompt: bool,
    ) -> None:
        """The task's key is the reply's place among the request's choices."""
        self.task, self.index, self.blocks = task, task.key, list[Block]()
        self.finish: str | None = None  # "stop", "length" or "tool_calls", once it has ended
        self.tokens = self.cached = self.predicted = self.drafted = self.reasoned = self.passes = 0
        self.logprobs = list[Logprob]()
        self._served, self._eos = served, served.tasks.eos_under(task.settings)
        self._min_tokens = task.settings.get("min_new_tokens", 0)
        self._parser, self._most_calls = prompt.new_parser(), prompt.most_calls
        self._top, self._distributions = top_logprobs, Distributions()
        if top_logprobs is not None:
            task.processors.insert(0, self._distributions)
        self._text = AnswerText(served.tokenizer, stops, task.ids if continues_prompt else ())
        self._space = ""  # what may end a block
        self._unreleased = deque[Logprob]()  # of the tokens that may begin a stop text
        self._logprobs_sent = 0

    @property
    def stop(self) -> str | None:
        """The stop text that ended the reply, if one did."""
        return self._text.stop

    def text(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == CALL]

    def read(self, update: Update) -> Iterator[Event]:
        """A token at a time, so that a reply never depends on how many a pass gave."""
        self.passes, self.cached = self.passes + 1, max(self.cached, update.reused)
        for token, source in zip(update.tokens, update.sources, strict=True):
            self.tokens += 1
            self.drafted += source != TARGET
            self.predicted += source == PREDICTION
            yield from self._advance(token, is_last=token in self._eos)
            if self.finish is not None:
                return
        if update.is_last:
            yield from self._advance(None, is_last=True)

    def _advance(self, token: int | None, is_last: bool) -> Iterator[Event]:
        text = self._text.end() if token is None or is_last else self._spell(token)
        while self._unreleased and self._unreleased[0].offset < self._text.released:
            self.logprobs.append(self._unreleased.popleft())
        is_last |= self.stop is not None
        for piece in self._parser.feed(text, is_last):
            yield from self._add(piece)
            if len(self.calls) == self._most_calls:
                is_last = True
                break
        self.reasoned += bool(self.blocks) and self.blocks[-1].kind not in (TEXT, CALL)
        if is_last:
            if self._space and (not self.blocks or self.blocks[-1].kind == TEXT):
                yield from self._grow(Piece(TEXT, self._space))
            yield from [Event("closes", self, block) for block in self.blocks[-1:]]
            is_cut = token is None and self.stop is None and self.tokens == self.task.budget
            self.finish = "length" if is_cut else "tool_calls" if self.calls else "stop"
            yield Event("ends", self, logprobs=self.logprobs[self._logprobs_sent :])

    def _spell(self, token: int) -> str:
        if self._top is not None:
            self._unreleased.append(self._logprob(token))
        special = self._served.tasks.special_tokens.get(token)
        is_hidden = special is not None and special not in self._parser.tags
        return self._text.add(token, is_hidden, may_stop=self.tokens > self._min_tokens)

    def _add(self, piece: Piece) -> Iterator[Event]:
        """The space between two blocks belongs to neither. That around a lone text is kept."""
        text, last = self._space + piece.text, self.blocks[-1].kind if self.blocks else TEXT
        body = (text if piece.kind == last != CALL else piece.text.lstrip()).rstrip()
        self._space = text[len(text.rstrip()) :]
        if body:
            yield from self._grow(piece._replace(text=body))

    def _grow(self, piece: Piece) -> Iterator[Event]:
        if not self.blocks or piece.kind == CALL or piece.kind != self.blocks[-1].kind:
            yield from [Event("closes", self, block) for block in self.blocks[-1:]]
            self.blocks.append(Block(piece.kind, len(self.blocks), piece.name))
            yield Event("opens", self, self.blocks[-1])
        block, logprobs = self.blocks[-1], self.logprobs[self._logprobs_sent :]
        block.text, self._logprobs_sent = block.text + piece.text, len(self.logprobs)
        block.logprobs += logprobs
        yield Event("grows", self, block, piece.text, logprobs)

    def _logprob(self, token: int) -> Logprob:
        def entry(token: int) -> dict[str, Any]:
            spelled = self._served.tasks.vocabulary.decode_bytes([token])
            value = max(_IMPOSSIBLE, float(row[token]))
            return {
                "token": spelled.decode(errors="replace"),
                "bytes": [*spelled],
                "logprob": value,
            }

        row = self._distributions.kept.pop(self.tokens - 1).cpu()
        tops = [*map(entry, row.topk(self._top or 0)[1].tolist())]
        logprob = Logprob(entry(token), top_logprobs=tops)
        logprob.offset = self._text.decoded
        return logprob
