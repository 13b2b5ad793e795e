"""8 prompts with 8 samples each, at temperature 1, beside Transformers' continuous batching.

The model is random, so there is next to nothing to draft. This times the runner, the sharing of
prompts and the sampling.
"""

import random
import time
from collections.abc import Callable

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks.gpu_check import kinds
from hf_hybrid_spec import HybridCandidateGenerator, detach
from hf_hybrid_spec.target.model import left_padded


def tokens_a_second(tiny: bool) -> dict[str, float]:
    """Of each method's second call, as a trainer makes many."""
    model, pick = kinds.build(kinds.DENSE, tiny), random.Random(0)
    count, samples, length, tokens = (2, 2, 6, 3) if tiny else (8, 8, 150, 64)
    config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=tokens, pad_token_id=0)
    generator = HybridCandidateGenerator()

    def padded(rows: list[list[int]], candidate: HybridCandidateGenerator | None) -> int:
        inputs = left_padded(rows, model.device)
        output = model.generate(**inputs, generation_config=config, candidate_generator=candidate)
        return output[:, length:].cpu().numel()

    def continuous(rows: list[list[int]]) -> int:
        limits = ContinuousBatchingConfig(max_memory_percent=0.3)
        if tiny:
            limits = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
        results = model.generate_batch(rows, config, limits, progress_bar=False)
        return sum(len(result.generated_tokens) for result in results.values())

    methods: dict[str, Callable[[list[list[int]]], int]] = {
        "ours": lambda rows: padded(rows, generator),
        "eager plain": lambda rows: padded(rows, None),
        "continuous batching": continuous,
    }
    rates = {}
    for name, method in methods.items():
        for _ in range(2):
            prompts = [pick.choices(range(3, 60), k=length) for _ in range(count)]
            rows = [prompt for prompt in prompts for _ in range(samples)]
            start = time.perf_counter()
            written = method(rows)
            rates[name] = written / (time.perf_counter() - start)
            if written != len(rows) * tokens:
                raise RuntimeError(f"{name} wrote {written} tokens, not {len(rows) * tokens}.")
        detach(model)
        torch.cuda.empty_cache()
    return rates
