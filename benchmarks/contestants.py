"""The methods that headline.py races. Run as a script, it is the process of one of ours."""

import json
import os
import resource
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from http.client import HTTPConnection
from typing import Any, NamedTuple

import torch
import transformers

from hf_hybrid_spec import HybridCandidateGenerator

HOST = "127.0.0.1"


class Answer(NamedTuple):
    tokens: list[int]
    prefill: float | None = None  # seconds, if the method tells
    memory: float | None = None  # the peak so far beyond the libraries', over the weights' size


Method = Callable[[list[int], Any], Answer]  # from a prompt, and a budget or a scripted answer


def scripted(text: list[int]) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """A logits processor under which a model does all its work, and then follows this text."""

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores.index_fill(1, torch.tensor(text[ids.shape[1]]), 1e4)

    return force


def generating(model: Any, sample: bool, **options: Any) -> Method:
    """With `sample` it takes the checkpoint's own settings, and the same seed for every call."""

    def run(prompt: list[int], budget: int | list[int]) -> Answer:
        ids = torch.tensor([prompt])
        torch.manual_seed(0)
        settings = {"attention_mask": torch.ones_like(ids), "do_sample": sample, **options}
        if isinstance(budget, list):  # it is the scripted answer
            settings["logits_processor"] = [scripted(prompt + budget)]
            budget = len(budget)
        output = model.generate(ids, **settings, max_new_tokens=budget)
        return Answer(output[0, len(prompt) :].tolist())

    return run


def ours(model: str, sample: bool, checkout: str, stack: ExitStack, **options: Any) -> Method:
    """A generator of the package in this folder, in a process of its own."""
    return in_process([__file__, model, json.dumps([sample, options])], checkout, stack)


def in_process(script: list[str], checkout: str, stack: ExitStack) -> Method:
    """The script reads a line of JSON for each call, and writes its `Answer` as another."""
    worker = subprocess.Popen(
        [sys.executable, *script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": checkout},
    )
    stack.callback(worker.kill)

    def run(prompt: list[int], budget: int | list[int]) -> Answer:
        assert worker.stdin and worker.stdout
        print(json.dumps([prompt, budget]), file=worker.stdin, flush=True)
        return Answer(*json.loads(worker.stdout.readline()))

    return run


def serving(command: str, stack: ExitStack) -> Method:
    """A llama.cpp server, on the loopback. It is paused while the others run, as it may spin."""
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    words = [*shlex.split(command), "--host", HOST, "--port", str(port)]
    server = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    stack.callback(server.kill)

    def run(prompt: list[int], budget: int) -> Answer:
        server.send_signal(signal.SIGCONT)
        request = {"prompt": prompt, "n_predict": budget, "temperature": 0, "return_tokens": True}
        connection = HTTPConnection(HOST, port)
        connection.request("POST", "/completion", json.dumps(request))
        reply = json.load(connection.getresponse())
        answer = Answer(reply["tokens"], reply["timings"]["prompt_ms"] / 1000)
        server.send_signal(signal.SIGSTOP)
        return answer

    while server.poll() is None:
        try:
            run([1], 1)
            return run
        except (OSError, KeyError):  # it is not listening yet, or still loading
            time.sleep(0.5)
    raise SystemExit(f"The server has ended: {command}")


def _peak_bytes() -> int:
    """Linux counts `ru_maxrss` in kB, and macOS in bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def _answer_requests(name: str, sample: bool, options: dict[str, Any]) -> None:
    transformers.logging.set_verbosity_error()
    generator = HybridCandidateGenerator(**options)
    load = transformers.AutoModelForCausalLM.from_pretrained
    libraries, model = _peak_bytes(), load(name)
    run = generating(model, sample, candidate_generator=generator)
    size = sum(weight.nbytes for weight in model.parameters())
    for line in sys.stdin:
        tokens = run(*json.loads(line)).tokens
        assert generator.last_stats is not None
        prefill, memory = generator.last_stats.seconds["prefill"], _peak_bytes() - libraries
        print(json.dumps([tokens, prefill, memory / size]), flush=True)


if __name__ == "__main__":
    _answer_requests(sys.argv[1], *json.loads(sys.argv[2]))
