"""One call's use of the prefix cache, for one model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.backends.plan import Plan
from hf_hybrid_spec.backends.probe import resume_trial
from hf_hybrid_spec.backends.ragged import RaggedRunner, joined
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.machine.memory import give_back, is_out_of_memory
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.prefixes.cache import MIN_TOKENS, Found, Owner, PrefixCache, common_length
from hf_hybrid_spec.prefixes.disk import DiskPrefixes
from hf_hybrid_spec.target.caches import KV, reach_of

MAX_OVERHEAD = 0.02  # of a call's time, for the checksum, if nothing shows that reuse will follow
_MIN_SHARED = 32  # tokens for which a row waits until another has run them
_ROUNDS = 3
_MASKED_COST = 2  # a guess at an accelerator's attention with a mask, over flash attention
CHECKED_TOKENS = 2  # the last of a reused prefix, which are run again to see that it still holds
# The share by which their keys and values may then differ, for the rounding of another pass.
_FULL_PRECISION, _REDUCED_PRECISION = 1e-3, 0.25
# A chat template may rewrite the last few tokens of a prompt in the next turn, so a checkpoint is
# made this many tokens before the end. That takes a pass, which a short prompt would not repay.
TAIL_TOKENS, _MIN_PROMPT_FOR_TAIL = 8, 64

Export = Callable[[Id], KV]


@dataclass
class _Row:
    owner: Owner | None  # as it was when the row began
    known: int  # tokens of its prompt that had been run before
    checkpoints: list[int] = field(default_factory=list)  # where its prefill makes one
    expected: Found | None = None  # the stored columns of the tokens that run again
    reused: int = 0
    hidden: list[Tensor] = field(default_factory=list)


class PrefixReuse:
    """Hidden states that a head reads are kept too, as one more tensor."""

    def __init__(self, cache: PrefixCache, plan: Plan, runner: str) -> None:
        self._cache, self._plan, self._model, self._epoch = cache, plan, plan.model, cache.epoch
        self._media = plan.media_key
        # Whether the fused decoder runs the prefill.
        self._is_fused = bool(plan.decoder) and not (self._media or plan.prefers_own_prefill)
        states = plan.model.tap and plan.model.tap.names
        self._setting = runner, plan.structure.key, states
        self._owner: Owner | None = None
        # The fused decoder's keys serve the model's own prefill too, but not the other way round.
        self._lenders: list[Owner] = []
        self._disk: DiskPrefixes | None = None
        self._rows: dict[Id, _Row] = {}  # that began after the checksum

    def begin(self, prompts: dict[Id, list[int]]) -> bool:
        """Whether to use the cache. That takes a checksum of the weights: one read of them all."""
        plan, known, budget = self._plan, self._plan.knowledge, self._plan.needs.budget
        if plan.prompts is None and self._epoch != self._cache.epoch:  # cleared under a session
            self._epoch, self._owner, self._lenders = self._cache.epoch, None, []
        seen = [self._cache.has_seen(self._filed(*row)) for row in prompts.items()]
        if self._owner is not None or max(map(len, prompts.values())) + budget <= MIN_TOKENS:
            return self._owner is not None
        if plan.needs.measured and plan.cost.passes and plan.needs.state_dir is None:
            prefill, step = plan.cost.of(np.array([sum(map(len, prompts.values())), len(prompts)]))
            worth = MAX_OVERHEAD * (prefill + budget * step) + any(seen) * prefill / 2
            if known.checksum_seconds > worth:
                known.checksum_seconds *= 0.9  # one slow reading must not rule it out for good
                return False
        if plan.checksum is None:
            return False
        lease = self._cache.lease(self._model.module)
        for is_fused in dict.fromkeys([plan.decoder is not None, self._is_fused]):
            setting = is_fused, self._setting
            owner = self._cache.owner(lease, plan.checksum, setting, self._epoch)
            self._lenders.append(owner)
        self._owner = owner
        # An accelerator runs a prompt faster than a disk can be read.
        if plan.needs.state_dir is not None and self._model.device.type == "cpu":
            identity = plan.lasting_identity, setting
            self._disk = DiskPrefixes(plan.needs.state_dir, self._cache, lease, owner, identity)
        return True

    def prefill(self, runner: RaggedRunner, prompts: dict[Id, list[int]]) -> Forward:
        """Of rows that share much, one goes first, and the others resume from it."""
        passes, waiting = list[Forward](), dict(sorted(prompts.items(), key=lambda item: item[1]))
        while waiting:
            partings = self._leaders(waiting) if len(passes) + 1 < _ROUNDS else {}
            now = {id: waiting.pop(id) for id in [*(partings or waiting)]}
            *_, last = self.resume(runner, now, partings)
            passes.append(last)
        return joined(passes)

    def resume(
        self,
        runner: RaggedRunner,
        prompts: dict[Id, list[int]],
        partings: dict[Id, list[int]] | None = None,
        size: int | None = None,
    ) -> Iterator[Forward]:
        """Runs what the cache does not hold, in pieces of at most `size` tokens, and keeps it.

        `partings` are places where other rows leave a row's prompt. The last result is the prefill.
        """
        past, ends = dict[Id, KV](), {}
        for id, prompt in prompts.items():
            kv = self.read(id, prompt, (partings or {}).get(id, ()))
            past |= {id: kv} if kv else {}
            chunks = range((kv.length if kv else 0) + size, len(prompt), size) if size else ()
            ends[id] = sorted({*chunks, *self.checkpoints(id), len(prompt)})
        started = set[Id]()
        for left in range(max(map(len, ends.values())), 0, -1):  # all rows end together
            now = {id: prompts[id][: own[-left]] for id, own in ends.items() if len(own) >= left}
            forward = runner.prefill(now, {id: past.pop(id) for id in now.keys() & past.keys()})
            started |= now.keys()
            if not self.confirms(runner.export, list(now), list(prompts)):
                for id in started:
                    runner.release(id)
                yield from self.resume(runner, prompts, partings, size)
                return
            for id, piece in now.items():
                self.keep(id, piece, runner.export, forward, is_last=left == 1)
            yield forward

    def read(self, id: Id, prompt: list[int], partings: Sequence[int] = ()) -> KV | None:
        """Where the prompt's prefill can start. Its last token must run, for its logits."""
        tokens, media = self._filed(id, prompt[:-1]), self._media
        stored = self._disk.load(tokens, self._reach < math.inf) if self._disk else 0
        known = self.known(id, prompt)
        after_media = known - media.end if media and known >= media.end else known
        checked = min(after_media, CHECKED_TOKENS)
        offers = (self._cache.read(owner, tokens, checked) for owner in self._lenders)
        found = max(filter(None, offers), key=lambda own: own.kv.length, default=None)
        if found and not self._can_resume(found.kv.length, len(prompt)):
            found = None
        self._rows[id] = row = _Row(self._owner, known)
        row.checkpoints = self._plan_checkpoints(len(prompt), found, max(known, stored), partings)
        if found is None:
            return None
        row.reused = found.kv.length + found.checked
        self._model.reused += row.reused
        if self._model.tap is not None:
            row.hidden = [found.kv.tensors.pop()[0]]
            found.following.pop()
        row.expected = found._replace(kv=KV(found.kv.length, [], 0))
        return found.kv

    def known(self, id: Id, prompt: list[int]) -> int:
        tokens = self._filed(id, prompt[:-1])
        return max((self._cache.length(owner, tokens) for owner in self._lenders), default=0)

    def reused(self, id: Id) -> int:
        return self._rows[id].reused if id in self._rows else 0

    def checkpoints(self, id: Id) -> list[int]:
        """The places where the row's prefill should pause, after `read`."""
        return self._rows[id].checkpoints

    def _plan_checkpoints(
        self, length: int, found: Found | None, known: int, partings: Sequence[int]
    ) -> list[int]:
        """Where this prompt parts from earlier ones, or others from it, and just before its end."""
        if self._reach == math.inf:
            return []
        tail = [length - TAIL_TOKENS] * (length >= max(self._reach, _MIN_PROMPT_FOR_TAIL))
        places = [known, *partings] if length >= self._reach else [known]
        chosen, last = [found.kv.length if found else 0], min([*tail, length - 1])
        for place in sorted(min(own, last) for own in places) + tail:
            if place - chosen[-1] >= MIN_TOKENS and self._can_resume(place, length):
                chosen.append(place)
        return chosen[1:] if self._media is None or self._media.can_be_cut else []

    @cached_property
    def _reach(self) -> float:
        return reach_of(self._model.new_cache())

    def _can_resume(self, place: int, length: int) -> bool:
        """Media are run whole or not at all.

        In the model's own forward a prefill from the start needs no mask, so its attention skips
        half of the scores. That is worth more than a small saving.
        """
        plan, media = self._plan, self._media
        if self._is_fused:
            return True
        if media and place >= media.end:
            return plan.passes_probe(resume_trial)
        attention = length / (6 * self._model.width)  # over the arithmetic of the weights
        masked = attention * (1 if self._model.device.type == "cpu" else _MASKED_COST)
        is_slower = (length - place - CHECKED_TOKENS) * (1 + masked) > length * (1 + attention / 2)
        if is_slower or place + CHECKED_TOKENS <= length // 8 or (media and place > media.start):
            return False
        return plan.passes_probe(resume_trial) and (media is None or plan.resumes_before_media())

    def confirms(self, export: Export, ran: list[Id], rows: list[Id]) -> bool:
        """Whether the tokens that ran again gave the stored keys and values.

        This needs no list of what can change a model. If they did not, all entries are dropped, and
        `rows` must start again.
        """
        is_sound = True
        for id in ran:
            found, self._rows[id].expected = self._rows[id].expected, None
            if found and found.checked:
                now = export(id)
                new = now.length - found.kv.length  # a window may have dropped some of them already
                pairs = [
                    (stored[:, :new], fresh[:, -new:][:, : found.checked])
                    for stored, fresh in zip(found.following, now.tensors, strict=True)
                    if stored is not None and fresh.shape[1] >= new
                ]
                is_sound &= not pairs or self._are_close(pairs)
        if not is_sound:
            for owner in self._lenders:
                self._cache.drop(owner)
            if self._disk is not None:
                self._disk.discard()
            self._disk = None
            self._model.reused -= sum(self._rows[id].reused for id in rows)
        return is_sound

    def _are_close(self, pairs: list[tuple[Tensor, Tensor]]) -> bool:
        stored, fresh = (
            torch.cat([own.flatten().to(self._model.device) for own in side]).float()
            for side in zip(*pairs, strict=True)
        )
        error = float((fresh - stored).norm() / stored.norm().clamp(min=1e-30))
        if error <= _FULL_PRECISION:
            return True
        return error <= _REDUCED_PRECISION and not (self._is_fused or self._model.is_full_precision)

    def keep(
        self, id: Id, tokens: list[int], export: Export, forward: Forward, is_last: bool
    ) -> None:
        """After a piece of a prefill, whose hidden states then begin with those before it."""
        row = self._rows[id]
        if id in forward.hidden:
            earlier = (own.to(forward.hidden[id]) for own in row.hidden)
            forward.hidden[id] = torch.cat([*earlier, forward.hidden[id]])
            row.hidden = [forward.hidden[id]]
        if len(tokens) in row.checkpoints:
            self.write(id, tokens, export)
        elif is_last:
            is_far = len(tokens) - max([row.reused, *row.checkpoints]) >= MIN_TOKENS
            self.write(id, tokens, export, is_checkpoint=is_far)

    def follow(self, id: Id, hidden: Tensor) -> None:
        if id in self._rows:
            self._rows[id].hidden.append(hidden)

    def write(self, id: Id, tokens: list[int], export: Export, is_checkpoint: bool = True) -> None:
        def with_hidden() -> KV:
            kv = export(id)
            if tap is not None:
                kv.tensors.append(torch.cat(self._rows[id].hidden)[None])
            return kv

        tap, device = self._model.tap, self._model.device
        if (row := self._rows.get(id)) is None or row.owner is None:
            return
        if tap is not None and not tap.works:
            return
        try:
            tokens = self._filed(id, tokens)
            self._cache.write(row.owner, tokens, with_hidden, device, is_checkpoint, row.known)
            if self._disk is not None:
                self._disk.save(tokens)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            give_back()

    def release(self, id: Id) -> None:
        self._rows.pop(id, None)

    def _filed(self, id: Id, tokens: list[int]) -> list[int]:
        """A digest of the row's salt takes the place of its first token, and one of the media that
        of theirs, so texts part from there on.
        """
        if tokens and (salt := self._plan.needs.salts.get(id)) is not None:
            tokens = [-int.from_bytes(sha256(f"{tokens[0]} {salt}".encode()).digest()), *tokens[1:]]
        if (media := self._media) is None or len(tokens) <= media.start:
            return tokens
        return [*tokens[: media.start], -int.from_bytes(media.digest), *tokens[media.start + 1 :]]

    def _leaders(self, prompts: dict[Id, list[int]]) -> dict[Id, list[int]]:
        """The rows that go first, each with the places where those that wait for it part."""
        assert self._owner is not None
        leaders, last = dict[Id, list[int]](), next(iter(prompts))
        prompts = {id: self._filed(id, prompt) for id, prompt in prompts.items()}
        for id, prompt in prompts.items():
            shared = common_length(prompt, prompts[last]) if leaders else 0
            if shared - self._cache.length(self._owner, prompt) < _MIN_SHARED:
                leaders[last := id] = []
            else:
                leaders[last].append(min(shared, len(prompt) - 1))
        return leaders
