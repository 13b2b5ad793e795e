"""`hf-hybrid-spec serve` beside llama-server: throughput, a short request's wait, and schemas.

    python benchmarks/serving.py --prompts workloads/test/*.jsonl --server "NAME=COMMAND"

For each number of clients the servers start afresh, with as many slots, and take turns on the same
shuffled prompts. A server is paused while another runs. COMMAND is given `-np` and an address.
"""

import argparse
import json
import os
import random
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import jsonschema
import openai
from contestants import HOST

from hf_hybrid_spec.data.prompts import Prompt, read_prompts

OURS, TURNS, TRIALS = "hf-hybrid-spec", 3, 7
TEXT = {"type": "string", "maxLength": 60}
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": TEXT,
        "keywords": {"type": "array", "items": TEXT, "minItems": 1, "maxItems": 3},
        "difficulty": {"type": "integer", "minimum": 1, "maximum": 5},
        "kind": {"enum": ["code", "question", "other"]},
    },
    "required": ["topic", "keywords", "difficulty", "kind"],
    "additionalProperties": False,
}


class Server:
    def __init__(self, command: list[str], model: str, stack: ExitStack) -> None:
        with socket.create_server((HOST, 0)) as unused:
            port = unused.getsockname()[1]
        quiet: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        quiet["env"] = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        self._process = subprocess.Popen([*command, "--host", HOST, "--port", str(port)], **quiet)
        stack.callback(self._process.kill)
        url, self._model = f"http://{HOST}:{port}/v1", model
        self._client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        while self._process.poll() is None:
            with suppress(openai.APIError), self.running():
                time.sleep(1)
                self.ask(Prompt.from_text("Name three rivers."), 24)
                return
        raise SystemExit(f"The server has ended: {command}")

    @contextmanager
    def running(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGCONT)
        yield
        self._process.send_signal(signal.SIGSTOP)

    def ask(self, prompt: Prompt, budget: int, **options: Any) -> Any:
        options |= {"messages": prompt.messages, "max_tokens": budget, "temperature": 0}
        return self._client.chat.completions.create(model=self._model, **options)

    def seconds(self, prompt: Prompt, budget: int) -> float:
        start = time.perf_counter()
        self.ask(prompt, budget)
        return time.perf_counter() - start


def started(arguments: argparse.Namespace, slots: int, stack: ExitStack) -> dict[str, Server]:
    ours = [sys.executable, "-m", "hf_hybrid_spec", "serve", "--model", arguments.model]
    commands = {OURS: [*ours, "--parallel", str(slots)]}
    for name, _, command in (server.partition("=") for server in arguments.server):
        commands[name] = [*shlex.split(command), "-np", str(slots)]
    return {name: Server(command, arguments.model, stack) for name, command in commands.items()}


def throughput(servers: dict[str, Server], prompts: list[Prompt], clients: int, budget: int) -> str:
    tokens, seconds = dict.fromkeys(servers, 0), dict.fromkeys(servers, 0.0)
    for turn in range(TURNS):
        for name, server in servers.items():
            with server.running(), ThreadPoolExecutor(clients) as pool:
                start, share = time.perf_counter(), prompts[turn::TURNS]
                replies = [*pool.map(server.ask, share, [budget] * len(share))]
                seconds[name] += time.perf_counter() - start
            tokens[name] += sum(reply.usage.completion_tokens for reply in replies)
    return ", ".join(f"{name} {tokens[name] / seconds[name]:.1f}" for name in servers)


def wait_behind(server: Server, long: list[Prompt], phase: str) -> str:
    """How many times as long a request for 4 tokens takes during a long one, as it does alone."""
    ratios = []
    for trial in range(TRIALS):
        alone, short = (
            Prompt.from_text(f"Name {trial + 2} {animals}.") for animals in ("cats", "dogs")
        )
        seconds, text = server.seconds(alone, 4), "Write a long story about the sea."
        if phase == "prefill":
            text = "\n\n".join(prompt.messages[-1]["content"] for prompt in long)[:8000]
        prompt = Prompt.from_text(f"{trial}. {text}")  # whose start no cache has
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(server.ask, prompt, 1 if phase == "prefill" else 150)
            time.sleep(0.6 + 0.13 * trial)
            ratios.append(server.seconds(short, 4) / seconds)
            other.result()
    return f"{statistics.median(ratios):.1f} (at most {max(ratios):.1f})"


def validity(server: Server, prompts: list[Prompt]) -> str:
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA, "strict": True}}
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda prompt: server.ask(prompt, 200, response_format=format), prompts)
        choices = [choice for reply in replies for choice in reply.choices]
    ended = [choice for choice in choices if choice.finish_reason == "stop"]
    check = jsonschema.Draft202012Validator(SCHEMA).is_valid
    valid = sum(check(json.loads(choice.message.content)) for choice in ended)
    return f"of {len(prompts)} answers, {len(ended)} ended within the limit, and {valid} are valid"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--prompts", type=Path, nargs="+", required=True)
    add("--limit", type=int, default=6, help="prompts of each file")
    add("--max-new-tokens", type=int, default=96)
    add("--clients", type=int, nargs="*", default=[1, 4, 8])
    add("--server", action="append", default=[], metavar="NAME=COMMAND")
    arguments = parser.parse_args()
    prompts = read_prompts(arguments.prompts, arguments.limit)
    random.Random(0).shuffle(prompts)
    for clients in arguments.clients:
        with ExitStack() as stack:
            servers = started(arguments, clients, stack)
            rates = throughput(servers, prompts, clients, arguments.max_new_tokens)
        print(f"Tokens a second with {clients} clients: {rates}.", flush=True)
    arguments.server = []
    with ExitStack() as stack, (server := started(arguments, 8, stack)[OURS]).running():
        for phase in "prefill", "answer":
            print(f"During a long {phase}: {wait_behind(server, prompts, phase)}.", flush=True)
        print(f"With a schema, {validity(server, prompts[:24])}.")


if __name__ == "__main__":
    main()
