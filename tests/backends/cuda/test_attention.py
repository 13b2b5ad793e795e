"""Both ways to attend over a pool, against attention that is written out for each token."""

import random
from typing import NamedTuple

import numpy as np
import pytest
import torch

from hf_hybrid_spec.backends.cuda import torch_attention
from hf_hybrid_spec.backends.cuda.attention import Scoring
from hf_hybrid_spec.backends.cuda.packing import Nodes, PassShape, RowPiece, fields_of, pack
from hf_hybrid_spec.backends.cuda.pool import LayerStore
from hf_hybrid_spec.backends.cuda.slots import RESERVED, ZEROS
from hf_hybrid_spec.backends.cuda.survey import Site, Survey
from hf_hybrid_spec.policy.draft import ROOT, Draft
from tests.backends.cuda.harness import DEVICE

triton_attention = pytest.importorskip("hf_hybrid_spec.backends.cuda.triton_attention")
pytestmark = pytest.mark.kernels
SLOTS = 1200


class Layer(NamedTuple):
    heads: int = 4
    key_heads: int = 2
    key_size: int = 16
    value_size: int = 16
    window: int | None = None
    is_chunked: bool = False
    cap: float | None = None
    has_sinks: bool = False
    dtype: torch.dtype = torch.float32


LAYERS = {
    "grouped heads": Layer(),
    "a group of seven": Layer(heads=7, key_heads=1),
    "no groups, and odd sizes": Layer(heads=2, key_size=24, value_size=10),
    "a window and sinks": Layer(window=9, has_sinks=True),
    "a window of one": Layer(window=1),
    "chunks": Layer(window=32, is_chunked=True),
    "a soft cap": Layer(cap=1.5),
    "wide heads in float16": Layer(key_heads=1, key_size=256, value_size=256, dtype=torch.float16),
}
if DEVICE.type == "cuda":
    LAYERS["Llama 3"] = Layer(32, 8, 128, 128, dtype=torch.bfloat16)
# For each row, the tokens that it has and those that it is fed.
PASSES = {"a batch": [(0, 19), (70, 1), (41, 35)], "a long row": [(400, 9)]}


def attention_of(name, site, store):
    if name == "torch":
        return torch_attention.TorchAttention()
    return triton_attention.TritonAttention(Survey(None, [], (store,), [site], True, True), DEVICE)


def written_out(layer, scoring, query, keys, values, slots):
    """One token's result, from the slots of its text."""
    column, window = len(slots) - 1, layer.window
    if window:
        slots = slots[column // window * window :] if layer.is_chunked else slots[-window:]
    group = layer.heads // layer.key_heads
    keys, values = (pool[slots].double().repeat_interleave(group, 1) for pool in (keys, values))
    scores = torch.einsum("hd,khd->hk", query.double(), keys) * scoring.scale
    if layer.cap:
        scores = layer.cap * (scores / layer.cap).tanh()
    if layer.has_sinks:
        scores = torch.cat([scores, scoring.sinks[:, None]], 1)
    return torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(slots)], values)


def run(name, layer, rows, spoil=lambda fields: None):
    """The results and what they should be. The slots that no row has are full of NaN."""
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)

    def drawn(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE, layer.dtype)

    unused = rng.sample(range(RESERVED, SLOTS), SLOTS - RESERVED)
    pieces, texts = [], []
    for past, width in rows:
        tree = Draft(
            [5] * width, [rng.randrange(max(n - 3, 0), n) if n else ROOT for n in range(width)]
        )
        slots = [unused.pop() for _ in range(past + width)]
        pieces.append(RowPiece(Nodes.of_tree(tree, 0), np.array(slots), [past]))
        texts += [
            slots[:past] + list(path) for path in Draft(slots[past:], tree.parents).paths()[1:]
        ]
    keys = drawn(SLOTS, layer.key_heads, layer.key_size)
    values = drawn(SLOTS, layer.key_heads, layer.value_size)
    for pool in keys, values:
        pool[unused], pool[:RESERVED], pool[ZEROS] = torch.nan, torch.nan, 0
    tokens = len(texts) + 3  # with padding
    queries = drawn(tokens, layer.heads, layer.key_size)
    scoring = Scoring(
        layer.key_size**-0.5, layer.cap, drawn(layer.heads) if layer.has_sinks else None
    )
    site = Site(0, True, layer.heads, layer.window, layer.is_chunked)
    attention = attention_of(name, site, LayerStore(*layer[1:4], layer.dtype))
    tiling, parts = attention.divide(pieces, tokens)
    shape = PassShape(tokens, tokens, 1, tiling)
    fields = fields_of(torch.from_numpy(pack(pieces, shape, parts)).to(DEVICE), shape)
    spoil(fields)
    results = attention.for_pass(fields, shape)(site, queries, keys, values, scoring)
    expected = torch.zeros_like(results)
    for token, slots in enumerate(texts):
        expected[token] = written_out(layer, scoring, queries[token], keys, values, slots)
    return results, expected, parts


@pytest.mark.parametrize("rows", PASSES)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", ["triton", "torch"])
def test_each_node_sees_its_text_and_its_ancestors(name, layer, rows):
    results, expected, parts = run(name, LAYERS[layer], PASSES[rows])
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[results.dtype]
    torch.testing.assert_close(results, expected, atol=tolerance, rtol=0)
    if (name, rows) == ("triton", "a long row"):
        assert parts > 1


def test_plain_pytorch_takes_many_tiles_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(torch_attention, "_MOST_SCORES", 1024)
    results, expected, _ = run("torch", LAYERS["a window and sinks"], PASSES["a batch"])
    torch.testing.assert_close(results, expected, atol=2e-5, rtol=0)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it would end the process's use of the GPU")
def test_the_interpreter_fails_on_an_access_out_of_bounds():
    with pytest.raises(Exception, match="reaches outside"):
        run("triton", Layer(), PASSES["a batch"], lambda fields: fields.table[30].fill_(10**6))


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("most_parts", [2, 5, 64])
def test_a_token_gets_the_same_bits_however_its_keys_are_shared_out(
    monkeypatch, most_parts, window
):
    """Its tree crosses into the 18th split, which is twice as long as the first."""
    monkeypatch.setattr(triton_attention, "KEYS_OF_A_SPLIT", 64)
    layer, rows = Layer(heads=2, key_heads=1, window=window, has_sinks=True), [(1149, 7)]
    results = []
    for parts in 0, most_parts:  # with none, each branch runs all its keys by itself
        monkeypatch.setattr(triton_attention, "_MOST_PARTS", parts)
        result, expected, _ = run("triton", layer, rows)
        results.append(result)
    torch.testing.assert_close(result, expected, atol=2e-5, rtol=0)
    assert torch.equal(*results)
