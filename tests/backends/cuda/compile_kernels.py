"""Compiles the launches of some real models' layers for one GPU, on a machine that has none.

    python -m tests.backends.cuda.compile_kernels 90

It prints, as JSON, the name of each kernel, its shared memory, whether it uses tensor cores, and
whether it loads ahead. The interpreter changes Triton for good, so this needs a process of its own.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from hf_hybrid_spec.backends.cuda.attention import Scoring
from hf_hybrid_spec.backends.cuda.kernels import (
    heads,
    launching,
    projections,
    recurrent,
    sums,
    tiles,
)
from hf_hybrid_spec.backends.cuda.kernels.experts import Routing
from hf_hybrid_spec.backends.cuda.kernels.projections import FourBits, Projection, Projector
from hf_hybrid_spec.backends.cuda.memories import MemoryLayout, RecurrentSizes
from hf_hybrid_spec.backends.cuda.packing import PassShape, Tiling, fields_of
from hf_hybrid_spec.backends.cuda.plan import BANDS
from hf_hybrid_spec.backends.cuda.pool import LayerStore
from hf_hybrid_spec.backends.cuda.survey import Site, Survey
from hf_hybrid_spec.backends.cuda.triton_attention import TritonAttention
from hf_hybrid_spec.backends.lora import LowRankUpdate

# By compute capability: the processors and the kilobytes of an A100, an L4, an H100 and a 5090.
GPUS = {80: (108, 163), 89: (58, 99), 90: (132, 227), 120: (170, 99)}
BF16, F32, CPU, TOKENS = torch.bfloat16, torch.float32, torch.device("cpu"), 32
# The store, the heads of queries, the window, whether that is a chunk, the cap, and sinks.
ATTENTIONS = {
    "Llama 3": (LayerStore(8, 128, 128, BF16), 32, None, False, None, False),
    "gpt-oss": (LayerStore(8, 64, 64, BF16), 64, 128, False, None, True),
    "Gemma 2": (LayerStore(8, 256, 256, BF16), 16, 4096, False, 50.0, False),
    "Gemma 4": (LayerStore(2, 512, 512, BF16), 16, None, False, None, False),
    "DeepSeek": (LayerStore(16, 192, 128, BF16), 16, None, False, None, False),
    "Phi-2 with chunks": (LayerStore(32, 80, 80, torch.float16), 32, 8192, True, None, False),
    "float32": (LayerStore(2, 128, 128, F32), 14, None, False, None, False),
}
SHAPE = PassShape(TOKENS, TOKENS, 1, Tiling(16, TOKENS, parts=4), rows=TOKENS)
FIELDS = fields_of(torch.zeros(4096, dtype=torch.int32), SHAPE)


def blank(*shape, dtype=BF16):
    """Nothing reads it, so its memory is never touched."""
    return torch.empty(shape, dtype=dtype)


def attend(store, query_heads, window, is_chunked, cap, has_sinks):
    site = Site(0, True, query_heads, window, is_chunked)
    attention = TritonAttention(Survey(None, [window], (store,), [site], True, True), CPU)
    queries = blank(TOKENS, query_heads, store.key_size, dtype=store.dtype)
    keys = blank(2, store.heads, store.key_size, dtype=store.dtype)
    values = blank(2, store.heads, store.value_size, dtype=store.dtype)
    sinks = blank(query_heads, dtype=store.dtype) if has_sinks else None
    attention.for_pass(FIELDS, SHAPE)(site, queries, keys, values, Scoring(0.1, cap, sinks))


def dense(columns, has_bias=False):
    return Projection(blank(columns, 4096), BF16, BF16, blank(columns) if has_bias else None)


def four_bits(columns, operands=BF16):
    codes, scales = blank(16, dtype=torch.uint8), blank(16, dtype=F32)
    tensors = codes, scales, codes, scales, scales, scales
    return Projection(FourBits(tensors, (columns, 4096), 64), operands, BF16)


def multiply(band):
    """The matmuls of an 8B model, and of mixtures, with the tiles of one band."""
    projector, inputs = Projector(CPU, (band,) * len(BANDS)), blank(TOKENS, 4096)
    projector.each(inputs, [dense(4096)])
    projector.each(inputs, [dense(128256)._replace(dtype=F32)])
    projector.gated(inputs, dense(14336), dense(14336), "silu")
    projector.each(inputs, [four_bits(14336)])
    routing = Routing(projector, blank(TOKENS, 2, dtype=torch.int64), 8, FIELDS.counts)
    routing.multiply(inputs, blank(8, 1536, 4096), None, "silu")
    if band in (0, BANDS[-1]):  # the other forms differ little by the band
        projector.each(inputs, [dense(4096, True), dense(1024, True), dense(1024, True)])
        projector.each(inputs, [Projection(blank(4096, 1).T, BF16, BF16)])
        routing.multiply(inputs, blank(8, 4096, 2880).mT, blank(8, 2880))
        projector.gated(inputs, four_bits(14336, F32), four_bits(14336, F32), "gelu")
        update = LowRankUpdate(blank(16, 4096, dtype=F32), blank(4096, 16, dtype=F32), 2.0)
        projector.each(inputs, [dense(4096)._replace(updates=[update])])
    routing.mix(blank(2 * TOKENS, 4096), blank(TOKENS, 2), BF16)


def run_small_kernels():
    queries, keys = blank(TOKENS, 32, 128), blank(TOKENS, 8, 128)
    heads.rotated([queries, keys], blank(TOKENS, 128), blank(TOKENS, 128), 128)
    heads.store(keys, keys, [keys, keys], FIELDS.slots)
    sums.normalized(blank(TOKENS, 4096), blank(4096), 1.0, 1e-6, BF16)
    sums.normalized(keys, None, 0.0, 1e-6, BF16, keys)
    sums.along(blank(TOKENS, 8), 1, F32)


def run_recurrent_layers():
    """Those of Qwen3.5 and of LFM2."""
    for sizes in RecurrentSizes(4, 8192, 32, 16, 128, 128), RecurrentSizes(3, 2048):
        layout = MemoryLayout((0, 1), sizes)
        inputs, weights = blank(TOKENS, sizes.channels), blank(sizes.channels, 1, sizes.taps)
        recurrent.convolve(inputs, weights, bool(sizes.heads), FIELDS, layout, 1)
        if sizes.heads:
            gates = blank(TOKENS, 32), blank(TOKENS, 32), blank(32, dtype=F32), blank(32)
            recurrent.recall(inputs, gates, FIELDS, layout, 1)
        recurrent.keep([layout.step(layout.blank(CPU), 1)], [[0]], layout)


def pretend(capability):
    """Returns a dictionary, which gets each kernel in place of its launch."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    processors, kilobytes = GPUS[capability]
    projections.processors_of = lambda _: tiles.Processors(processors, 1024 * kilobytes)
    launching.is_compiled_for = lambda _: True
    compiled, run = {}, JITFunction.run

    def compile_only(kernel, *args, **kwargs):
        result = run(kernel, *args, **kwargs | {"warmup": True})
        compiled[result.hash] = result

    JITFunction.run = compile_only
    return compiled


def compile_all(capability):
    compiled = pretend(capability)
    for layer in ATTENTIONS.values():
        attend(*layer)
    for band in BANDS:
        multiply(band)
    run_small_kernels()
    run_recurrent_layers()
    return list(compiled.values())


if __name__ == "__main__":
    results = [
        (kernel.name, kernel.metadata.shared, "mma" in ptx, "cp.async" in ptx)
        for kernel in compile_all(int(sys.argv[1]))
        for ptx in [kernel.asm["ptx"]]
    ]
    print(json.dumps(results))
