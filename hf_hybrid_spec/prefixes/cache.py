"""The keys and values of earlier texts, in a tree that holds each shared prefix once.

A sliding window or a recurrent layer forgets, so a text on such a model can be resumed only at a
checkpoint, which has a copy of their state. Checkpoints are dropped independently of the text.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_hybrid_spec.machine.memory import free_bytes, holders
from hf_hybrid_spec.target.caches import KV

SHARE = 0.1  # of the device's memory that is free, or that the cache itself holds
MIN_TOKENS = 16  # a shorter prefix is not worth a look
_MAX_OPENINGS = 4096
LATEST_CHECKPOINTS = 4  # that a text keeps, beside its first, which often ends a system prompt


@dataclass(eq=False)
class _Segment:
    """The tokens from `start` on. A child branches off at any of them, or at the end."""

    parent: "_Segment | None" = None
    start: int = 0
    tokens: list[int] = field(default_factory=list)
    tensors: list[Tensor | None] = field(default_factory=list)  # as in KV
    is_whole: bool = True  # whether it resumes anywhere; if not, a window's tensors are None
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
    kv: KV
    nbytes: int


class Found(NamedTuple):
    """Where a text can be resumed."""

    kv: KV
    checked: int  # how many tokens after that are in `following`
    following: list[Tensor | None]  # each tensor's stored columns for them, if it has any


class Lease:
    """A model's texts stay while its lease does, which is at least as long as the model."""


@dataclass(frozen=True)
class Owner:
    """All that the keys and values depend on, besides the tokens."""

    model: int  # the id of its lease
    weights: Hashable
    setting: Hashable
    epoch: int  # of the cache when the call began


