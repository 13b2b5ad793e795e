"""Runs vLLM's CUDA wheel on a CPU, slowly. Import this before anything of vLLM.

Triton's kernels are interpreted, and the compiled attention that the wheel lacks is done in
PyTorch. The scheduler, model runner, drafters and rejection sampler are vLLM's own.
"""

import os

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_CI_ENV": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the stand-ins exist only in this process
    "TRITON_INTERPRET": "1",
}

import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm import _cpu_ops


def write_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    """The caches are [blocks, heads, block size, head size]. A slot of -1 is padding."""
    real = slots >= 0
    places = torch.unravel_index(slots[real], (len(key_cache), key_cache.shape[2]))
    for cache, new in (key_cache, keys), (value_cache, values):
        cache.transpose(1, 2)[places] = new[: len(slots)][real]


def attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, **call):
    assert call["causal"] and call["alibi_slopes"] is None and not call["softcap"]
    bounds, size = query_start_loc.tolist(), key_cache.shape[2]
    for table, length, start, end in zip(call["block_table"], seq_lens, bounds, bounds[1:]):  # noqa: B905
        seen = torch.arange(length)
        places = table[seen // size].long(), seen % size
        keys, values = (cache.transpose(1, 2)[places] for cache in (key_cache, value_cache))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *(tensor.transpose(0, 1) for tensor in (query[start:end], keys, values)),
            attn_mask=seen <= torch.arange(length - (end - start), length)[:, None],
            scale=call["scale"],
            enable_gqa=True,
        ).transpose(0, 1)


def load(self, pointers, mask, *args, _stock=InterpreterBuilder.create_masked_load, **kwargs):
    return _stock(self, pointers, _boolean(mask), *args, **kwargs)


def store(self, pointers, value, mask, *args, _stock=InterpreterBuilder.create_masked_store):
    return _stock(self, pointers, value, _boolean(mask), *args)


def _boolean(mask):
    """The interpreter makes integers of some masks, and then refuses them."""
    return TensorHandle(mask.data != 0, mask.dtype)


InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = load, store
_cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = write_cache, attention
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
torch.ops._C.init_cpu_memory_env = lambda *_: None
