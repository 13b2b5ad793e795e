"""Which of our kernels stand in for a model's modules, by the width of a pass."""

from bisect import bisect_left
from enum import IntEnum
from typing import NamedTuple

from hf_hybrid_spec.backends.cuda.graphs import BUCKETS

# Widths fall into bands, which end at these numbers of tokens. The last band has no end.
_BAND_ENDS = (16, 64, BUCKETS[-1])
BANDS = tuple(range(len(_BAND_ENDS) + 1))


class Cover(IntEnum):
    """What our kernels stand in for. Each includes the ones before it."""

    RECURRENT = 0  # layers, whose own code cannot take a tree
    EXPERTS = 1
    DENSE = 2  # all that we know, but for 4-bit layers
    ALL = 3


class KernelPlan(NamedTuple):
    covers: tuple[Cover, ...]  # for each band
    tile_bands: tuple[int, ...] = BANDS  # for each band, the one whose tiles its matmuls take

    @classmethod
    def always(cls, cover: Cover, tile_bands: tuple[int, ...] = BANDS) -> "KernelPlan":
        return cls((cover,) * len(BANDS), tile_bands)


def band_of(tokens: float) -> int:
    return bisect_left(_BAND_ENDS, tokens)