class PrefixCache:
    """At most `max_bytes`, or else `share`; the least recently used goes first. Thread-safe."""

    def __init__(self, max_bytes: int | None = None, share: float = SHARE) -> None:
        self.max_bytes, self.share, self.nbytes, self.epoch = max_bytes, share, 0, 0
        self._lock = threading.RLock()
        self._roots: dict[Owner, _Segment] = {}
        self._recent: OrderedDict[_Segment | _Checkpoint, None] = OrderedDict()  # children first
        self._openings: dict[int, None] = {}
        self._leases = weakref.WeakKeyDictionary[Any, Lease]()  # by the model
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

    def shrink(self, nbytes: float) -> None:
        with self._lock:
            while self._recent and (self.nbytes > nbytes or not nbytes):
                self._drop(next(iter(self._recent)))

    def has_seen(self, tokens: list[int]) -> bool:
        """Whether an earlier prompt began as this one does. It is noted for later ones."""
        if len(tokens) < MIN_TOKENS:
            return False
        with self._lock:
            seen = (opening := hash(tuple(tokens[:MIN_TOKENS]))) in self._openings
            self._openings[opening] = None
            if len(self._openings) > _MAX_OPENINGS:
                del self._openings[next(iter(self._openings))]
            return seen

    def lease(self, model: Any) -> Lease:
        """Hold it to read the model's texts later, without keeping its weights in memory."""
        cache = weakref.ref(self)

        def gone(key: int) -> None:
            if (own := cache()) is not None:
                own._forget(key, None)

        with self._lock:
            if model not in self._leases:
                self._leases[model] = lease = Lease()
                weakref.finalize(lease, gone, id(lease))
            return self._leases[model]

    def owner(self, lease: Lease, weights: Hashable, setting: Hashable, epoch: int) -> Owner:
        """What was kept for this lease's model under other weights is dropped."""
        self._forget(id(lease), weights)
        return Owner(id(lease), weights, setting, epoch)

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
        return max(
            (path[-1].known if path[-1].end == n == len(prompt) else n for path, n in walks),
            default=0,
        )

    def read(self, owner: Owner, tokens: list[int], checked: int) -> Found | None:
        """The longest prefix that can be resumed, with up to `checked` tokens left to run."""
        with self._lock:
            path, length = self._walk(owner, tokens)
            whole = next((own.start for own in path if not own.is_whole), length)
            last = next(reversed(_checkpoints(path, length)), None)
            if last is not None and last.kv.length > whole:
                self._recent.move_to_end(last)
            else:
                last = None
            self._touch(path)
        start = whole - checked if last is None else last.kv.length
        end = whole if last is None else min(start + checked, length)
        if end < MIN_TOKENS:
            return None
        tensors = [_columns(path[1:], index, end) for index in range(len(path[1].tensors))]
        following = [None if own is None else own[:, start:] for own in tensors]
        if last is not None:
            return Found(last.kv.completed(tensors), end - start, following)
        kv = KV(start, [own[:, :start] for own in tensors if own is not None], start)
        return Found(kv, end - start, following)

    def write(
        self,
        owner: Owner,
        tokens: list[int],
        export: Callable[[], KV],
        device: torch.device,
        is_checkpoint: bool = True,
        known: int | None = None,
        is_shared: bool = True,
    ) -> None:
        """Keep `tokens`, and with `is_checkpoint` all that it takes to resume at their end.

        `known` is how many of them were there before the call, if it has written some itself.
        `is_shared` says whether anything else holds the exported tensors, so they must be copied.
        """
        with self._lock:
            if len(tokens) < MIN_TOKENS or owner.epoch != self.epoch:
                return
            self._roots.setdefault(owner, _Segment())
            path, start = self._walk(owner, tokens)
            self._touch(path)
            is_whole, end = all(own.is_whole for own in path), len(tokens)
            is_checkpoint &= start < end or not (is_whole or end in path[-1].checkpoints)
            if start == end and not is_checkpoint:
                return
            kv = export()
            is_whole &= not kv.states and all(own is None or end < own for own in kv.windows)
            new = [own[:, start:] if is_whole or not w else None for own, w in kv.windowed()]
            nbytes = sum(own.nbytes for own in new if own is not None)
            saved = kv.checkpoint() if is_checkpoint and not is_whole else None
            if not self._make_room(path, nbytes + (saved.nbytes if saved else 0), device):
                return
            if start < end:
                known = start if known is None else min(known, start)
                kept = _copies(new) if is_shared or start else new  # a slice would hold the whole
                parts = tokens[start:], kept, is_whole, known, nbytes
                path.append(_Segment(path[-1], start, *parts))
                path[-2].children[start, tokens[start]] = path[-1]
                self.nbytes += nbytes
            if saved is not None:
                path[-1].checkpoints[end] = checkpoint = _Checkpoint(path[-1], saved, saved.nbytes)
                self._recent[checkpoint] = None
                self.nbytes += checkpoint.nbytes
                for old in _checkpoints(path, end)[1:-LATEST_CHECKPOINTS]:
                    self._drop(old)
            self._touch(path)

    def _make_room(self, path: list[_Segment], nbytes: int, device: torch.device) -> bool:
        """Whether there is room for so much more, while the path stays."""
        limit = self.max_bytes
        if limit is None:
            limit = int(self.share * (free_bytes(device) + self.nbytes))
        if nbytes + sum(own.nbytes for own in path) > limit:
            return False
        while self.nbytes > limit - nbytes:
            self._drop(next(iter(self._recent)))
        return True

    def _walk(self, owner: Owner, tokens: list[int]) -> tuple[list[_Segment], int]:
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
        """With all that branches off from it."""
        doomed = [entry]
        for each in doomed:
            if isinstance(each, _Segment):
                doomed += *each.children.values(), *each.checkpoints.values()
                each.children.clear()
            else:
                each.segment.checkpoints.pop(each.kv.length, None)
            self.nbytes -= each.nbytes * (self._recent.pop(each, True) is None)
        if isinstance(entry, _Segment) and entry.parent is not None:
            entry.parent.children.pop((entry.start, entry.tokens[0]), None)

    def _forget(self, model: int, weights: Hashable) -> None:
        with self._lock:
            for owner in [each for each in self._roots if each.model == model]:
                if owner.weights != weights or not self._roots[owner].children:
                    self._drop(self._roots.pop(owner))


def common_length(left: list[int], right: list[int]) -> int:
    if left[: len(right)] == right[: len(left)]:
        return min(len(left), len(right))
    pairs = enumerate(zip(left, right, strict=False))
    return next(index for index, (a, b) in pairs if a != b)


def _copies(tensors: list[Any]) -> list[Tensor | None]:
    if len({None if t is None else (t.shape, t.dtype, t.device) for t in tensors} | {None}) == 2:
        stacked = iter(torch.stack([own for own in tensors if own is not None]))
        return [None if own is None else next(stacked) for own in tensors]
    return [None if t is None else t.clone(memory_format=torch.contiguous_format) for t in tensors]


def _checkpoints(path: list[_Segment], length: int) -> list[_Checkpoint]:
    """Those of a text that follows the path for this many tokens, in order."""
    ends = [*(own.start for own in path[1:]), length]
    return [
        checkpoint
        for own, end in zip(path, ends, strict=True)
        for place, checkpoint in sorted(own.checkpoints.items())
        if place <= end
    ]


def _columns(path: list[_Segment], index: int, end: int) -> Tensor | None:
    """One tensor's columns up to `end`, if they are all there."""
    pieces = list[Tensor]()
    for segment in reversed([own for own in path if own.start < end]):
        if (tensor := segment.tensors[index]) is None:
            return None
        pieces.append(tensor[:, : end - segment.start])
        end = segment.start
    return torch.cat(pieces[::-1], 1) if pieces[1:] else pieces[0]
