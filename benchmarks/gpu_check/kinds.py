"""For several kinds of model: whether an answer depends on how it is run, and what a pass takes.

The weights are random, so near ties are far more common than in a trained model's text.
"""

import importlib.util
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_check.scripted import EIGHT_B
from hf_hybrid_spec import HybridCandidateGenerator, detach
from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.backends.table import choose_backend
from hf_hybrid_spec.policy.draft import Draft
from hf_hybrid_spec.target.model import CausalLM, left_padded

DENSE = "Llama 3.1 8B"
NF4 = "Llama 3.1 8B in NF4, 8 layers"
_QWEN3_5 = {"hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 248320, "head_dim": 256}
_QWEN3_5 |= {"num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 8}
_MIXTURE = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "head_dim": 128}
_MIXTURE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "num_hidden_layers": 8}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 1}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
_TINY_QWEN3_5 = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_TINY_QWEN3_5 |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_TINY_QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_TINY_MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Each one's type, its sizes, and what its tiny form has beside the common sizes.
KINDS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    DENSE: ("llama", EIGHT_B, {}),
    "Qwen3.5 9B, 8 layers": ("qwen3_5_text", _QWEN3_5, _TINY_QWEN3_5),
    "Qwen3 30B-A3B, 8 layers": ("qwen3_moe", _MIXTURE, _TINY_MIXTURE),
    NF4: ("llama", EIGHT_B | {"num_hidden_layers": 8}, {}),
}
_WIDTH = 32  # of the timed pass
_WRONG_EVERY = 5  # tokens, in the drafts that go astray


@dataclass
class Finding:
    answers: int
    equal: dict[str, int]  # by the way that they were run, how many are as each was alone
    seconds: dict[str, float]
    advice: list[str]


def available() -> list[str]:
    has_library = importlib.util.find_spec("bitsandbytes") is not None
    return [name for name in KINDS if has_library or name != NF4]


def quantize(model: Any) -> None:
    """Put the linear layers of its decoder layers into NF4, as QLoRA has them."""
    import bitsandbytes as bnb

    for parent in list(model.model.layers.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear:
                sizes = layer.in_features, layer.out_features
                packed = bnb.nn.Linear4bit(*sizes, False, model.dtype, device="meta")
                weight = bnb.nn.Params4bit(
                    layer.weight.data, False, quant_type="nf4", module=packed
                )
                packed.weight = weight.to(model.device)
                packed.support_avx512bf16_for_cpu = False  # which would repack it
                setattr(parent, name, packed.eval())


@torch.no_grad()
def build(name: str, tiny: bool) -> Any:
    kind, sizes, tiny_sizes = KINDS[name]
    sizes = _TINY | tiny_sizes if tiny else sizes
    config = AutoConfig.for_model(kind, **sizes, eos_token_id=None, pad_token_id=0)
    torch.manual_seed(0)
    with torch.device("cpu" if tiny else "cuda"):
        dtype = torch.float16 if tiny else torch.bfloat16
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    if name == NF4:
        quantize(model)
    return model


@torch.no_grad()
def examine(name: str, tiny: bool) -> Finding:
    model = build(name, tiny)
    pick, (count, length, tokens) = random.Random(0), (2, 4, 4) if tiny else (8, 300, 32)
    prompts = [pick.choices(range(3, 60), k=length + row) for row in range(count)]
    equal, advice = _equal_answers(model, prompts, tokens)
    seconds = _seconds(model, pick.choices(range(3, 60), k=20 if tiny else 2000), 1 if tiny else 7)
    detach(model)
    return Finding(count, equal, seconds, advice)


def _equal_answers(
    model: Any, prompts: list[list[int]], tokens: int
) -> tuple[dict[str, int], list[str]]:
    def answers(generator: Any, rows: int) -> list[list[int]]:
        results = []
        for first in range(0, len(prompts), rows):
            inputs = left_padded(prompts[first : first + rows], model.device)
            ids = model.generate(**inputs, max_new_tokens=tokens, candidate_generator=generator)
            results += ids[:, -tokens:].tolist()
        return results

    def count(results: list[list[int]], expected: list[list[int]]) -> int:
        return sum(left == right for left, right in zip(results, expected, strict=True))

    first, primed = HybridCandidateGenerator(), HybridCandidateGenerator()
    alone = answers(first, 1)
    if first.last_stats.runner != "graphs":
        raise RuntimeError(f"Our passes were no graphs: {first.last_stats.advice}")
    for prompt, answer in zip(prompts, alone, strict=True):
        astray = [0 if (n + 1) % _WRONG_EVERY == 0 else token for n, token in enumerate(answer)]
        primed.history.warm([prompt + astray])
    equal = {
        "with other drafts": count(answers(primed, 1), alone),
        "in a batch": count(answers(HybridCandidateGenerator(), len(prompts)), alone),
        "in another run, from prefixes": count(answers(first, 1), alone),
        "plain, in a batch": count(answers(None, len(prompts)), answers(None, 1)),
    }
    return equal, first.total_stats.advice


def _seconds(model: Any, prompt: list[int], rounds: int) -> dict[str, float]:
    def timed(work: Callable[[], torch.Tensor]) -> float:
        times = []
        for _ in range(rounds):
            start = time.perf_counter()
            work().flatten()[0].item()
            times.append(time.perf_counter() - start)
        return median(times)

    def prefill() -> torch.Tensor:
        runner.release(0)
        return runner.prefill({0: prompt}).logits

    embedding = model.get_input_embeddings().weight
    weight_bytes = sum(weight.nbytes for weight in model.parameters()) - embedding.nbytes
    with ExitStack() as stack:
        runner = choose_backend(model, Needs(fast=True), stack).new_runner()
        return {
            "reading all weights": timed(embedding.sum) * weight_bytes / embedding.nbytes,
            f"a prompt of {len(prompt)}": timed(prefill),
            "plain's": timed(lambda: CausalLM(model).prefill({0: prompt})[0].logits),
            f"then a pass of {_WIDTH}": timed(
                lambda: runner.forward({0: Draft.chain(prompt[:_WIDTH])}).logits
            ),
        }
