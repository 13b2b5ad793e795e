"""Whole calls that are mostly prefill, which is where bfloat16 units favour plain decoding.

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


def speed_up(model: Any, generator: HybridCandidateGenerator, length: int, tokens: int) -> float:
    prompts = torch.randint(100, model.config.vocab_size // 2, (1, length)).tolist()
    case = Case(next(SEEDS), "", prompts, tokens, temperature=1)
    whole = {"min_new_tokens": tokens}
    plain = measure(model, Method(PLAIN, arguments=whole), case)
    ours = measure(model, Method(DEFAULT, arguments=whole, generator=generator), case)
    return (plain.first_seconds + plain.decode_seconds) / (ours.first_seconds + ours.decode_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[60, 250, 1000])
    parser.add_argument("--new-tokens", type=int, nargs="+", default=[1, 8, 32])
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    generator = HybridCandidateGenerator()
    speed_up(model, generator, 8, 8)
    print("| prompt | new tokens | speed-up | the prompt was read by |\n|---:|---:|---:|---|")
    for length, tokens in itertools.product(arguments.prompt_tokens, arguments.new_tokens):
        ratio = median(speed_up(model, generator, length, tokens) for _ in range(TURNS))
        assert generator.last_stats is not None
        reader = (
            "the model" if bfloat16.PROMPT_ADVICE in generator.last_stats.advice else "our code"
        )
        print(f"| {length} | {tokens} | {ratio:.2f} | {reader} |", flush=True)


if __name__ == "__main__":
    main()
