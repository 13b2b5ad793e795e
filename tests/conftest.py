import math

import pytest
import torch

from hf_hybrid_spec.backends import table
from hf_hybrid_spec.policy.cost import MeasuredCost
from hf_hybrid_spec.policy.scheduling import throttle
from hf_hybrid_spec.runners import reuse
from tests import tiny

torch.set_num_threads(1)  # the models are tiny, and the suite runs a process on each core


@pytest.fixture(autouse=True)
def unthrottled(monkeypatch):
    """On tiny models drafting seldom pays, and whether it is stopped would depend on the clock."""
    monkeypatch.setattr(throttle, "MAX_DEBT", 0.0)


@pytest.fixture(autouse=True)
def steady_clock(request, monkeypatch):
    """Measured costs would make the drafts depend on the machine's load.

    The tests of the policy layer give their own times.
    """
    observe = MeasuredCost.observe
    if request.path.parent.name != "policy":
        monkeypatch.setattr(reuse, "MAX_OVERHEAD", math.inf)
        monkeypatch.setattr(
            MeasuredCost, "observe", lambda cost, n, _: observe(cost, n, 1 + n / 50)
        )


@pytest.fixture
def own_forward(monkeypatch):
    """As on a GPU: Llama-shaped models too run their own forward."""
    others = [backend for backend in table.BACKENDS if backend.name != "fused"]
    monkeypatch.setattr(table, "BACKENDS", others)


@pytest.fixture(params=["fused", "own forward"])
def either_runner(request):
    if request.param != "fused":
        request.getfixturevalue("own_forward")


@pytest.fixture
def model():
    return tiny.shared()


@pytest.fixture
def inputs():
    return tiny.prompts(9)


@pytest.fixture
def batch():
    return tiny.prompts(9, 4, 13)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny model with its tokenizer, as `from_pretrained` loads them."""
    folder = tmp_path_factory.mktemp("model")
    tiny.shared().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
