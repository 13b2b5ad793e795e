"""What the model's own bfloat16 forward should run, where our float32 would make a call lose.

The answer changes the rounding, so it depends on the processor and the call, and never on a clock
or on what a cache holds. Times are counted in tokens: what our matmuls take for one of a prompt's.
"""

import math
from enum import Enum

import torch

from hf_hybrid_spec.backends.cpu import routes
from hf_hybrid_spec.backends.cpu.kernels.structs import OpKind
from hf_hybrid_spec.backends.cpu.weights import Weights
from hf_hybrid_spec.backends.obstacles import obstacle_to_reuse
from hf_hybrid_spec.backends.use import ModelUse
from hf_hybrid_spec.backends.windows import layer_windows
from hf_hybrid_spec.prefixes.prefix import unshared_tokens
from hf_hybrid_spec.target.trainers import autocast_dtype

SAVED_IN_A_STEP = 4  # at least, by our decoding of a few rows
STEP_OVERHEAD = 20  # of a plain step, beside its rows' matmuls and attention
CACHED_NUMBER = 64  # weights that we multiply while a plain step copies and reads a cached number
PROMPT_ADVICE = (
    "The model's own forward ran the prompt in bfloat16, which this processor's matrix units do "
    "faster than our float32. The tokens can therefore differ from those of `model.float()`. "
    "To keep float32, raise `max_new_tokens`."
)
TOO_WIDE = (
    "this processor's matrix units run so many rows faster in bfloat16; to get the tokens of "
    "`model.float()`, pass fewer rows at a time"
)


class ModelsPart(Enum):
    NOTHING = "nothing"
    PROMPTS = "prompts"
    ALL = "all"


def models_part(use: ModelUse, weights: Weights) -> ModelsPart:
    """The least that the model must run itself, for the call to be as fast as plain decoding."""
    prompts, gain = use.prompts, routes.bfloat16_gain()
    if prompts is None or gain == 1 or not _is_plain_bfloat16(use, weights):
        return ModelsPart.NOTHING
    saved_in_a_step = _saved_in_a_step(use, weights, prompts.mask)
    lost_in_prefill = 0.0
    if use.is_text and prompts.mask.sum() >= routes.MIN_TOKENS:
        lost_in_prefill = _tokens_we_read(use, prompts.rows()) - prompts.mask.numel() / gain
    if lost_in_prefill <= saved_in_a_step * use.needs.budget:
        return ModelsPart.NOTHING
    return ModelsPart.PROMPTS if saved_in_a_step >= 0 else ModelsPart.ALL


def _is_plain_bfloat16(use: ModelUse, weights: Weights) -> bool:
    """Whether plain decoding would multiply in bfloat16, by matrices that keep the units busy."""
    dtype = autocast_dtype(use.model.module) or weights.dtype
    is_wide = use.model.width >= routes.MIN_WIDTH
    return dtype is torch.bfloat16 and is_wide and not weights.is_quantized


def _tokens_we_read(use: ModelUse, rows: list[list[int]]) -> int:
    if use.needs.shares_prefixes and obstacle_to_reuse(use) is None:
        return unshared_tokens(rows)
    return sum(map(len, rows))


def _saved_in_a_step(use: ModelUse, weights: Weights, mask: torch.Tensor) -> float:
    """It is negative for a batch so wide that arithmetic outweighs what plain decoding wastes.

    Plain decoding wastes far more on experts and recurrent layers, and on casts under autocast.
    """
    is_simple = not use.sparsity.share and layer_windows(use.model) is not None
    if not is_simple or weights.dtype is not torch.bfloat16:
        return SAVED_IN_A_STEP
    rows, columns = mask.shape
    multiplied = sum(op.matrix.size for op in weights.ops() if op.kind is OpKind.MATMUL)
    cached = sum(
        parts * shape.size * min(columns, shape.history or math.inf)
        for shape, parts in weights.layout.parts.items()
    )
    plain_row = 1 / routes.bfloat16_gain() + CACHED_NUMBER * cached / multiplied
    return min(SAVED_IN_A_STEP, STEP_OVERHEAD - rows * (1 - plain_row))
