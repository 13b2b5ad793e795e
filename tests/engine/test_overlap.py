"""When the engine lets the policy catch up, under a simulated clock."""

import pytest
import torch

from hf_hybrid_spec.engine import engine, logits
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.engine.sampler import Sampler, SamplingConfig
from hf_hybrid_spec.engine.sequence import Sequence, Stopping
from hf_hybrid_spec.engine.stats import Recorder
from hf_hybrid_spec.policy.draft import Draft
from hf_hybrid_spec.policy.protocols import Policy
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.tops import pack


class Log(Policy):
    """Both the policy and the target. A pass takes 6 seconds, and the work after one takes 2."""

    lockstep = False

    def __init__(self, device):
        super().__init__()
        self.events, self.seconds = [], []
        self._device = device
        self.now = self._ready = self._put_off = 0

    def prefill(self, prompts):
        return self.forward(prompts)

    def forward(self, feeds):
        self.events.append("launch")
        self._ready = self.now + 6
        if self._device == "cpu":
            self.now = self._ready
        return Forward(torch.empty(0, device=self._device), {0: 0})

    def read(self, *_):
        self.events.append("read")
        self.now = max(self.now, self._ready)
        return logits.Summary([5], [True], pack(None))

    def room(self, id):
        return 100

    def commit(self, paths):
        pass

    def propose(self, max_depth):
        return {0: Draft()}

    def observe(self, outcomes, seconds=None):
        if seconds is not None:
            self.seconds.append(seconds)
            self._put_off = 2

    def catch_up(self, prefilling=()):
        self.events += [f"index {id}" for id in prefilling]
        if self._put_off:
            self.events.append("work")
            self.now += self._put_off
            self._put_off = 0


@pytest.mark.parametrize(
    ("device", "passes"),
    [
        ("meta", ["launch", "read", "launch", "work", "read"]),
        ("cpu", ["launch", "read", "work", "launch", "read", "work"]),
    ],
)
def test_work_overlaps_a_devices_pass_and_never_counts_as_the_pass(monkeypatch, device, passes):
    log = Log(device)
    monkeypatch.setattr(logits, "_summarize", log.read)
    monkeypatch.setattr(engine.time, "perf_counter", lambda: log.now)
    request = Request(0, [1], 10, None)
    sampler = Sampler(request, torch.tensor([[1]]), SamplingConfig())
    loop = engine.Engine(log, log, Recorder())
    loop.add(Sequence(request, sampler, Stopping()))
    for _ in range(3):
        loop.step()
    assert log.events == ["launch", "index 0", "read", *passes]
    assert log.seconds == [6, 6]
