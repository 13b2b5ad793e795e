"""`generate --prompts` on a mixed file, beside stock Transformers and another release of ours.

The first prompts of each file take turns in the mixed file. Every time includes loading the model,
and ours also starting Python.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from hf_hybrid_spec.data.prompts import Prompt, read_prompts
from hf_hybrid_spec.target.model import left_padded

ROWS, NEW_TOKENS = 8, 96


def ours(checkout: Path, name: str, prompts: list[Prompt]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text("".join(json.dumps({"messages": p.messages}) + "\n" for p in prompts))
        flags = "--model", name, "--prompts", source, "--output", output, "--device", "cpu"
        command = sys.executable, "-m", "hf_hybrid_spec", "generate", *flags, "--max-new-tokens"
        subprocess.run([*command, str(NEW_TOKENS)], cwd=checkout, check=True, capture_output=True)
        return [json.loads(line)["text"] for line in output.read_text().splitlines()]


def stock(continuous: bool, name: str, prompts: list[Prompt]) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    ids = [prompt.encode(tokenizer) for prompt in prompts]
    config = GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=tokenizer.eos_token_id)
    if continuous:  # unbounded, it would take most of the machine's memory
        limits = ContinuousBatchingConfig(max_memory_percent=0.2, max_batch_tokens=256)
        results = model.generate_batch(ids, config, limits)
        rows = [result.generated_tokens for result in results.values()]
    else:
        rows = []
        for start in range(0, len(ids), ROWS):
            inputs = left_padded(ids[start : start + ROWS], model.device)
            output = model.generate(**inputs, generation_config=config)
            rows += output[:, inputs["input_ids"].shape[1] :].tolist()
    return tokenizer.batch_decode(rows, skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True)
    parser.add_argument("--limit", type=int, default=8, help="prompts of each file")
    parser.add_argument("--other", type=Path, help="a checkout of another release")
    arguments = parser.parse_args()
    files = [read_prompts([path], arguments.limit) for path in arguments.prompts]
    prompts = [prompt for turn in zip(*files, strict=True) for prompt in turn]
    methods = {"generate --prompts": partial(ours, Path(__file__).parents[1])}
    methods |= {"the other release": partial(ours, arguments.other)} if arguments.other else {}
    methods |= {"generate()": partial(stock, False), "generate_batch()": partial(stock, True)}
    print("| method | seconds | answers equal to the first row's |")
    first = None
    for name, method in methods.items():
        start = time.perf_counter()
        texts = method(arguments.model, prompts)
        seconds, first = time.perf_counter() - start, first or texts
        equal = sum(a == b for a, b in zip(texts, first, strict=True))
        print(f"| {name} | {seconds:.0f} | {equal} of {len(prompts)} |", flush=True)


if __name__ == "__main__":
    main()
