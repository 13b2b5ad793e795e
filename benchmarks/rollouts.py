"""Several samples of each prompt at temperature 1, as GRPO makes them, beside plain `generate()`.

With `--grpo`, which needs TRL, the calls are those of a real trainer with LoRA, which is stopped
once they are timed. With `--siblings`, it counts what drafting among a group's rows adds.
"""

import argparse
import tempfile
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_spec import History, HybridCandidateGenerator
from hf_hybrid_spec.data.prompts import read_prompts
from hf_hybrid_spec.policy.sources.siblings import Sibling

WIDE_PASSES = {1: 1.0, 128: 1.3, 512: 4.0}  # made up, in the shape of a GPU's costs


class Timed(Exception):
    """Ends the trainer's step."""


def compare(generate: Any, call: dict[str, Any]) -> str:
    """Whole calls, by the column. Ours is a new generator's first."""
    generator, rates = HybridCandidateGenerator(), []
    for candidate in None, generator:
        torch.manual_seed(0)
        start = time.perf_counter()
        output = generate(**call, candidate_generator=candidate)
        columns = output.shape[1] - call["input_ids"].shape[1]
        rates.append(columns / (time.perf_counter() - start))
    stats = generator.last_stats
    assert stats is not None
    phases = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in stats.seconds.items())
    return (
        f"{rates[1] / rates[0]:.2f} times plain, as {stats.runner}; {stats.accepted.total()} of "
        f"{stats.new_tokens} tokens drafted, {stats.reused_tokens} reused; {phases}"
    )


def in_grpo(model: Any, tokenizer: Any, chats: list[Any], arguments: argparse.Namespace) -> str:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def timed(**call: Any) -> None:
        results.append(compare(generate, call))
        raise Timed

    results: list[str] = []
    with tempfile.TemporaryDirectory() as folder, suppress(Timed):
        config = GRPOConfig(
            folder,
            bf16=False,
            report_to="none",
            per_device_train_batch_size=len(chats) * arguments.samples,
            num_generations=arguments.samples,
            max_completion_length=arguments.max_new_tokens,
        )
        trainer = GRPOTrainer(
            model,
            lambda completions, **_: [0.0] * len(completions),
            config,
            Dataset.from_list([{"prompt": chat} for chat in chats]),
            processing_class=tokenizer,
            peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        generate, trainer.model.generate = trainer.model.generate, timed
        trainer.train()
    return results[0]


def of_siblings(model: Any, call: dict[str, Any]) -> str:
    """The same samples three times, under a fixed cost, so nothing here depends on a clock."""
    results = []
    for name, has_history, context in (
        ("each row for itself", False, nullcontext()),
        ("sharing recycled tokens", True, mock.patch.object(Sibling, "hints", lambda *_: [])),
        ("copying too", True, nullcontext()),
    ):
        history = History() if has_history else False
        sources = ["suffix", "recycled"]
        generator = HybridCandidateGenerator(sources=sources, cost=WIDE_PASSES, history=history)
        torch.manual_seed(0)
        with context:
            model.generate(**call, candidate_generator=generator)
        stats = generator.last_stats
        assert stats is not None
        tokens = stats.new_tokens / (stats.new_tokens - stats.accepted.total())
        results.append(f"{name}, {tokens:.3f} tokens a row and pass")
    return "; ".join(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", required=True)
    add("--prompts", type=Path, required=True)
    for flag, default in {"--limit": 8, "--samples": 8, "--max-new-tokens": 64}.items():
        add(flag, type=int, default=default)
    add("--dtype", default="float32")
    add("--grpo", action="store_true")
    add("--siblings", action="store_true")
    arguments = parser.parse_args()
    chats = [prompt.messages for prompt in read_prompts([arguments.prompts], arguments.limit)]
    for name in arguments.model:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(name, dtype=arguments.dtype)
        rows = [chat for chat in chats for _ in range(arguments.samples)]
        options = {"add_generation_prompt": True, "return_tensors": "pt", "padding": True}
        call = {**tokenizer.apply_chat_template(rows, **options), "do_sample": True, "top_k": 0}
        call |= {"temperature": 1.0, "top_p": 1.0, "max_new_tokens": arguments.max_new_tokens}
        if arguments.grpo:
            result = in_grpo(model, tokenizer, chats, arguments)
        else:
            result = (
                of_siblings(model, call) if arguments.siblings else compare(model.generate, call)
            )
        print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
