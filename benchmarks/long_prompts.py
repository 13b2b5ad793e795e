"""Whole calls of long prompts or many rows, which is where bfloat16 units favour plain decoding.

    python benchmarks/long_prompts.py

The prompts are random tokens and the answers are sampled, so that neither prefixes nor earlier text
help. Each figure is the median of three turns.
"""

import argparse
import itertools
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cpu import bfloat16
from hf_hybrid_spec.bench.methods import DEFAULT, PLAIN, Method
from hf_hybrid_spec.bench.timing import Case, measure

TURNS = 3
SEEDS = itertools.count()  # a case seeds PyTorch, so a repeated seed could repeat the next prompt


def speed_up(
    model: Any, generator: HybridCandidateGenerator, shape: tuple[int, int], tokens: int
) -> float:
    prompts = torch.randint(100, model.config.vocab_size // 2, shape).tolist()
    case = Case(next(SEEDS), "", prompts, tokens, temperature=1)
    whole = {"min_new_tokens": tokens}
    plain = measure(model, Method(PLAIN, arguments=whole), case)
    ours = measure(model, Method(DEFAULT, arguments=whole, generator=generator), case)
    return (plain.first_seconds + plain.decode_seconds) / (ours.first_seconds + ours.decode_seconds)


def part_of_model(generator: HybridCandidateGenerator) -> str:
    stats = generator.last_stats
    assert stats is not None
    if stats.runner != "fused":
        return "all"
    return "the prompt" if bfloat16.PROMPT_ADVICE in stats.advice else "nothing"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[60, 250, 1000])
    parser.add_argument("--new-tokens", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rows", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    generator = HybridCandidateGenerator()
    speed_up(model, generator, (1, 8), 8)
    print("| rows | prompt | new tokens | speed-up | the model itself ran |")
    print("|---:|---:|---:|---:|---|")
    sizes = arguments.rows, arguments.prompt_tokens, arguments.new_tokens
    for rows, length, tokens in itertools.product(*sizes):
        ratio = median(speed_up(model, generator, (rows, length), tokens) for _ in range(TURNS))
        print(f"| {rows} | {length} | {tokens} | {ratio:.2f} | {part_of_model(generator)} |")


if __name__ == "__main__":
    main()
