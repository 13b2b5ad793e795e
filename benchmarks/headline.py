"""What a new user gets: whole calls, the default dtype, and no history at the start.

    python benchmarks/headline.py --prompts workloads/test/*.jsonl

The methods take turns on each prompt, after one short warm-up, and keep what they learn. Speed is
by the token, since outputs that differ also differ in length. It is given over the first method's.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
import transformers
from contestants import Answer, Method, generating, ours, serving

from hf_hybrid_spec.data.prompts import read_prompts

PLAIN, OURS = "plain `generate()`", "ours"
load = transformers.AutoModelForCausalLM.from_pretrained
Entrants = Callable[[argparse.Namespace, ExitStack], dict[str, Method]]


class Call(NamedTuple):
    workload: str
    prompt: list[int]
    answer: Answer
    seconds: float

    def pace(self) -> float:
        return len(self.answer.tokens) / self.seconds

    def decoding_pace(self) -> float:
        return len(self.answer.tokens) / (self.seconds - (self.answer.prefill or 0))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--prompts", type=Path, nargs="+", required=True)
    add("--limit", type=int, default=6, help="prompts of each file")
    add("--max-new-tokens", type=int, default=96)
    add("--lookup", type=int, nargs="*", default=[10], help="prompt lookup's draft lengths")
    add("--no-stock", action="store_true", help="leave out plain decoding and prompt lookup")
    add("--float32", action="store_true", help="add plain decoding in float32")
    add("--sample", action="store_true", help="with the checkpoint's own settings")
    add("--server", action="append", default=[], metavar="NAME=COMMAND", help="of llama.cpp")
    add("--release", action="append", default=[], metavar="NAME=FOLDER", help="another checkout")
    arguments = parser.parse_args()
    if arguments.sample and arguments.server:
        parser.error("the servers decode greedily, so leave out --server or --sample")
    return arguments


def contestants(arguments: argparse.Namespace, stack: ExitStack) -> dict[str, Method]:
    methods, sample = {}, arguments.sample
    if not arguments.no_stock:
        methods[PLAIN] = generating(model := load(arguments.model), sample)
        for length in arguments.lookup:
            lookup = generating(model, sample, prompt_lookup_num_tokens=length)
            methods[f"prompt lookup of {length}"] = lookup
    if arguments.float32:
        methods[f"{PLAIN} in float32"] = generating(load(arguments.model, dtype="float32"), sample)
    for name, _, command in (server.partition("=") for server in arguments.server):
        methods[name] = serving(command, stack)
    checkouts = dict(release.split("=", 1) for release in arguments.release)
    for name, folder in (checkouts | {OURS: str(Path(__file__).parents[1])}).items():
        methods[name] = ours(arguments.model, sample, folder, stack)
    return methods


def race(arguments: argparse.Namespace, entrants: Entrants = contestants) -> dict[str, list[Call]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)

    def encode(messages: list[dict[str, str]]) -> list[int]:
        options = {"add_generation_prompt": True, "enable_thinking": False}
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]

    calls = defaultdict[str, list[Call]](list)
    with ExitStack() as stack:
        methods = entrants(arguments, stack)
        for run in methods.values():
            run(encode([{"role": "user", "content": "Name three rivers."}]), 24)
        for prompt in read_prompts(arguments.prompts, arguments.limit):
            for name, run in methods.items():
                ids, start = encode(prompt.messages), time.perf_counter()
                answer = run(ids, arguments.max_new_tokens)
                calls[name].append(Call(prompt.workload, ids, answer, time.perf_counter() - start))
    return calls


@torch.no_grad()
def count_exact(model_name: str, calls: dict[str, list[Call]]) -> dict[str, int]:
    """How many outputs have, at every place, the token that the model picks in float32.

    One pass of its own forward over our output finds that text, where ours is right.
    """
    model, counts = load(model_name, dtype="float32"), dict.fromkeys(calls, 0)
    for index, call in enumerate(calls[OURS]):
        exact, ids = call.answer.tokens, torch.tensor([call.prompt + call.answer.tokens[:-1]])
        if model(ids, logits_to_keep=len(exact)).logits[0].argmax(1).tolist() != exact:
            exact = generating(model, sample=False)(call.prompt, len(exact)).tokens
        for name, method_calls in calls.items():
            counts[name] += method_calls[index].answer.tokens == exact
    return counts


def loops(tokens: list[int]) -> bool:
    """Whether the text ends by repeating itself, which flatters any cache."""
    return any(
        tokens[-max(period, 16) :] == tokens[-max(period, 16) - period : -period]
        for period in range(1, len(tokens) // 2)
    )


def show(
    title: str, calls: dict[str, list[Call]], pace: Callable[[Call], float], last: dict[str, str]
) -> None:
    """A table of ratios. `last` has its last column: by method, and the heading under ""."""
    first = next(iter(calls.values()))
    workloads = list(dict.fromkeys(call.workload for call in first))
    print(f"\n| {title} |", " | ".join([*workloads, "all", last[""]]), "|")
    print("|---" + "|---:" * (len(workloads) + 2) + "|")
    for name, method_calls in calls.items():
        ratios = defaultdict(list)
        for call, base in zip(method_calls, first, strict=True):
            ratios[call.workload].append(pace(call) / pace(base))
        means = list(map(geometric_mean, ratios.values()))
        cells = " | ".join(f"{mean:.2f}" for mean in (*means, geometric_mean(means)))
        print(f"| {name} | {cells} | {last[name]} |")


def main() -> None:
    arguments = parse()
    transformers.logging.set_verbosity_error()
    calls = race(arguments)
    outputs = {
        name: [call.answer.tokens for call in method_calls] for name, method_calls in calls.items()
    }
    if arguments.sample:
        heading = "equal to ours"
        counts = {
            name: sum(map(list.__eq__, texts, outputs[OURS])) for name, texts in outputs.items()
        }
    else:
        heading, counts = "equal to float32", count_exact(arguments.model, calls)
    equal = {name: f"{count} of {len(calls[OURS])}" for name, count in counts.items()}
    show("whole call", calls, Call.pace, {"": heading} | equal)
    timed = {
        name: method_calls
        for name, method_calls in calls.items()
        if method_calls[0].answer.prefill is not None
    }
    speeds = {
        name: f"{geometric_mean(map(Call.decoding_pace, method_calls)):.1f}"
        for name, method_calls in timed.items()
    }
    show("decoding", timed, Call.decoding_pace, {"": "tokens a second"} | speeds)
    print(f"\n{sum(map(loops, outputs[OURS]))} of our outputs end in a loop.")
    for name, method_calls in timed.items():
        prefill = sum(call.answer.prefill or 0 for call in method_calls)
        seconds = sum(call.seconds for call in method_calls)
        memory = method_calls[-1].answer.memory
        print(
            f"{name}: {prefill:.0f} of {seconds:.0f} s went to prompts."
            + (f" Peak memory was {memory:.2f} of the weights' size." if memory else "")
        )


if __name__ == "__main__":
    main()
