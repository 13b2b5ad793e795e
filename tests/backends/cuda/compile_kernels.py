"""Compiles the launches of some real models' attention for one GPU, on a machine that has none.

    python -m tests.backends.cuda.compile_kernels 90

It prints, as JSON, each launch's shared memory and whether it uses tensor cores. The interpreter
changes Triton for good, so this needs a process of its own.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_hybrid_spec.backends.cuda import triton_attention
from hf_hybrid_spec.backends.cuda.attention import Scoring
from hf_hybrid_spec.backends.cuda.packing import PassShape, Tiling, fields_of
from hf_hybrid_spec.backends.cuda.pool import LayerStore
from hf_hybrid_spec.backends.cuda.survey import Site, Survey

BF16, TOKENS = torch.bfloat16, 32
# The store, the heads of queries, the window, whether that is a chunk, the cap, and sinks.
LAYERS = {
    "Llama 3": (LayerStore(8, 128, 128, BF16), 32, None, False, None, False),
    "gpt-oss": (LayerStore(8, 64, 64, BF16), 64, 128, False, None, True),
    "Gemma 2": (LayerStore(8, 256, 256, BF16), 16, 4096, False, 50.0, False),
    "Gemma 4": (LayerStore(2, 512, 512, BF16), 16, None, False, None, False),
    "DeepSeek": (LayerStore(16, 192, 128, BF16), 16, None, False, None, False),
    "Phi-2 with chunks": (LayerStore(32, 80, 80, torch.float16), 32, 8192, True, None, False),
    "float32": (LayerStore(2, 128, 128, torch.float32), 14, None, False, None, False),
}


def compiled_launches(store, heads, window, is_chunked, cap, has_sinks):
    site, compiled = Site(0, True, heads, window, is_chunked), []
    attention = triton_attention.TritonAttention(
        Survey(None, [window], (store,), [site], True, True), torch.device("cpu")
    )
    attention._merged_queries = triton_attention._MERGED_QUERIES
    shape = PassShape(TOKENS, TOKENS, 1, Tiling(16, TOKENS))
    attend = attention.for_pass(fields_of(torch.zeros(4096, dtype=torch.int32), shape), shape)
    queries = torch.zeros((TOKENS, heads, store.key_size), dtype=store.dtype)
    keys = torch.zeros((2, store.heads, store.key_size), dtype=store.dtype)
    values = torch.zeros((2, store.heads, store.value_size), dtype=store.dtype)
    sinks = torch.zeros(heads, dtype=store.dtype) if has_sinks else None

    def compile_only(kernel, grid, *args, **kwargs):
        compiled.append(kernel.run(*args, grid=grid, warmup=True, **kwargs))

    with mock.patch.object(triton_attention, "_launch", compile_only):
        attend(site, queries, keys, values, Scoring(0.1, cap, sinks))
    return compiled


def pretend(capability):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    results = {
        f"{name}, {kernel.name}": [kernel.metadata.shared, "mma" in kernel.asm["ptx"]]
        for name, layer in LAYERS.items()
        for kernel in compiled_launches(*layer)
    }
    print(json.dumps(results))
