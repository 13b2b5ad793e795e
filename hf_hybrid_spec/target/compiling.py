"""Compiling our passes as the user compiles the model, but apart from the user's own graphs.

PyTorch allows each function a few graphs, and with `fullgraph=True` one more is an error. So a
compiled forward is never called as such: it is traced into functions of ours, or runs eagerly.
"""

import inspect
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.patches import CALL, is_compiled, unpatched

_WARM_UP = 2  # passes of a new shape: one compiles or warms up, and one records a CUDA graph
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


def compiler_of(compiled: Any) -> Any:
    """The decorator that made this function, with all its options; None if there was none."""
    while inspect.isfunction(compiled):
        decorator = inspect.getclosurevars(compiled).nonlocals.get("self")
        if isinstance(decorator, torch._dynamo.eval_frame.OptimizeContext):
            return decorator
        compiled = getattr(compiled, "__wrapped__", None)
    return None


def _forward(module: Any, inputs: dict[str, Any], states: tuple[int, ...]) -> Any:
    output = module(**inputs)
    hidden = [output.hidden_states[state].to(output.logits.device) for state in states]
    return output.logits, torch.cat(hidden, 2) if states else None


@dataclass
class _Graphs:
    functions: dict[Hashable, Any] = field(default_factory=dict)  # copies of `_forward`
    runs: Counter[Hashable] = field(default_factory=Counter)  # by shape


_copies = itertools.count()


class CompiledCall:
    """Stands in for a model in one call's passes. It gives logits for every node.

    Rows, nodes and slots are symbolic, unless the options forbid it. The compiler still tells 1
    from more, so that makes four graphs.
    """

    def __init__(self, module: Any, compiler: Any, states: tuple[int, ...]) -> None:
        """`states` are the indices of the hidden states that are wanted too."""
        self._module = module
        self._compiler = compiler
        self._states = states
        if states:  # the model would do this in its next pass, under a lock that cannot be traced
            compat.install_capturing_hooks(module.get_decoder())
        text = module.config.get_text_config(decoder=True)
        self._wants_last = bool(states) and text.num_hidden_layers in states
        self._graphs = knowledge_of(module).once(_Graphs, _Graphs)
        self._is_dynamic = compiler._dynamic is not False
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self.slots: tuple[int, ...] = ()  # the cache's, in the next pass
        self.hidden: Tensor | None = None  # [rows, nodes, states * width], of the last pass
        self.cold = True  # whether the last pass may have compiled or recorded

    def vary(self, tensor: Tensor, *dimensions: int) -> Tensor:
        if self._is_dynamic:
            torch._dynamo.maybe_mark_dynamic(tensor, dimensions)
        return tensor

    def __call__(self, **inputs: Any) -> Any:
        for name, value in inputs.items():
            if name.endswith("_ids"):  # as views, they would bring their base into the graph
                value = inputs[name] = value.clone(memory_format=torch.contiguous_format)
                self.vary(value, value.ndim - 2, value.ndim - 1)
                rows, width = value.shape[-2:]
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = 0
        if self._states:
            inputs["output_hidden_states"] = True
        if self._wants_last:
            inputs["tie_last_hidden_states"] = False  # the last state before its norm
        shape = rows, width, self.slots, self._states
        key = (rows > 1, width > 1, self._states) if self._is_dynamic else shape
        if key not in self._compiled:
            if key not in self._graphs.functions:
                # By its name the compiler remembers which of a function's sizes have varied.
                code = _forward.__code__.replace(co_name=f"forward_{next(_copies)}")
                self._graphs.functions[key] = FunctionType(code, globals())
            self._compiled[key] = self._compiler(self._graphs.functions[key])
        logits, self.hidden = self._compiled[key](self._module, inputs, self._states)
        self._graphs.runs[shape] += 1
        self.cold = self._graphs.runs[shape] <= _WARM_UP
        return SimpleNamespace(logits=logits)
