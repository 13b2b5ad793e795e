"""Whole requests to `hf-hybrid-spec serve` and to `transformers serve`, which take turns."""

import argparse
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean

import openai

from hf_hybrid_spec.data.prompts import Prompt, read_prompts

NEW_TOKENS = 96


@contextmanager
def started(program: str, *arguments: str) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --device cpu".split()
    process = subprocess.Popen(
        [Path(sys.executable).with_name(program), "serve", *arguments, *flags],
        env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        while not is_listening(port):
            if process.poll() is not None:
                sys.exit(f"`{program} serve` did not start.")
            time.sleep(0.2)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    finally:
        process.terminate()
        process.wait()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def ask(client: openai.OpenAI, model: str, prompt: Prompt, budget: int) -> tuple[float, str]:
    start = time.perf_counter()
    options = {"messages": prompt.messages, "max_tokens": prompt.budget(budget), "temperature": 0}
    reply = client.chat.completions.create(model=model, **options)
    return time.perf_counter() - start, reply.choices[0].message.content


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True)
    parser.add_argument("--limit", type=int, default=6)
    arguments = parser.parse_args()
    model = arguments.model
    with ExitStack() as stack:
        commands = ("transformers", model), ("hf-hybrid-spec", "--model", model)
        clients = [stack.enter_context(started(*command)) for command in commands]
        for client in clients:
            ask(client, model, Prompt.from_text("Why is the sky blue?"), 16)
        print("| prompts | stock, s | ours, s | times stock | least | most | equal |")
        for path in arguments.prompts:
            prompts = read_prompts([path], arguments.limit)
            pairs = [[ask(own, model, prompt, NEW_TOKENS) for own in clients] for prompt in prompts]
            ratios = [stock[0] / ours[0] for stock, ours in pairs]
            seconds = [sum(pair[side][0] for pair in pairs) for side in (0, 1)]
            figures = *seconds, geometric_mean(ratios), min(ratios), max(ratios)
            equal = f"{sum(stock[1] == ours[1] for stock, ours in pairs)} of {len(pairs)}"
            print("|", " | ".join([path.stem, *(f"{x:.1f}" for x in figures), equal]), "|")


if __name__ == "__main__":
    main()
