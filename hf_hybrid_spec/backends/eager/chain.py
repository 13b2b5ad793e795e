"""Running chains, with rows in lockstep, on the model's own cache and masks."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends.contract import HandBack, Runner
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.engine.transfer import Upload
from hf_hybrid_spec.policy.draft import Draft, Id
from hf_hybrid_spec.target.caches import PLAIN_LAYERS, holds_state, self_attention
from hf_hybrid_spec.target.model import CausalLM, Prefilled

_MAX_OWED = 24  # tokens, beyond which they get a pass of their own


class ChainRunner(Runner):
    """It serves convolutions, recurrences, ALiBi, cross-attention, and kernels without 4D masks.

    A layer that cannot be cropped is restored from a copy after a rejection. The accepted tokens
    are then owed to the cache, and lead the next pass.
    """

    lockstep = True

    def __init__(self, model: CausalLM) -> None:
        self._model = model

    def prefill(self, prompts: dict[Id, list[int]], past: dict[Id, Any] | None = None) -> Forward:
        raise NotImplementedError("The model prefills a chain runner's rows, which it adopts.")

    def snapshot(self, id: Id) -> Any:
        raise NotImplementedError("Rows in lockstep share one padded cache.")

    def adopt(self, prefilled: Prefilled) -> None:
        """These rows take the place of all earlier ones."""
        self._rows, self._cache, self._mask = prefilled.rows, prefilled.cache, prefilled.mask
        self._positions = torch.tensor(prefilled.positions)[:, None]
        self._length = max(prefilled.positions) if self._mask is None else self._mask.shape[1]
        self._owed = torch.empty((len(self._rows), 0), dtype=torch.long)
        self._ids: Tensor | None = None  # of the pass that awaits `commit`
        self._ran = False  # whether that pass came to its end
        self._copies: dict[int, Any] = {}
        self._growing = self_attention(self._cache)
        self._lengths: list[int | None] = []  # of its layers, before that pass
        record = self._growing.activate_past_recording
        self._takes_count = bool(inspect.signature(record).parameters)  # not in early releases

    def room(self, id: Id) -> int:
        return self._model.position_limit - self._length - self._owed.shape[1]

    def forward(self, feeds: dict[Id, Draft], skip: int = 0) -> Forward:
        longest = max(feeds.values(), key=len).tokens
        chains = [feeds.get(id, Draft()).tokens or longest for id in self._rows]
        if self._owed.shape[1] > _MAX_OWED:
            self._pay()
        ids = torch.tensor([chain + chain[-1:] * (len(longest) - len(chain)) for chain in chains])
        logits = self._model(*self._begin(torch.cat([self._owed, ids], 1)), len(longest) - skip)
        self._ran = True
        return self._model.result(logits, self._rows, {id: len(f) for id, f in feeds.items()}, skip)

    def commit(self, paths: dict[Id, list[int]]) -> None:
        self._keep(self._owed.shape[1] + max(map(len, paths.values()), default=0))

    def release(self, id: Id) -> None:
        """The row goes along until other rows are adopted."""

    def hand_back(self, given: Prefilled) -> HandBack:
        """It runs on the call's own cache, so it is its own `HandBack`."""
        return self

    def set_aside(self, id: Id) -> None:
        """The row stays in the cache anyway."""

    def finish(self, fed: list[list[int]], wanted: list[list[int]]) -> None:
        """In lockstep no row runs ahead, so it is enough to run the tokens that are owed."""
        try:
            if self._ids is not None and self._ran:  # the call failed after a pass
                self._keep(self._owed.shape[1])
            if self._ids is None and self._owed.shape[1]:
                self._pay()
        finally:
            for layer in self._growing.layers:
                if hasattr(layer, "record_past"):
                    layer.record_past = False

    def _pay(self) -> None:
        """Run the tokens that are owed to the cache."""
        self._model(*self._begin(self._owed), 1)
        self._keep(self._owed.shape[1])

    def _begin(self, ids: Tensor) -> tuple[list[Id], Tensor, Tensor | None, Tensor | None, Any]:
        """Get ready to undo a pass over `ids`, and return the model's arguments for it."""
        cache, width = self._growing, ids.shape[1]
        count = {"recurrent_states_to_keep": width} if self._takes_count else {}
        cache.activate_past_recording(**count)
        self._copies = {
            index: copy.deepcopy(layer)
            for index, layer in enumerate(cache.layers)
            if holds_state(layer) and not layer.is_croppable
        }
        self._ids, self._ran = ids, False
        self._lengths = list(map(_length, cache.layers))
        positions = None if self._model.numbers_by_column else self._positions + torch.arange(width)
        if positions is not None and self._model.device.type != "cpu":
            ids, positions = Upload(torch.stack([ids, positions]), self._model.device).get()
        return self._rows, ids, self._longer_mask(width), positions, self._cache

    def _keep(self, count: int) -> None:
        """Keep the first `count` tokens of the last pass: in the cache, or else as owed to it."""
        assert self._ids is not None
        width, layers = self._ids.shape[1], self._growing.layers
        restored = self._copies if count < width else {}
        cached = 0 if restored else count
        for index, layer in enumerate(layers):
            if index in restored:
                layers[index] = restored[index]
                continue
            length_before = self._lengths[index]
            is_fixed = bool(length_before) and _length(layer) == length_before
            if holds_state(layer) and not is_fixed:
                layer.crop(cached - width)
        self._owed, self._ids = self._ids[:, cached:count], None
        self._mask = self._longer_mask(cached)
        self._positions = self._positions + cached
        self._length += cached

    def _longer_mask(self, count: int) -> Tensor | None:
        if self._mask is None:
            return None
        return torch.nn.functional.pad(self._mask.to(self._model.device), (0, count), value=1)


def _length(layer: Any) -> int | None:
    """A layer that attends to an image keeps its length, and must not be cropped."""
    return layer.get_seq_length() if type(layer) in PLAIN_LAYERS else None
