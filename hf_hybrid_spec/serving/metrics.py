"""What the server reports of itself: Prometheus metrics, and a line in the log for each answer."""

import sys
import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import Scope

from hf_hybrid_spec.serving.reply import Reply

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        common: dict[str, Any] = {"namespace": "hf_hybrid_spec", "registry": self.registry}
        timed: dict[str, Any] = common | {"buckets": _SECONDS}
        self._requests = Counter("requests", "Requests that ended.", ["route", "status"], **common)
        self._seconds = Histogram("request_seconds", "Whole requests.", ["route"], **timed)
        self._tokens = Counter("tokens", "Prompt, cached, new and drafted.", ["kind"], **common)
        self.first_token = Histogram("first_token_seconds", "Until a first token.", **timed)
        self.running = Gauge("running_answers", "Answers that have a row.", **common)
        self.waiting = Gauge("waiting_answers", "Answers that wait for a row.", **common)

    def note_request(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "other")  # a client's own paths are unbounded
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def note_reply(self, reply: Reply, model: str) -> None:
        counts = {
            "prompt": len(reply.job.tokens),
            "cached": reply.cached,
            "new": reply.tokens,
            "drafted": reply.drafted,
        }
        for kind, count in counts.items():
            self._tokens.labels(kind).inc(count)
        print(f"hf-hybrid-spec: {_line(reply, model)}", file=sys.stderr)


def _line(reply: Reply, model: str) -> str:
    """It holds none of the request's text."""
    seconds = time.perf_counter() - reply.began
    if reply.finish is None:
        return f"ended early, after {reply.tokens} new tokens and {seconds:.2f} s ({model})"
    waited = reply.first_token_time - reply.began
    return (
        f"{reply.tokens} new tokens in {reply.passes} target passes, {reply.cached} reused "
        f"of {len(reply.job.tokens)}, {waited:.2f} s to the first, "
        f"{reply.tokens / seconds:.1f} tokens a second in all ({model})"
    )
