"""Running a model that the user has compiled, without touching the user's graphs.

PyTorch allows each function a few graphs, and with `fullgraph=True` one more is an error. Drafts
come in many shapes, so our passes run such a model eagerly.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from hf_hybrid_spec.target.patches import CALL, is_compiled, unpatched

_lock = threading.Lock()
_stance = ExitStack()
_eager_users: set[object] = set()


def compiled_part(model: Any) -> Any:
    """The function with which the user has compiled the model, or its stack of layers, or None."""
    for module in model, getattr(model, "base_model", model):
        if is_compiled(module):
            return unpatched(vars(module).get(CALL)) or module.forward
    return None


@contextmanager
def eagerly() -> Iterator[None]:
    """Makes compiled functions run eagerly.

    PyTorch's switch is for the whole process, so the last thread to leave turns it back.
    """
    user = object()
    try:
        with _lock:
            if not _eager_users:
                _stance.enter_context(torch.compiler.set_stance("force_eager"))
            _eager_users.add(user)
        yield
    finally:
        with _lock:
            _eager_users.discard(user)
            if not _eager_users:
                _stance.close()
