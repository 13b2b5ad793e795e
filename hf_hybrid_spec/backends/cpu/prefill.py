"""Whether the fused decoder's float32 prefill would make a call slower than plain decoding.

The answer changes the rounding, so it depends on the processor and the call's sizes, and never on
a clock or on what a cache holds. The same call then gives the same tokens every time.
"""

import torch

from hf_hybrid_spec.backends.cpu import routes
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder

TOKENS_IN_A_STEP = 8  # of a prompt, that our kernel runs in the time of one plain step
SAVED_SHARE = 0.5  # of each plain step, that our decoding saves at least
ADVICE = (
    "The model's own forward ran the prompt in bfloat16, which this processor's matrix units do "
    "faster than our float32. The tokens can therefore differ from those of `model.float()`. "
    "To keep float32, raise `max_new_tokens`."
)


def would_lose(
    decoder: FusedDecoder,
    width: int,
    prompt_tokens: int,
    budget: int,
    autocast: torch.dtype | None = None,
) -> bool:
    weights = decoder.weights
    if (
        (autocast or weights.dtype) is not torch.bfloat16
        or weights.is_quantized
        or width < routes.MIN_WIDTH
    ):
        return False
    lost_steps = prompt_tokens / TOKENS_IN_A_STEP * (1 - 1 / routes.bfloat16_gain())
    return prompt_tokens >= routes.MIN_TOKENS and lost_steps > SAVED_SHARE * budget
