"""What the 4-bit copy adds to the caches on new text, and what making it costs a call.

    python benchmarks/self_draft.py --prompts workloads/test/chat.jsonl

Each prompt gets three whole calls, with no history and no stored prefixes: one with the caches
alone, one that starts without the copy and so makes it, and one with the copy in place.
"""

import argparse
import time
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from contestants import generating
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cpu.copy_keeper import CopyKeeper
from hf_hybrid_spec.data.prompts import read_prompts
from hf_hybrid_spec.target.knowledge import knowledge_of

CACHES = ["suffix", "recycled"]


def timed(model: Any, prompt: list[int], budget: int, **options: Any) -> tuple[float, list[int]]:
    generator = HybridCandidateGenerator(history=False, prefix_cache=False, **options)
    start = time.perf_counter()
    answer = generating(model, sample=False, candidate_generator=generator)(prompt, budget)
    return time.perf_counter() - start, answer.tokens


def compare(model: Any, prompt: list[int], budget: int) -> tuple[float, float]:
    """The speeds over the caches alone, of the call that makes the copy and of one that has it."""
    alone, expected = timed(model, prompt, budget, sources=CACHES)
    knowledge_of(model).once(CopyKeeper, CopyKeeper).forget()
    making, tokens_while_making = timed(model, prompt, budget)
    timed(model, prompt[:8], 3, sources=["self"])  # makes the copy, if the answer was too short to
    in_place, tokens = timed(model, prompt, budget)
    if not expected == tokens_while_making == tokens:
        raise SystemExit("The copy has changed an answer.")
    return alone / making, alone / in_place


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True)
    parser.add_argument("--limit", type=int, default=8, help="prompts of each file")
    parser.add_argument("--max-new-tokens", type=int, default=160)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    options = {"add_generation_prompt": True, "enable_thinking": False}
    timed(model, tokenizer.encode("Name three rivers."), 24, sources=CACHES)
    print("| prompt | making the copy | with it in place |\n|---|---:|---:|")
    rows = []
    for prompt in read_prompts(arguments.prompts, arguments.limit):
        ids = tokenizer.apply_chat_template(prompt.messages, **options)["input_ids"]
        making, in_place = compare(model, ids, arguments.max_new_tokens)
        rows.append((making, in_place))
        print(f"| {prompt.id} | {making:.2f} | {in_place:.2f} |", flush=True)
    making, in_place = map(geometric_mean, zip(*rows, strict=True))
    print(f"| all | {making:.2f} | {in_place:.2f} |")


if __name__ == "__main__":
    main()
