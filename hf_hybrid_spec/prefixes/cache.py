"""The prefixes of earlier texts, in a tree that holds each shared token once.

A sliding window or a recurrent layer forgets, so a text on such a model can be resumed only at a
checkpoint, which has a copy of their state. Checkpoints are dropped independently of the text.
"""

import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_hybrid_spec.machine.memory import free_bytes, holders, trim_lenders
from hf_hybrid_spec.prefixes.prefix import Checkpoint, Prefix, Snapshot, Span, common_length

SHARE = 0.1  # of the device's memory that is free, or that the cache itself holds
MIN_TOKENS = 16  # a shorter prefix is not worth a look
_MAX_OPENINGS = 4096
LATEST_CHECKPOINTS = 4  # that a text keeps, beside its first, which often ends a system prompt
_READING_SECONDS = 0.1  # for which the free memory is taken to stay as it is, within a call


@dataclass(eq=False)
class _Segment:
    """The tokens from `start` on. A child branches off at any of them, or at the end."""

    parent: "_Segment | None" = None
    start: int = 0
    tokens: list[int] = field(default_factory=list)
    span: Any = None  # the runner's `Span` for those tokens; a root has none
    hidden: Tensor | None = None  # as in `Snapshot`
    forgets: bool = False  # whether it resumes only at checkpoints
    known: int = 0  # how much of its text had been run before the call that wrote it
    nbytes: int = 0
    checkpoints: dict[int, "_Checkpoint"] = field(default_factory=dict)  # by the text's length
    children: dict[tuple[int, int], "_Segment"] = field(default_factory=dict)  # by place and token

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(eq=False)
class _Checkpoint:
    segment: _Segment
    prefix: Checkpoint
    nbytes: int


class Found(NamedTuple):
    """Where a text can be resumed."""

    prefix: Prefix
    hidden: Tensor | None  # as in `Snapshot`
    checked: int  # how many of the tokens after the prefix are in `following`
    following: Span


class Lease:
    """A model's texts stay while its lease does, which is at least as long as the model."""


@dataclass(frozen=True)
class Owner:
    """All that a prefix depends on, besides its tokens."""

    model: int  # the id of its lease
    weights: Hashable
    setting: Hashable
    epoch: int  # of the cache when the call began


