"""A real server on the loopback, and the official clients for it."""

import json
import math
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import anthropic
import openai

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.cli.main import main
from hf_hybrid_spec.policy.scheduling import throttle
from hf_hybrid_spec.runners import reuse as prefix_reuse
from hf_hybrid_spec.serving.app import Server
from hf_hybrid_spec.serving.fetching import MediaAccess
from hf_hybrid_spec.serving.lanes import Lane
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.worker import Worker
from hf_hybrid_spec.target.loading import load_tokenizer

HOST, KEY = "127.0.0.1", "made-up"
PATIENCE = 300  # seconds; only a server that hangs gets near it


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def user(text):
    return [{"role": "user", "content": text}] if isinstance(text, str) else text


class Clients:
    """They check each response against their own types."""

    def __init__(self, model, port):
        self.model, self.port, url = model, port, f"http://{HOST}:{port}"
        options = {"api_key": KEY, "max_retries": 0, "timeout": PATIENCE}
        options["_strict_response_validation"] = True
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", http_client=direct, **options)
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        self.anthropic = anthropic.Anthropic(base_url=url, http_client=direct, **options)

    def chat(self, messages, **options):
        options = {"model": self.model, "max_tokens": 40, **options}
        return self.openai.chat.completions.create(messages=user(messages), **options)

    def complete(self, prompt, **options):
        options = {"model": self.model, "max_tokens": 40, **options}
        return self.openai.completions.create(prompt=prompt, **options)

    def send(self, method, path, body=None, headers=None):
        """The connection, for a test that hangs up."""
        body = json.dumps(body) if isinstance(body, dict) else body
        connection = HTTPConnection(HOST, self.port, timeout=PATIENCE)
        connection.request(method, path, body, {"x-api-key": KEY} if headers is None else headers)
        return connection

    def raw(self, *request, **options):
        """The status and the text."""
        connection = self.send(*request, **options)
        response = connection.getresponse()
        result = response.status, response.read().decode()
        connection.close()
        return result

    def metric(self, name):
        found = re.search(f"(?m)^{re.escape(name)} (.*)", self.raw("GET", "/metrics")[1])
        return float(found[1]) if found else 0.0

    def tokens(self, kind):
        return self.metric(f'hf_hybrid_spec_tokens_total{{kind="{kind}"}}')


@contextmanager
def in_thread(folder, rows=4, allowed=(), adapters=None, name=None, **options):
    """Its `served` and `worker` are within the test's reach."""
    tokenizer = load_tokenizer(str(folder))
    served = Served(str(folder), tokenizer, None, "cpu")
    served.name = name or served.name
    generator = HybridCandidateGenerator(tokenizer=tokenizer, cost={1: 1, 16: 1.5}, **options)
    worker = Worker(served, generator, rows)
    adapted = [served.with_adapter(*each) for each in (adapters or {}).items()]
    lanes = [Lane(each, Worker(each, generator, rows, worker)) for each in adapted]
    server = Server(
        served, worker, KEY, MediaAccess(allowed), lanes, host=HOST, port=0, log_level="warning"
    )
    (thread := threading.Thread(target=server.run)).start()
    try:
        wait_until(lambda: server.started)
        clients = Clients(served.name, server.servers[0].sockets[0].getsockname()[1])
        clients.served, clients.worker = served, worker
        yield clients
    finally:
        for each in worker, *(lane.worker for lane in lanes):
            each.join()
        thread.join()


@contextmanager
def in_process(model, log, *flags):
    """By the command line. Its `process` and its log's line on each answer are within reach."""
    command = [sys.executable, __file__, "serve", "--model", model, "--port", "0", *flags]
    settings = {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    settings["HF_HYBRID_SPEC_API_KEY"] = KEY
    with Path(log).open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | settings)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(rf"running on http://{HOST}:(\d+)", log.read_text())

    try:
        clients = Clients(model, int(wait_until(address)[1]))
        clients.process = process
        clients.lines = lambda: re.findall("hf-hybrid-spec: (.*)", log.read_text())
        yield clients
    finally:
        process.terminate()
        process.wait()


def text_of(reply):
    if isinstance(reply, openai.Stream):
        return "".join(choice.delta.content or "" for chunk in reply for choice in chunk.choices)
    return reply.choices[0].message.content


if __name__ == "__main__":
    throttle.MAX_DEBT, prefix_reuse.MAX_OVERHEAD = 0.0, math.inf  # both would read the clock
    sys.exit(main())
