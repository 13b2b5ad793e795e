"""What a capture leaves behind when it fails. A stand-in plays PyTorch's CUDA module."""

import gc
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from hf_hybrid_spec.backends.cuda import capture


class OldCuda:
    """As in PyTorch 2.6, a failed capture keeps hold of the allocator and the random state."""

    def __init__(self, monkeypatch, end_fails):
        self.current_stream, self.allocating_to, self.held_states = "default", None, []
        self.state, self.end_fails = "the user's", end_fails
        generator = SimpleNamespace(
            graphsafe_get_state=lambda: self.state,
            graphsafe_set_state=lambda state: setattr(self, "state", state),
            clone_state=lambda: "a copy",
        )
        cuda = SimpleNamespace(
            CUDAGraph=lambda: self,
            stream=self.stream,
            default_generators=[generator],
            graph_pool_handle=count().__next__,
            mem_get_info=lambda _: (2**40, 2**40),
        )
        native = SimpleNamespace(
            _cuda_clearCublasWorkspaces=lambda: None,
            _cuda_endAllocateCurrentStreamToPool=lambda *_: setattr(self, "allocating_to", None),
        )
        monkeypatch.setattr(capture, "torch", SimpleNamespace(cuda=cuda, _C=native))
        monkeypatch.setattr(capture, "_stream_of", lambda _: "ours")
        monkeypatch.setattr(capture, "_failed", [])

    @contextmanager
    def stream(self, stream):
        self.current_stream = stream
        try:
            yield
        finally:
            self.current_stream = "default"

    def capture_begin(self, pool, capture_error_mode):
        assert (self.current_stream, capture_error_mode) == ("ours", "thread_local")
        self.allocating_to = pool
        self.held_states.append(self.state)

    def capture_end(self):
        if self.end_fails:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.allocating_to = None


@pytest.mark.parametrize("end_fails", [False, True])
def test_a_failed_capture_leaves_the_process_as_it_was(monkeypatch, end_fails):
    cuda, pools = OldCuda(monkeypatch, end_fails), []
    recorder = capture.CudaRecorder(torch.device("cuda", 0))

    def work(fails):
        assert cuda.state == "the user's" and not gc.isenabled()
        pools.append(cuda.allocating_to)
        if fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        return ["logits"]

    with pytest.raises(RuntimeError):
        recorder.record(lambda: work(True))
    assert (cuda.current_stream, cuda.allocating_to, gc.isenabled()) == ("default", None, True)
    cuda.end_fails = False
    assert [recorder.record(lambda: work(False)).outputs for _ in range(2)] == [["logits"]] * 2
    assert pools == [0, 1, 1] and set(cuda.held_states) == {"a copy"}
