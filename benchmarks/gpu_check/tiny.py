"""A random Llama whose tensors are too small to take any time, and prompts for it."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.generation import GenerateDecoderOnlyOutput

# The keyword under which this release of Transformers takes a KV cache.
CACHE = "cache" if hasattr(GenerateDecoderOnlyOutput, "cache") else "past_key_values"
VOCAB = 96


def build(num_hidden_layers: int = 2, vocab_size: int = VOCAB) -> Any:
    config = LlamaConfig(
        vocab_size=vocab_size,
        num_hidden_layers=num_hidden_layers,
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,  # large enough for the context to matter
        pad_token_id=0,
        eos_token_id=None,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).eval()


def prompts(length: int) -> dict[str, Tensor]:
    """A batch of one random prompt, as the inputs of `generate()`."""
    ids = torch.randint(2, VOCAB, (1, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
