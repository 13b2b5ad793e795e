"""The KV cache against lists, and the masks against brute force."""

import itertools
import random

import pytest
import torch

from hf_hybrid_spec.backends.eager.kv_cache import RaggedKVCache, compacted
from hf_hybrid_spec.backends.eager.masks import TreeMask, first_visible
from hf_hybrid_spec.policy.draft import ROOT, Draft

SHAPES = [(2, 4), (2, 4), (1, 3)]  # heads and head size


@pytest.mark.parametrize("seed", range(5))
def test_rows_hold_what_was_kept_through_joins_leaves_and_growth(seed):
    rng, cache, rows = random.Random(seed), RaggedKVCache(), []
    for _ in range(60):
        if not rows or rng.random() < 0.2:
            lengths = [rng.randrange(90) for _ in range(rng.randint(1, 2))]
            new = [[torch.randn(heads, n, size) for heads, size in SHAPES] for n in lengths]
            cache.add([row[:] for row in new])
            rows += new
        width = rng.randint(1, 30)
        cache.begin(width)
        states = [torch.randn(len(rows), heads, width, size) for heads, size in SHAPES]
        seen = [cache.write(index, tensor, 0) for index, tensor in enumerate(states)]
        paths = [sorted(rng.sample(range(width), rng.randrange(width + 1))) for _ in rows]
        for (row, path), index in itertools.product(enumerate(paths), range(len(SHAPES))):
            held, new = rows[row][index], states[index][row]
            assert seen[index][row, :, : held.shape[1] + width].equal(torch.cat([held, new], 1))
            rows[row][index] = torch.cat([held, new[:, path]], 1)
        cache.keep(paths)
        kept = compacted([rng.random() < 0.85 for _ in rows])
        cache.select(kept)
        rows = [rows[row] for row in kept]
        for row, expected in enumerate(rows):
            torch.testing.assert_close(cache.read(row, 2), [t[:, 2:] for t in expected])


def test_nan_is_not_left_for_the_next_row_or_pass():
    cache, nan = RaggedKVCache(), torch.full((1, 9, 1), torch.nan)
    cache.add([[nan], [torch.ones(1, 12, 1)]])
    cache.select(compacted([False, True]))
    cache.add([[torch.ones(1, 2, 1)]])
    cache.begin(9)
    cache.write(0, nan.expand(2, -1, -1, -1), 0)
    cache.keep([[], []])
    cache.begin(1)
    assert cache.write(0, torch.ones(2, 1, 1, 1), 0).isfinite().all()


@pytest.mark.parametrize("window", [None, 1, 4])
@pytest.mark.parametrize("seed", range(10))
def test_a_node_sees_its_row_and_its_ancestors_within_the_window(seed, window):
    rng = random.Random(seed)
    lengths = [rng.randrange(12) for _ in range(3)]
    trees = [
        Draft([0] * n, [rng.randrange(ROOT, i) for i in range(n)]) for n in (7, rng.randrange(7), 1)
    ]
    start = first_visible(lengths, window)
    planned = TreeMask(trees, 7, lengths, window, torch.device("cpu"))
    mask = planned.build(range(start, max(lengths) + 7), torch.float16)
    wider = planned.build(range(start, 30), torch.float16)
    assert wider[..., : mask.shape[3]].equal(mask) and wider[..., mask.shape[3] :].all()
    assert set(mask.unique().tolist()) == {0, torch.finfo(torch.float16).min}
    for row, (tree, length) in enumerate(zip(trees, lengths, strict=True)):
        for node in range(7):
            path = [node]
            while path[0] < len(tree) and tree.parents[path[0]] != ROOT:
                path.insert(0, tree.parents[path[0]])
            slots = [*range(length), *(length + node for node in path)][-(window or 99) :]
            assert ((mask[row, 0, node] == 0).nonzero()[:, 0] + start).tolist() == slots
