import pytest

from hf_hybrid_spec.backends.cuda import backend, choosing
from hf_hybrid_spec.machine.interpreting import SWITCH
from tests.backends.cuda.harness import DEVICE


@pytest.fixture(autouse=True)
def as_on_a_gpu(request, monkeypatch):
    """The interpreter is slow, so a CPU runs our kernels only in the tests marked `kernels`."""
    has_mark = request.node.get_closest_marker("kernels") is not None
    if has_mark:
        pytest.importorskip("triton")
    monkeypatch.setattr(choosing, "has_clock", lambda _: False)  # a tiny model's times are noise
    if DEVICE.type == "cpu":
        monkeypatch.setenv(SWITCH, "1")
        if not has_mark:
            monkeypatch.setattr(backend, "_has_kernels", lambda _: False)
