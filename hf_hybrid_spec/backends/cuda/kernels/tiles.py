"""The shapes of a matmul's tiles, by the device and the sizes. Nothing is searched for.

A shape changes the speed, and should change no bit. backends/cuda/choosing.py checks that.
"""

import functools
from typing import NamedTuple

import torch
import triton

from hf_hybrid_spec.backends.cuda.plan import band_of


class Tile(NamedTuple):
    rows: int  # of the result, which are tokens
    columns: int  # of the result, which are rows of the weights
    depth: int  # the products that are loaded at a time for each sum
    warps: int
    stages: int = 4  # how many such loads are under way

    @property
    def options(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


class Processors(NamedTuple):
    number: int
    shared_bytes: int  # that one program may have


TYPICAL_ROWS = (16, 64, 256, 2048)  # of each band
# For each band, from the largest down. The narrow ones wait for memory, and so load deep.
_TILES = (
    (Tile(16, 64, 128, 4), Tile(16, 32, 256, 4), Tile(16, 16, 256, 2)),
    (Tile(64, 64, 128, 4), Tile(64, 32, 128, 4, stages=6)),
    (Tile(128, 128, 64, 8), Tile(64, 128, 64, 4), Tile(64, 64, 128, 4)),
    (Tile(128, 256, 64, 8), Tile(128, 128, 64, 8)),
)
# A product in float32 is three in TF32 for each step of the depth, so that step is part of the
# order of its sums. A 4-bit weight has a scale for each 64.
_FLOAT32_DEPTH, FOUR_BIT_DEPTH = 32, 64
_LEAST_STAGES = 3
_BUSY_SHARE = 0.9  # of the processors, that a tile's shape should give work to
_RESERVED_BYTES = 2**11  # of the shared memory, for CUDA and for barriers
_INTERPRETED = Processors(1, 2**20)
_WIDE, _MANY = 2**12, 2**20  # columns


@functools.cache
def processors_of(device: torch.device) -> Processors:
    if device.type != "cuda":
        return _INTERPRETED
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Processors(properties["multiprocessor_count"], properties["max_shared_mem"])


@functools.cache
def tile_for(
    processors: Processors, band: int, columns: int, dtype: torch.dtype, matrices: int = 1
) -> Tile:
    """The largest that keeps the device busy. A program multiplies by so many `matrices`."""
    fitting = []
    for tile in _TILES[band]:
        if matrices > 1:
            tile = tile._replace(columns=max(tile.columns // matrices, 16))
        if dtype == torch.float32:
            tile = Tile(min(tile.rows, 64), min(tile.columns, 64), _FLOAT32_DEPTH, 4, tile.stages)
        stage_bytes = (tile.rows + matrices * tile.columns) * tile.depth * dtype.itemsize
        stages = min((processors.shared_bytes - _RESERVED_BYTES) // stage_bytes, tile.stages)
        if stages >= _LEAST_STAGES:
            fitting.append(tile._replace(stages=stages))
    if processors is _INTERPRETED and _WIDE < columns < _MANY:  # its time goes by the programs
        return fitting[0]._replace(columns=_WIDE)
    for tile in fitting:
        programs = triton.cdiv(TYPICAL_ROWS[band], tile.rows) * triton.cdiv(columns, tile.columns)
        if programs >= _BUSY_SHARE * processors.number:
            return tile
    return fitting[-1]


def four_bit_tile(processors: Processors, band: int, columns: int, dtype: torch.dtype) -> Tile:
    """Its weights are unpacked in registers, so it takes fewer of them at a time."""
    tile = tile_for(processors, band, columns, dtype)
    depth = FOUR_BIT_DEPTH if dtype == torch.float32 else tile.depth
    return tile._replace(columns=min(tile.columns, 128), depth=depth, stages=1)


def experts_tile(
    processors: Processors, band: int, share: float, dtype: torch.dtype, matrices: int
) -> Tile:
    """An expert gets this `share` of the tokens on average. Most get less than twice as much."""
    expert_band = min(band_of(2 * share * TYPICAL_ROWS[band]), band)
    return tile_for(processors, expert_band, _MANY, dtype, matrices)
