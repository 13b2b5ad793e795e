"""Timing whole passes with our kernels and without, once for each device and shape of model.

The times are kept in Triton's cache, beside the compiled kernels. So later processes make the same
choice, and give the same text.
"""

import hashlib
import json
import logging
import math
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hf_hybrid_spec.backends.cuda.passes import Passes
from hf_hybrid_spec.backends.cuda.plan import Cover, KernelPlan
from hf_hybrid_spec.backends.cuda.runner import GraphRunner
from hf_hybrid_spec.backends.probe import varied_tokens
from hf_hybrid_spec.storage.state import release
from hf_hybrid_spec.target.model import CausalLM, allows_tf32
from hf_hybrid_spec.target.trainers import autocast_dtype

WIDTHS = (8, 32, 256, 1024)  # the tokens of the pass that stands for each band
_ROW_TOKENS = 128  # the most in a row of such a pass
_ROUNDS = 4  # of which the first compiles and records
_FILE = "times.json"
_logger = logging.getLogger(__name__)

Times = dict[Cover, list[float]]  # the seconds of each band's pass; infinite if it failed


def pass_times(
    model: CausalLM, passes: Passes, covers: list[Cover], tile_bands: tuple[int, ...]
) -> Times:
    from triton.runtime.cache import get_cache_manager

    kept = get_cache_manager(_identity(model, covers, tile_bands))
    if (path := kept.get_file(_FILE)) is not None:
        with suppress(OSError, ValueError):  # it is measured again
            return dict(zip(covers, json.loads(Path(path).read_bytes()), strict=True))
    plans = {cover: KernelPlan.always(cover, tile_bands) for cover in covers}
    times = {cover: [math.inf] * len(WIDTHS) for cover in covers}
    try:
        for band, width in enumerate(WIDTHS):
            for _ in range(_ROUNDS):  # they take turns, in case the device has other work too
                for cover, plan in plans.items():
                    seconds = seconds_of_pass(model, replace(passes, plan=plan), width)
                    times[cover][band] = min(times[cover][band], seconds)
    finally:
        with passes.pool.held():
            passes.pool.graphs.clear()
    kept.put(json.dumps(list(times.values())), _FILE, binary=False)
    return times


def seconds_of_pass(model: CausalLM, passes: Passes, width: int) -> float:
    """The tokens differ, so that they wake as many experts as a text's would."""
    tokens = varied_tokens(model, width)
    size = min(_ROW_TOKENS, model.position_limit)
    prompts = {start: tokens[start : start + size] for start in range(0, width, size)}
    runner = GraphRunner(model, replace(passes, must_replay=True))
    start = time.perf_counter()
    try:
        runner.prefill(prompts).logits[0, 0].item()  # which waits for the device
    except torch.OutOfMemoryError:
        raise
    except Exception:
        _logger.debug("A timed pass of %d tokens failed.", width, exc_info=True)
        return math.inf
    return time.perf_counter() - start


def _identity(model: CausalLM, *settings: Any) -> str:
    """A hash of all that the times depend on. A model's fine-tunes share it."""
    import triton

    device = model.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    precision = autocast_dtype(model.module), allows_tf32()
    kinds = [type(module).__name__ for module in model.module.modules()]
    weights = [(weight.shape, weight.dtype) for weight in model.module.parameters()]
    facts = release(), triton.__version__, name, precision, kinds, weights, settings
    return hashlib.sha256(repr(facts).encode()).hexdigest()
