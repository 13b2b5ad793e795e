"""One call's use of the prefix cache, for one model: what to read, what to check, what to keep."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.backends import probe
from hf_hybrid_spec.backends.contract import Backend
from hf_hybrid_spec.backends.obstacles import obstacle_to_reuse
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.machine.memory import give_back, is_out_of_memory
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.prefixes.cache import MIN_TOKENS, Found, Owner, PrefixCache
from hf_hybrid_spec.prefixes.disk import DiskPrefixes
from hf_hybrid_spec.prefixes.prefix import MIN_SHARED, Prefix, Snapshot, Span, common_length

MAX_OVERHEAD = 0.02  # of a call's time, for the checksum, if nothing shows that reuse will follow
_MASKED_COST = 2  # a guess at an accelerator's attention with a mask, over flash attention
CHECKED_TOKENS = 2  # the last of a reused prefix, which are run again to see that it still holds
# The share by which their keys and values may then differ, for the rounding of another pass.
_FULL_PRECISION, _REDUCED_PRECISION = 1e-3, 0.25
# A chat template may rewrite the last few tokens of a prompt in the next turn, so a checkpoint is
# made this many tokens before the end. That takes a pass, which a short prompt would not repay.
TAIL_TOKENS, _MIN_PROMPT_FOR_TAIL = 8, 64

PrefixOf = Callable[[Id], Prefix]


@dataclass
class _RowReuse:
    owner: Owner | None  # as it was when the row began
    known: int  # tokens of its prompt that had been run before
    checkpoints: list[int] = field(default_factory=list)  # where its prefill makes one
    expected: tuple[int, Span] | None = None  # the first token that runs again, and what is stored
    reused: int = 0
    hidden: list[Tensor] = field(default_factory=list)


class PrefixReuse:
    def __init__(self, cache: PrefixCache, backend: Backend) -> None:
        self._cache, self._epoch = cache, cache.epoch
        self._backend, self._use, self._model = backend, backend.use, backend.use.model
        self._media = backend.use.media_key
        # Whether the prompts are run by the backend's code, and not by the model's own forward.
        self._in_backend = backend.prefills_itself and not backend.runs_models_forward
        self._owner: Owner | None = None  # under which this call writes, once it has begun
        self._readable: list[Owner] = []
        self._disk: DiskPrefixes | None = None
        self._rows: dict[Id, _RowReuse] = {}  # that began after the checksum
        if self._use.is_training:  # the step that follows needs the memory, and outdates the keys
            self._use.stack.callback(cache.forget, cache.lease(self._model.module))

    @classmethod
    def if_sound(cls, cache: PrefixCache, backend: Backend) -> "PrefixReuse | None":
        """None, with advice, if a stored prefix might not be what this call would compute."""
        use = backend.use
        obstacle = obstacle_to_reuse(use)
        if obstacle is None and use.asks_for_chunks and not backend.prefills_itself:
            obstacle = "the call sets `prefill_chunk_size`"
        if obstacle is None:
            return cls(cache, backend)
        use.advice.append(f"No earlier prompt's keys and values were reused: {obstacle}.")
        return None

    def begin(self, prompts: dict[Id, list[int]]) -> bool:
        """Whether to use the cache. That takes a checksum of the weights: one read of them all."""
        use = self._use
        if use.prompts is None and self._epoch != self._cache.epoch:  # cleared under a batch
            self._epoch, self._owner, self._readable = self._cache.epoch, None, []
        seen = [self._cache.has_seen(self._key(id, prompt)) for id, prompt in prompts.items()]
        if self._owner is not None:
            return True
        if max(map(len, prompts.values())) + use.needs.budget <= MIN_TOKENS:
            return False
        if not self._repays_checksum(prompts, any(seen)) or use.checksum is None:
            return False
        self._find_owners()
        return True

    def leaders(self, prompts: dict[Id, list[int]]) -> dict[Id, list[int]]:
        """Of sorted prompts, those that go first, each with the places where others leave it."""
        assert self._owner is not None
        branches, leader_key = dict[Id, list[int]](), list[int]()
        leader = next(iter(prompts))
        for id, prompt in prompts.items():
            key = self._key(id, prompt)
            shared = common_length(key, leader_key)
            if shared - self._cache.length(self._owner, key) < MIN_SHARED:
                leader, leader_key = id, key
                branches[leader] = []
            else:
                branches[leader].append(min(shared, len(key) - 1))
        return branches

    def read(self, id: Id, prompt: list[int], branches: Sequence[int] = ()) -> Prefix | None:
        """The prefix from which a prompt's prefill can start. Its last token must run, for logits.

        `branches` are the places where other rows leave the prompt.
        """
        key, media = self._key(id, prompt[:-1]), self._media
        on_disk = 0
        if self._disk is not None:
            on_disk = self._disk.load(key, self._use.reach < math.inf, self._model.tap is not None)
        known = self.known(id, prompt)
        after_media = known - media.end if media and known >= media.end else known
        found = self._longest_prefix(key, min(after_media, CHECKED_TOKENS))
        if found is not None and not self._can_resume(found.prefix.length, len(prompt)):
            found = None
        start = 0 if found is None else found.prefix.length
        row = self._rows[id] = _RowReuse(self._owner, known)
        row.checkpoints = self._plan_checkpoints(start, len(prompt), max(known, on_disk), branches)
        if found is None:
            return None
        row.reused = start + found.checked
        self._model.reused += row.reused
        if found.hidden is not None:
            row.hidden = [found.hidden]
        if found.checked:
            row.expected = start, found.following
        return found.prefix

    def known(self, id: Id, prompt: list[int]) -> int:
        """How many of a prompt's first tokens have been run before."""
        key = self._key(id, prompt[:-1])
        return max((self._cache.length(owner, key) for owner in self._readable), default=0)

    def reused(self, id: Id) -> int:
        return self._rows[id].reused if id in self._rows else 0

    def checkpoints(self, id: Id) -> list[int]:
        """The places where the row's prefill should pause, after `read`."""
        return self._rows[id].checkpoints

    def confirms(self, prefix_of: PrefixOf, ran: list[Id], rows: list[Id]) -> bool:
        """Whether the tokens that the rows in `ran` ran again gave the stored keys and values.

        This needs no list of what can change a model. If they did not, all entries are dropped, and
        `rows` must start again.
        """
        runs_prompts = self._backend if self._in_backend else self._model
        errors = []
        for id in ran:
            expected, self._rows[id].expected = self._rows[id].expected, None
            if expected is not None:
                errors.append(prefix_of(id).distance(*expected))
        if all(error <= _FULL_PRECISION for error in errors):
            return True
        is_rounding = all(error <= _REDUCED_PRECISION for error in errors)
        if is_rounding and not runs_prompts.is_full_precision:
            return True
        for owner in self._readable:
            self._cache.drop(owner)
        if self._disk is not None:
            self._disk.discard()
        self._disk = None
        self._model.reused -= sum(self._rows[id].reused for id in rows)
        return False

    def keep(
        self, id: Id, tokens: list[int], prefix_of: PrefixOf, forward: Forward, is_last: bool
    ) -> None:
        """Keep a piece of a prefill. Its `forward` gets the hidden states of the earlier ones."""
        row = self._rows[id]
        if id in forward.hidden:
            earlier = [states.to(forward.hidden[id]) for states in row.hidden]
            forward.hidden[id] = torch.cat([*earlier, forward.hidden[id]])
            row.hidden = [forward.hidden[id]]
        if len(tokens) in row.checkpoints:
            self.write(id, tokens, prefix_of)
        elif is_last:
            is_far = len(tokens) - max([row.reused, *row.checkpoints]) >= MIN_TOKENS
            self.write(id, tokens, prefix_of, is_checkpoint=is_far)

    def follow(self, id: Id, hidden: Tensor) -> None:
        """Note the hidden states of the tokens that a row has just kept."""
        if id in self._rows:
            self._rows[id].hidden.append(hidden)

    def write(
        self, id: Id, tokens: list[int], prefix_of: PrefixOf, is_checkpoint: bool = True
    ) -> None:
        """Put a row's `tokens` into the cache, if memory allows."""
        row, tap = self._rows.get(id), self._model.tap
        if row is None or row.owner is None or (tap is not None and not tap.works):
            return

        def snapshot() -> Snapshot:
            return Snapshot(prefix_of(id), None if tap is None else torch.cat(row.hidden))

        key = self._key(id, tokens)
        try:
            self._cache.write(
                row.owner, key, snapshot, self._model.device, is_checkpoint, row.known
            )
            if self._disk is not None:
                self._disk.save(key)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            give_back()

    def release(self, id: Id) -> None:
        self._rows.pop(id, None)

    def _repays_checksum(self, prompts: dict[Id, list[int]], was_seen: bool) -> bool:
        """`was_seen` says whether an earlier prompt began as one of these does."""
        needs, knowledge, cost = self._use.needs, self._use.knowledge, self._backend.cost
        if not (needs.measured and cost.passes and needs.state_dir is None):
            return True
        prefill, step = cost.of(np.array([sum(map(len, prompts.values())), len(prompts)]))
        worth = MAX_OVERHEAD * (prefill + needs.budget * step)
        if was_seen:
            worth += prefill / 2
        if knowledge.checksum_seconds > worth:
            knowledge.checksum_seconds *= 0.9  # one slow reading must not rule it out for good
            return False
        return True

    def _find_owners(self) -> None:
        """Find the owner under which this call writes, and those that it may read.

        Keys from the backend's own code are kept apart from those of the model's forward. So a
        call with an image, which the model prefills, can start from a text that the fused decoder
        has run. A call that this decoder prefills reads only its keys, and so keeps its bits.
        """
        use, backend, tap = self._use, self._backend, self._model.tap
        lease = self._cache.lease(self._model.module)
        common = backend.name, use.structure.key, None if tap is None else tap.names
        # A setting says first whether the backend's own code made the keys.
        of_text_calls = not backend.runs_models_forward, common
        of_this_call = self._in_backend, common
        settings = dict.fromkeys([of_text_calls, of_this_call])
        pool = backend.prefix_pool
        self._readable = [
            self._cache.owner(lease, use.checksum, (setting, pool), self._epoch)
            for setting in settings
        ]
        self._owner = self._readable[-1]
        # An accelerator runs a prompt faster than a disk can be read.
        is_worth_storing = self._model.device.type == "cpu" and pool is None and not use.is_training
        if use.needs.state_dir is not None and is_worth_storing:
            identity = use.lasting_identity, of_this_call
            self._disk = DiskPrefixes(
                use.needs.state_dir, self._cache, lease, self._owner, identity
            )

    def _longest_prefix(self, key: list[int], checked: int) -> Found | None:
        offers = [self._cache.read(owner, key, checked) for owner in self._readable]
        usable = [offer for offer in offers if offer is not None]
        if not self._in_backend:
            usable = [offer for offer in map(self._backend.in_tensors, usable) if offer is not None]
        return max(usable, key=lambda offer: offer.prefix.length, default=None)

    def _plan_checkpoints(
        self, start: int, length: int, known: int, branches: Sequence[int]
    ) -> list[int]:
        """Where this prompt leaves earlier ones, or others leave it, and just before its end."""
        reach = self._backend.reach
        if reach == math.inf or (self._media is not None and not self._media.can_be_cut):
            return []
        has_tail = length >= max(reach, _MIN_PROMPT_FOR_TAIL)
        last = length - TAIL_TOKENS if has_tail else length - 1
        places = [known, *branches] if length >= reach else [known]
        if has_tail:
            places.append(last)
        chosen = [start]
        for place in sorted(min(place, last) for place in places):
            if place - chosen[-1] >= MIN_TOKENS and self._can_resume(place, length):
                chosen.append(place)
        return chosen[1:]

    def _can_resume(self, place: int, length: int) -> bool:
        """Whether a prompt of `length` should resume at `place`. Media run whole or not at all."""
        use, media = self._use, self._media
        if self._in_backend:
            return True
        if media is not None and place >= media.end:
            return use.verdicts.passes(probe.resume_trial)
        if (media is not None and place > media.start) or not self._saves_time(place, length):
            return False
        if not use.verdicts.passes(probe.resume_trial):
            return False
        if media is None or use.prompts is None:
            return True
        test = partial(probe.resumes_before_media, prompts=use.prompts, media=media)
        return use.verdicts.holds(test, (probe.resumes_before_media, *sorted(use.prompts.media)))

    def _saves_time(self, place: int, length: int) -> bool:
        """In the model's own forward, a prefill from the start needs no mask.

        Its attention then skips half of the scores, which is worth more than a small saving.
        """
        attention = length / (6 * self._model.width)  # over the arithmetic of the weights
        masked = attention * (1 if self._model.device.type == "cpu" else _MASKED_COST)
        resumed = (length - place - CHECKED_TOKENS) * (1 + masked)
        return resumed <= length * (1 + attention / 2) and place + CHECKED_TOKENS > length // 8

    def _key(self, id: Id, tokens: list[int]) -> list[int]:
        """A row's tokens as the cache files them.

        A digest of the row's salt takes the place of its first token, and a digest of the media
        that of their first, so that texts part from there on.
        """
        salt, media = self._use.needs.salts.get(id), self._media
        if tokens and salt is not None:
            digest = sha256(f"{tokens[0]} {salt}".encode()).digest()
            tokens = [-int.from_bytes(digest), *tokens[1:]]
        if media is None or len(tokens) <= media.start:
            return tokens
        return [*tokens[: media.start], -int.from_bytes(media.digest), *tokens[media.start + 1 :]]
