"""The imitation of CUDA graphs must fail wherever a real graph would fail, or be silently wrong."""

import pytest
import torch

from hf_hybrid_spec.backends.cuda.imitation import ImitatedGraph, StaleGraph
from hf_hybrid_spec.backends.cuda.waits import Unrecordable

CPU = torch.device("cpu")


def test_a_replay_reads_new_contents_and_a_recording_writes_nothing():
    given, total = torch.ones(3), torch.zeros(3)

    def work():
        total.add_(given)
        return [(given * 2).add_(1).unsqueeze_(0).T]

    graph = ImitatedGraph(CPU, work)
    assert not total.any()
    given.fill_(4)
    assert graph.replay(work)[0].tolist() == [[9], [9], [9]]
    assert total.tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda x: x * x[0].item(), "reads"),
        (lambda x: x if x.any() else -x, "reads"),
        (lambda x: x.tolist(), "reads"),
        (lambda x: x.cpu(), "reads"),
        (lambda x: x.nonzero(), "reads"),
        (lambda x: x[x > 0], "reads"),
        (lambda x: x.unique(), "reads"),
        (lambda x: x + torch.tensor([1.0, 2.0, 3.0]), "between the host and the device"),
        (lambda x: x[[0, 2]], "between the host and the device"),
        (lambda x: x + torch.rand(3), "random"),
    ],
)
def test_it_refuses_what_a_capture_cannot_hold(work, cause):
    given = torch.ones(3)
    with pytest.raises(Unrecordable, match=cause):
        ImitatedGraph(CPU, lambda: [work(given)])


@pytest.mark.parametrize("change", [{"factor": 3}, {"weight": torch.ones(3)}, {"steps": 2}])
def test_it_fails_if_the_pass_has_changed_since(change):
    state = {"factor": 2, "weight": torch.ones(3), "steps": 1}

    def work():
        return [state["weight"] * state["factor"] for _ in range(state["steps"])]

    graph = ImitatedGraph(CPU, work)
    assert graph.replay(work)[0].tolist() == [2, 2, 2]
    state |= change
    with pytest.raises(StaleGraph):
        graph.replay(work)
