"""One answer as it is written: its tokens become text, and that becomes blocks."""

import secrets
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hf_hybrid_spec.dialects.pieces import ARGUMENTS, CALL, REASONING, TEXT, WHOLE, Piece
from hf_hybrid_spec.dialects.reader import AnswerReader
from hf_hybrid_spec.dialects.tools import Tools
from hf_hybrid_spec.engine.reports import TokenLogprobs
from hf_hybrid_spec.hf.vocabulary import Vocabulary
from hf_hybrid_spec.policy.draft import PREDICTION, TARGET
from hf_hybrid_spec.serving.logprobs import Logprob, spelled_out
from hf_hybrid_spec.session.job import Job, Update


@dataclass
class Block:
    """A stretch of text or reasoning, or a tool call."""

    kind: str
    index: int  # among the reply's blocks
    name: str = ""
    text: str = ""  # of a call, its arguments as JSON, or the raw text for a custom tool
    is_custom: bool = False
    ending: str = ""  # of a call: whole, cut or broken. Only a stream shows the last two.
    logprobs: list[Logprob] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))


class Bounds(NamedTuple):
    """What ends an answer, beside its stop texts."""

    eos: set[int]
    min_tokens: int
    budget: int  # it may be 0, although a job has at least one token
    is_context: bool  # whether the budget is all that the model's context has left


class Event(NamedTuple):
    """A block "opens", "grows" by some text and "closes"; a reply "ends"."""

    what: str
    reply: "Reply"
    block: Block = Block(TEXT, 0)
    text: str = ""
    logprobs: Sequence[Logprob] = ()


class Reply:
    """One answer, which reads the updates of its job and makes blocks and events of them."""

    def __init__(
        self,
        index: int,
        job: Job,
        reader: AnswerReader,
        tools: Tools,
        bounds: Bounds,
        vocabulary: Vocabulary,
    ) -> None:
        """`index` is its place among the request's choices."""
        self.index = index
        self.job = job
        self.blocks = list[Block]()
        self.logprobs = list[Logprob]()
        self.finish: str | None = None  # "stop", "length" or "tool_calls", once it has ended
        self.passes = 0
        self.cached = 0  # tokens of the prompt that came from the prefix cache
        self.tokens = 0  # that are new; the next three count some of these
        self.drafted = 0
        self.predicted = 0
        self.reasoned = 0
        self.bounds = bounds
        self.began = self.first_token_time = time.perf_counter()
        self._reader, self._tools, self._vocabulary = reader, tools, vocabulary
        self._unread = deque[TokenLogprobs]()  # of the update that is being read
        self._open: Block | None = None  # the last block, until it closes
        self._space = ""  # white space that is held back, since it may end a block
        self._unreleased = deque[Logprob]()  # of the tokens that may begin a stop text
        self._logprobs_sent = 0

    @property
    def stop(self) -> str | None:
        """The stop text that ended the reply, if one did."""
        return self._reader.stop

    def text(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def calls(self) -> list[Block]:
        """Those that are whole."""
        return [block for block in self.blocks if block.ending == WHOLE]

    def read(self, update: Update) -> Iterator[Event]:
        """Read an update token by token, so that a reply never depends on how many a pass gave."""
        if not self.passes:
            self.first_token_time = time.perf_counter()
        self.passes += 1
        self.cached = max(self.cached, update.reused)
        self._unread += update.logprobs
        written = zip(update.tokens, update.sources, strict=True) if self.bounds.budget else ()
        for token, source in written:
            self.tokens += 1
            if source != TARGET:
                self.drafted += 1
            if source == PREDICTION:
                self.predicted += 1
            yield from self._advance(token, is_last=token in self.bounds.eos)
            if self.finish is not None:
                return
        if update.is_last:
            yield from self._advance(None, is_last=True)

    def _advance(self, token: int | None, is_last: bool) -> Iterator[Event]:
        """Read one token, or None where the job has ended without an end token."""
        reader = self._reader
        if token is None or is_last:
            pieces = reader.end(is_whole=token is not None)
        else:
            if self._unread:
                logprob = spelled_out(self._vocabulary, self._unread.popleft(), reader.decoded)
                self._unreleased.append(logprob)
            pieces = reader.add(token, may_stop=self.tokens > self.bounds.min_tokens)
        while self._unreleased and self._unreleased[0].offset < reader.released:
            self.logprobs.append(self._unreleased.popleft())
        is_last = is_last or self.stop is not None
        for piece in pieces:
            yield from self._add(piece)
            if piece.kind == WHOLE and not self._tools.parallel:
                is_last = True
                break
        if self._last_kind == REASONING:
            self.reasoned += 1
        if is_last:
            is_cut = token is None and self.stop is None and self.tokens == self.bounds.budget
            yield from self._end(is_cut)

    def _end(self, is_cut: bool) -> Iterator[Event]:
        if self._space and self._last_kind == TEXT:
            yield from self._add_text(TEXT, self._space)
        if is_cut:
            self.finish = "length"
        else:
            self.finish = "tool_calls" if self.calls else "stop"
        yield from self._close()
        yield Event("ends", self, logprobs=self.logprobs[self._logprobs_sent :])

    @property
    def _last_kind(self) -> str:
        return self.blocks[-1].kind if self.blocks else TEXT

    def _add(self, piece: Piece) -> Iterator[Event]:
        """White space between two blocks belongs to neither. That around a lone text is kept."""
        kind, text = piece
        if kind in (TEXT, REASONING):
            spaced = self._space + text
            body = spaced.rstrip() if kind == self._last_kind else text.strip()
            self._space = spaced[len(spaced.rstrip()) :]
            if body:
                yield from self._add_text(kind, body)
        elif kind == CALL:
            yield from self._begin(CALL, text)
        elif kind == ARGUMENTS:
            yield self._grow(text)
        else:
            self.blocks[-1].ending = kind
            yield from self._close()

    def _add_text(self, kind: str, text: str) -> Iterator[Event]:
        if not self.blocks or kind != self._last_kind:
            yield from self._begin(kind)
        yield self._grow(text)

    def _begin(self, kind: str, name: str = "") -> Iterator[Event]:
        yield from self._close()
        self._open = Block(kind, len(self.blocks), name, is_custom=name in self._tools.custom)
        self.blocks.append(self._open)
        yield Event("opens", self, self._open)

    def _grow(self, text: str) -> Event:
        block = self.blocks[-1]
        logprobs = self.logprobs[self._logprobs_sent :]
        self._logprobs_sent = len(self.logprobs)
        block.text += text
        block.logprobs += logprobs
        return Event("grows", self, block, text, logprobs)

    def _close(self) -> Iterator[Event]:
        block, self._open = self._open, None
        if block is not None:
            yield Event("closes", self, block)
