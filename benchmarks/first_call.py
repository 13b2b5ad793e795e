"""A script that starts, makes one call and ends; and a second process that starts warm.

    python benchmarks/first_call.py --model HuggingFaceTB/SmolLM3-3B
    python benchmarks/first_call.py --warm workloads/test/agent.jsonl

Run it with the Python of an environment that has the package installed. Every figure comes from a
new process, and the two scripts take turns. The model's files are in the page cache.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

TOKENS = 32
CHAT = [{"role": "user", "content": "Write a short story about a lighthouse keeper."}]


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def script(name: str, chat: list[Any], options: dict[str, Any] | None, calls: int) -> None:
    """What a user would write. Without `options` for a generator, it never imports the package."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, generator = AutoModelForCausalLM.from_pretrained(name), None
    inputs = AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )
    if options is not None:
        from hf_hybrid_spec import HybridCandidateGenerator, attach

        generator = attach(model, HybridCandidateGenerator(**options))
    for _ in range(calls):
        clock = Clock()
        model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, streamer=clock)
        start, _, *times = clock.times
        facts = {"prompt": inputs["input_ids"].shape[1], "first": times[0] - start}
        facts |= {"call": times[-1] - start, "step": median(b - a for a, b in pairwise(times))}
        if stats := generator and generator.last_stats:
            facts |= {"setup": stats.seconds["setup"], "passes": stats.target_passes}
        print(json.dumps(facts))


def run(name: str, chat: list[Any], options: Any, calls: int = 1) -> list[dict[str, float]]:
    """The facts of each call, with the seconds that the whole process took."""
    words = [sys.executable, __file__, "--script", json.dumps([name, chat, options, calls])]
    start, output = time.perf_counter(), subprocess.check_output(words, stderr=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    return [json.loads(line) | {"script": seconds} for line in output.splitlines()]


def compare_scripts(name: str, rounds: int) -> None:
    run(name, CHAT, {})  # fills the page cache
    pairs = [[run(name, CHAT, options)[0] for options in (None, {})] for _ in range(rounds)]
    plain, ours = (
        {key: median(facts[key] for facts in side) for key in side[0]}
        for side in zip(*pairs, strict=True)
    )
    for key in "script", "call":
        print(f"{name}, the whole {key}: plain {plain[key]:.2f} s, ours {ours[key]:.2f} s.")
    print(f"Set-up took {ours['setup']:.2f} s, or {ours['setup'] / plain['step']:.1f} plain steps.")


def compare_processes(name: str, prompts: Path) -> None:
    from hf_hybrid_spec.data.prompts import read_prompts

    chat = read_prompts([prompts], 1)[0].messages
    with tempfile.TemporaryDirectory() as folder:
        cold, again = run(name, chat, {"state_dir": folder}, calls=2)
    with tempfile.TemporaryDirectory() as folder:
        _, (warm,) = (run(name, chat, {"state_dir": folder}) for _ in range(2))
    print(f"| {name}, a prompt of {cold['prompt']} tokens | seconds to the first token | passes |")
    print("|---|---:|---:|")
    rows = {"a first process": cold, "its second call": again, "a second process": warm}
    for title, facts in rows.items():
        print(f"| {title} | {facts['first']:.2f} | {facts['passes']} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", nargs="+", default=["HuggingFaceTB/SmolLM2-360M-Instruct"])
    parser.add_argument("--rounds", type=int, default=3, help="of which the median is shown")
    parser.add_argument("--warm", type=Path, help="time `state_dir` on this file's first prompt")
    arguments = parser.parse_args()
    for name in arguments.model:
        if arguments.warm:
            compare_processes(name, arguments.warm)
        else:
            compare_scripts(name, arguments.rounds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--script"]:
        script(*json.loads(sys.argv[2]))
    else:
        main()
