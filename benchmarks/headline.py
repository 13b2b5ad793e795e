"""What a new user gets: whole calls, the default dtype, and no history at the start.

    python benchmarks/headline.py --prompts workloads/test/*.jsonl

The methods take turns on each prompt, after one short warm-up, and keep what they learn. Speed is
by the token, since outputs that differ also differ in length. `--server NAME=COMMAND` adds a
llama.cpp server, which is started on the loopback and paused while the others run.
"""

import argparse
import json
import shlex
import signal
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import transformers

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.data.prompts import read_prompts

Method = Callable[[list[int], int], list[int]]  # from a prompt and a budget, the new tokens
PLAIN, EXACT = "plain `generate()`", "plain, in float32"
HOST = "127.0.0.1"


def generating(model: Any, **options: Any) -> Method:
    def run(prompt: list[int], budget: int) -> list[int]:
        ids = torch.tensor([prompt])
        greedy = {"attention_mask": torch.ones_like(ids), "do_sample": False}
        output = model.generate(ids, **greedy, **options, max_new_tokens=budget)
        return output[0, len(prompt) :].tolist()

    return run


def serving(command: str, stack: ExitStack) -> Method:
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    words = [*shlex.split(command), "--host", HOST, "--port", str(port)]
    server = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    stack.callback(server.kill)

    def run(prompt: list[int], budget: int) -> list[int]:
        server.send_signal(signal.SIGCONT)
        request = {"prompt": prompt, "n_predict": budget, "temperature": 0, "return_tokens": True}
        connection = HTTPConnection(HOST, port)
        connection.request("POST", "/completion", json.dumps(request))
        tokens = json.load(connection.getresponse())["tokens"]
        server.send_signal(signal.SIGSTOP)
        return tokens

    while server.poll() is None:
        try:
            run([1], 1)
            return run
        except (OSError, KeyError):  # it is not listening yet, or still loading
            time.sleep(0.5)
    raise SystemExit(f"The server has ended: {command}")


def loops(tokens: list[int]) -> bool:
    """Whether the text ends by repeating itself, which flatters any cache."""
    return any(
        tokens[-max(period, 16) :] == tokens[-max(period, 16) - period : -period]
        for period in range(1, len(tokens) // 2)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True)
    parser.add_argument("--limit", type=int, default=6, help="prompts of each file")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--lookup", type=int, nargs="*", default=[10], help="its draft lengths")
    parser.add_argument("--server", action="append", default=[], metavar="NAME=COMMAND")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(arguments.model)

    def encode(messages: list[Any]) -> list[int]:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    methods = {PLAIN: generating(model), EXACT: generating(load(arguments.model, dtype="float32"))}
    for length in arguments.lookup:
        methods[f"prompt lookup of {length}"] = generating(model, prompt_lookup_num_tokens=length)
    methods["ours"] = generating(model, candidate_generator=HybridCandidateGenerator())
    speeds = defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
    equal, looping = defaultdict[str, int](int), []
    with ExitStack() as stack:
        for name, _, command in (server.partition("=") for server in arguments.server):
            methods[name] = serving(command, stack)
        for run in methods.values():
            run(encode([{"role": "user", "content": "Name three rivers."}]), 24)
        for prompt in read_prompts(arguments.prompts, arguments.limit):
            ids, outputs, paces = encode(prompt.messages), {}, {}
            for name, run in methods.items():
                start = time.perf_counter()
                outputs[name] = run(ids, arguments.max_new_tokens)
                paces[name] = len(outputs[name]) / (time.perf_counter() - start)
            for name in methods:
                speeds[name][prompt.workload].append(paces[name] / paces[PLAIN])
                equal[name] += outputs[name] == outputs[EXACT]
            looping.append(loops(outputs[EXACT]))

    workloads = list(speeds[PLAIN])
    print("|", *(f"| {name}" for name in workloads), "| all | equal to plain float32 |")
    print("|---" + "|---:" * (len(workloads) + 2) + "|")
    for name, by_workload in speeds.items():
        means = list(map(geometric_mean, by_workload.values()))
        cells = " | ".join(f"{mean:.2f}" for mean in (*means, geometric_mean(means)))
        print(f"| {name} | {cells} | {equal[name]} of {len(looping)} |")
    print(f"\n{sum(looping)} of the float32 outputs end in a loop.")


if __name__ == "__main__":
    main()
