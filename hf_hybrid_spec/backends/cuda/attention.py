"""What the two ways to attend over a pool have in common, and how a pass's layers use one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from hf_hybrid_spec.backends.cuda.packing import Fields, PassShape, RowPiece, Tiling
from hf_hybrid_spec.backends.cuda.survey import Site, Survey


class Scoring(NamedTuple):
    scale: float
    cap: float | None = None  # the scores are `cap * tanh(scores / cap)`
    sinks: Tensor | None = None  # for each head, the score of a key whose value is zero


# From queries [tokens, heads, size] and the pool's keys and values, the result in the first shape.
Attend = Callable[[Site, Tensor, Tensor, Tensor, Scoring], Tensor]


class Attention(Protocol):
    name: str

    def divide(self, pieces: Sequence[RowPiece], tokens: int) -> tuple[Tiling, int]:
        """The tiling of a pass that is padded to `tokens`, and the most parts that a tile has."""

    def store(self, keys: Tensor, values: Tensor, into: list[Tensor], slots: Tensor) -> None:
        """Write each token's keys and values [tokens, heads, size] to a pool's two tensors."""

    def for_pass(self, fields: Fields, shape: PassShape) -> Attend:
        """Its result must depend on the fields only through operations on the device."""


class PooledLayers:
    """The `Layers` of one pass, which write their keys and values to a pool and attend over it."""

    def __init__(
        self,
        survey: Survey,
        tensors: list[Tensor],
        attention: Attention,
        fields: Fields,
        shape: PassShape,
    ) -> None:
        self._sites, self._takes_extras = iter(survey.sites), survey.takes_extras
        self._tensors, self._slots = tensors, fields.slots
        self._store, self._attend = attention.store, attention.for_pass(fields, shape)

    def update(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """What counts is what attention gets, which the model may yet derive from these."""

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, has_mask: bool, options: dict[str, Any]
    ) -> Tensor:
        site = next(self._sites)
        all_keys, all_values = pooled = self._tensors[2 * site.store : 2 * site.store + 2]
        dtype = all_values.dtype  # under autocast, the queries and the keys may have another
        if site.writes:
            self._store(keys[0].transpose(0, 1), values[0].transpose(0, 1), pooled, self._slots)
        scale = options.get("scaling")
        scoring = Scoring(queries.shape[3] ** -0.5 if scale is None else float(scale))
        if self._takes_extras:
            scoring = scoring._replace(cap=options.get("softcap"), sinks=options.get("s_aux"))
        by_token = queries[0].transpose(0, 1).to(dtype).contiguous()
        return self._attend(site, by_token, all_keys, all_values, scoring)


def power_of_two(number: int) -> int:
    """The least that is at least `number`."""
    return 1 << (number - 1).bit_length()
