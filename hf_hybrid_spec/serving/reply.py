"""One answer as it is written: its tokens become text, and that becomes blocks."""

import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hf_hybrid_spec.hf.text import AnswerText
from hf_hybrid_spec.hf.vocabulary import Vocabulary
from hf_hybrid_spec.policy.draft import PREDICTION, TARGET
from hf_hybrid_spec.serving.logprobs import Logprob, LogprobRecorder
from hf_hybrid_spec.serving.parsers import CALL, TEXT, Piece
from hf_hybrid_spec.serving.prompts import ServedPrompt
from hf_hybrid_spec.session.job import Job, Update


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


class Reply:
    """One answer, which reads the updates of its job and makes blocks and events of them."""

    def __init__(
        self,
        index: int,
        job: Job,
        prompt: ServedPrompt,
        vocabulary: Vocabulary,
        settings: dict[str, Any],
        text: AnswerText,
        recorder: LogprobRecorder | None,
    ) -> None:
        """`index` is its place among the request's choices, and `settings` made the `job`."""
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
        self._special_tokens = vocabulary.special_tokens
        self._eos = vocabulary.eos_under(settings)
        self._min_tokens = settings.get("min_new_tokens", 0)
        self._parser = prompt.new_parser()
        self._most_calls = prompt.most_calls
        self._text = text
        self._recorder = recorder
        self._space = ""  # white space that is held back, since it may end a block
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
        """Read an update token by token, so that a reply never depends on how many a pass gave."""
        self.passes += 1
        self.cached = max(self.cached, update.reused)
        for token, source in zip(update.tokens, update.sources, strict=True):
            self.tokens += 1
            if source != TARGET:
                self.drafted += 1
            if source == PREDICTION:
                self.predicted += 1
            yield from self._advance(token, is_last=token in self._eos)
            if self.finish is not None:
                return
        if update.is_last:
            yield from self._advance(None, is_last=True)

    def _advance(self, token: int | None, is_last: bool) -> Iterator[Event]:
        """Read one token, or None where the job has ended without an end token."""
        text = self._text.end() if token is None or is_last else self._spell(token)
        while self._unreleased and self._unreleased[0].offset < self._text.released:
            self.logprobs.append(self._unreleased.popleft())
        if self.stop is not None:
            is_last = True
        for piece in self._parser.feed(text, is_last):
            yield from self._add(piece)
            if len(self.calls) == self._most_calls:
                is_last = True
                break
        if self._last_kind not in (TEXT, CALL):
            self.reasoned += 1
        if is_last:
            is_cut = token is None and self.stop is None and self.tokens == self.job.budget
            yield from self._end(is_cut)

    def _end(self, is_cut: bool) -> Iterator[Event]:
        if self._space and self._last_kind == TEXT:
            yield from self._grow(Piece(TEXT, self._space))
        if self.blocks:
            yield Event("closes", self, self.blocks[-1])
        if is_cut:
            self.finish = "length"
        else:
            self.finish = "tool_calls" if self.calls else "stop"
        yield Event("ends", self, logprobs=self.logprobs[self._logprobs_sent :])

    @property
    def _last_kind(self) -> str:
        return self.blocks[-1].kind if self.blocks else TEXT

    def _spell(self, token: int) -> str:
        """The text that this token releases."""
        if self._recorder is not None:
            self._unreleased.append(self._recorder.take(self.tokens - 1, token, self._text.decoded))
        special = self._special_tokens.get(token)
        is_hidden = special is not None and special not in self._parser.tags
        return self._text.add(token, is_hidden, may_stop=self.tokens > self._min_tokens)

    def _add(self, piece: Piece) -> Iterator[Event]:
        """Add a piece, holding back the white space at its end.

        The space between two blocks belongs to neither. That around a lone text is kept.
        """
        text = self._space + piece.text
        goes_on = piece.kind == self._last_kind and piece.kind != CALL
        body = text.rstrip() if goes_on else piece.text.strip()
        self._space = text[len(text.rstrip()) :]
        if body:
            yield from self._grow(piece._replace(text=body))

    def _grow(self, piece: Piece) -> Iterator[Event]:
        """Add a piece to the last block, or to a new one. Each tool call has its own."""
        if not self.blocks or piece.kind == CALL or piece.kind != self._last_kind:
            if self.blocks:
                yield Event("closes", self, self.blocks[-1])
            self.blocks.append(Block(piece.kind, len(self.blocks), piece.name))
            yield Event("opens", self, self.blocks[-1])
        block = self.blocks[-1]
        logprobs = self.logprobs[self._logprobs_sent :]
        self._logprobs_sent = len(self.logprobs)
        block.text += piece.text
        block.logprobs += logprobs
        yield Event("grows", self, block, piece.text, logprobs)