class PrefixCache:
    """It holds at most `max_bytes`, or else a `share` of the memory. Threads may share one.

    What was least recently used goes first.
    """

    def __init__(self, max_bytes: int | None = None, share: float = SHARE) -> None:
        self.max_bytes, self.share = max_bytes, share
        self.nbytes = 0
        self.epoch = 0  # how often it has been cleared
        self._lock = threading.RLock()
        self._roots: dict[Owner, _Segment] = {}
        self._recent: OrderedDict[_Segment | _Checkpoint, None] = OrderedDict()  # children first
        self._openings: dict[int, None] = {}  # hashes of prompts' first tokens, oldest first
        self._leases = weakref.WeakKeyDictionary[Any, Lease]()  # by the model
        self._shares: dict[torch.device, tuple[float, int]] = {}  # when it was read, and the bytes
        holders.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return PrefixCache, (self.max_bytes, self.share)

    def clear(self) -> None:
        """Forget everything, including what calls that are still running go on to write."""
        with self._lock:
            self.epoch += 1
            self._openings.clear()
            self._roots.clear()
            self.shrink(0)
        trim_lenders()

    def shrink(self, nbytes: float) -> None:
        with self._lock:
            while self._recent and (self.nbytes > nbytes or not nbytes):
                self._drop(next(iter(self._recent)))

    def has_seen(self, tokens: list[int]) -> bool:
        """Whether an earlier prompt began as this one does. It is noted for later ones."""
        if len(tokens) < MIN_TOKENS:
            return False
        opening = hash(tuple(tokens[:MIN_TOKENS]))
        with self._lock:
            was_seen = opening in self._openings
            self._openings[opening] = None
            if len(self._openings) > _MAX_OPENINGS:
                del self._openings[next(iter(self._openings))]
        return was_seen

    def lease(self, model: Any) -> Lease:
        """Hold it to read the model's texts later, without keeping its weights in memory."""
        reference = weakref.ref(self)

        def forget(lease_id: int) -> None:
            if (cache := reference()) is not None:
                cache._forget(lease_id, None)

        with self._lock:
            if model not in self._leases:
                lease = self._leases[model] = Lease()
                weakref.finalize(lease, forget, id(lease))
            return self._leases[model]

    def owner(self, lease: Lease, weights: Hashable, setting: Hashable, epoch: int) -> Owner:
        """What was kept for this lease's model under other weights is dropped."""
        self._forget(id(lease), weights)
        with self._lock:
            self._shares.clear()
        return Owner(id(lease), weights, setting, epoch)

    def forget(self, lease: Lease) -> None:
        """Drop all that is kept for this lease's model."""
        self._forget(id(lease), None)

    def drop(self, owner: Owner) -> None:
        with self._lock:
            self._drop(self._roots.pop(owner, _Segment()))

    def length(self, owner: Owner, tokens: list[int]) -> int:
        """How many of `tokens` it has run before."""
        with self._lock:
            return self._walk(owner, tokens)[1]

    def recurring(self, prompt: list[int]) -> int:
        """How much of a prompt that has just been written was there before it, for any model."""
        with self._lock:
            walks = [self._walk(owner, prompt) for owner in self._roots]
        longest = 0
        for path, length in walks:
            was_just_written = path[-1].end == length == len(prompt)
            longest = max(longest, path[-1].known if was_just_written else length)
        return longest

    def read(self, owner: Owner, tokens: list[int], checked: int) -> Found | None:
        """The longest prefix that can be resumed, with up to `checked` tokens left to run."""
        with self._lock:
            path, length = self._walk(owner, tokens)
            cuttable = next((segment.start for segment in path if segment.forgets), length)
            checkpoint = next(reversed(_checkpoints(path, length)), None)
            if checkpoint is not None and checkpoint.prefix.length > cuttable:
                self._recent.move_to_end(checkpoint)
            else:
                checkpoint = None
            self._touch(path)
        if checkpoint is None:
            start, end = cuttable - checked, cuttable
        else:
            start = checkpoint.prefix.length
            end = min(start + checked, length)
        if end < MIN_TOKENS:
            return None
        span, hidden = _joined(path[1:], end)
        prefix = span.cut(0, start).as_prefix(None if checkpoint is None else checkpoint.prefix)
        hidden = None if hidden is None else hidden[:start]
        return Found(prefix, hidden, end - start, span.cut(start, end))

    def write(
        self,
        owner: Owner,
        tokens: list[int],
        snapshot: Callable[[], Snapshot],
        device: torch.device,
        is_checkpoint: bool = True,
        known: int | None = None,
        is_shared: bool = True,
    ) -> None:
        """Keep `tokens`, and with `is_checkpoint` all that it takes to resume at their end.

        `known` is how many of them were there before the call, if it has written some itself.
        `is_shared` says whether anything else holds the snapshot, so that it must be copied.
        """
        with self._lock:
            if len(tokens) < MIN_TOKENS or owner.epoch != self.epoch:
                return
            self._roots.setdefault(owner, _Segment())
            path, start = self._walk(owner, tokens)
            self._touch(path)
            end = len(tokens)
            forgets = any(segment.forgets for segment in path)
            lacks_checkpoint = forgets and end not in path[-1].checkpoints
            if start == end and not (is_checkpoint and lacks_checkpoint):
                return
            prefix, hidden = snapshot()
            segment = _Segment(path[-1], start, tokens[start:], forgets=forgets or prefix.forgets)
            segment.known = start if known is None else min(known, start)
            segment.span = prefix.span(start, segment.forgets)
            segment.hidden = None if hidden is None else hidden[start:]
            segment.nbytes = segment.span.nbytes + (0 if hidden is None else hidden[start:].nbytes)
            saved = prefix.checkpoint() if is_checkpoint and segment.forgets else None
            if not self._make_room(path, segment.nbytes + (saved.nbytes if saved else 0), device):
                return
            if start < end:
                # A view of the last tokens would hold the memory of them all.
                self._add_segment(path, segment, copies=is_shared or start > 0)
            if saved is not None:
                self._add_checkpoint(path, saved)
            self._touch(path)

    def _add_segment(self, path: list[_Segment], segment: _Segment, copies: bool) -> None:
        if copies:
            segment.span = segment.span.copy()
            segment.hidden = None if segment.hidden is None else segment.hidden.clone()
        path[-1].children[segment.start, segment.tokens[0]] = segment
        path.append(segment)
        self.nbytes += segment.nbytes

    def _add_checkpoint(self, path: list[_Segment], prefix: Checkpoint) -> None:
        checkpoint = _Checkpoint(path[-1], prefix, prefix.nbytes)
        path[-1].checkpoints[prefix.length] = checkpoint
        self._recent[checkpoint] = None
        self.nbytes += checkpoint.nbytes
        for earlier in _checkpoints(path, prefix.length)[1:-LATEST_CHECKPOINTS]:
            self._drop(earlier)

    def _make_room(self, path: list[_Segment], nbytes: int, device: torch.device) -> bool:
        """Drop other texts until so much more fits beside the path. Returns whether it can."""
        limit = self._share_of(device) if self.max_bytes is None else self.max_bytes
        if nbytes + sum(segment.nbytes for segment in path) > limit:
            return False
        while self.nbytes > limit - nbytes:
            self._drop(next(iter(self._recent)))
        return True

    def _share_of(self, device: torch.device) -> int:
        """The rows of a batch share one reading of the free memory, which can outlast a write."""
        now = time.monotonic()
        if device not in self._shares or now - self._shares[device][0] > _READING_SECONDS:
            self._shares[device] = now, int(self.share * (free_bytes(device) + self.nbytes))
        return self._shares[device][1]

    def _walk(self, owner: Owner, tokens: list[int]) -> tuple[list[_Segment], int]:
        """The segments that `tokens` follow from the root, and how many tokens they follow."""
        path, length = [self._roots.get(owner) or _Segment()], 0
        while length < len(tokens) and (child := path[-1].children.get((length, tokens[length]))):
            path.append(child)
            length += common_length(child.tokens, tokens[length : child.end])
        return path, length

    def _touch(self, path: list[_Segment]) -> None:
        for segment in reversed(path[1:]):
            self._recent[segment] = None
            self._recent.move_to_end(segment)

    def _drop(self, entry: _Segment | _Checkpoint) -> None:
        """Drop an entry, with all that branches off from it."""
        dropped = [entry]
        for part in dropped:
            if isinstance(part, _Segment):
                dropped += *part.children.values(), *part.checkpoints.values()
                part.children.clear()
            else:
                part.segment.checkpoints.pop(part.prefix.length, None)
            if part in self._recent:
                del self._recent[part]
                self.nbytes -= part.nbytes
        if isinstance(entry, _Segment) and entry.parent is not None:
            entry.parent.children.pop((entry.start, entry.tokens[0]), None)

    def _forget(self, model: int, weights: Hashable) -> None:
        """Drop a model's texts, except those of these `weights`."""
        with self._lock:
            for owner in [owner for owner in self._roots if owner.model == model]:
                if owner.weights != weights or not self._roots[owner].children:
                    self._drop(self._roots.pop(owner))


def _checkpoints(path: list[_Segment], length: int) -> list[_Checkpoint]:
    """The checkpoints of a text that follows the path for this many tokens, in order."""
    ends = [*(segment.start for segment in path[1:]), length]
    return [
        checkpoint
        for segment, end in zip(path, ends, strict=True)
        for place, checkpoint in sorted(segment.checkpoints.items())
        if place <= end
    ]


def _joined(path: list[_Segment], end: int) -> tuple[Span, Tensor | None]:
    """The span and the hidden states of the path's first `end` tokens."""
    path = [segment for segment in path if segment.start < end]
    stops = [*(segment.start for segment in path[1:]), end]
    spans, states = [], []
    for segment, stop in zip(path, stops, strict=True):
        spans.append(segment.span.cut(0, stop - segment.start))
        if segment.hidden is not None:
            states.append(segment.hidden[: stop - segment.start])
    first, *later = spans
    return first.join(later) if later else first, torch.cat(states) if states else None
