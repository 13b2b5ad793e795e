"""Noticing that a processor, criterion or streamer has changed the model during a call."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hf_hybrid_spec.target.hooks import global_hook_tables, hook_tables
from hf_hybrid_spec.target.patches import CALL, unpatched
from hf_hybrid_spec.target.provenance import Provenance

_IN_PLACE = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class _Snapshot(NamedTuple):
    """A weight at one moment: the memory that it pointed to, and a copy of its values."""

    weight: Tensor
    memory: Tensor
    values: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "_Snapshot":
        return cls(weight, weight.data, weight.data.to("cpu", copy=True))

    def restore(self) -> None:
        self.memory.copy_(self.values)
        self.weight.data = self.memory


class ChangeWatch(TorchFunctionMode):
    """Compares the model before and after the user's code. It must be quick: that runs per token.

    While it is entered it sees writes to the weights, which leave no trace if made through `.data`.
    """

    def __init__(self, model: Any, code: Provenance, copies_weights: bool) -> None:
        """With `copies_weights`, a weight is copied before it is written to, for `undone`."""
        super().__init__()
        self._model, self._code, self._copies_weights = model, code, copies_weights
        self._storages = set(map(_address, [*model.parameters(), *model.buffers()])) - {None}
        self._was_written = False
        self._overwritten: list[_Snapshot] = []
        self._remember()

    def settle(self) -> None:
        """Call this after a pass, in which the model may have set attributes of its own."""
        if not self._is_as_remembered():
            self._remember()

    def has_changed(self) -> bool:
        return self._was_written or not (self._is_as_remembered() and self._code.is_current())

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Within this block, the model has the settings, hooks and weights of its last pass.

        A window or a recurrent state takes tokens back by running earlier ones again, and plain
        decoding ran those before the change.
        """
        tables = [dict(table) for table in self._tables]
        weights = [_Snapshot.of(snapshot.weight) for snapshot in self._overwritten]
        try:
            self._put_back(self._copies, self._overwritten[::-1])
            yield
        finally:
            self._put_back(tables, weights)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # a processor's compiled kernel, which must not break
            return func(*args, **kwargs or {})
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        written = args[0] if is_in_place and args else kwargs.get("out", kwargs.get("tensor"))
        for tensor in written if isinstance(written, list | tuple) else [written]:
            if isinstance(tensor, Tensor) and _address(tensor) in self._storages:
                self._was_written = True
                if self._copies_weights:
                    self._overwritten.append(_Snapshot.of(tensor))
        return func(*args, **kwargs)

    def _put_back(self, contents: list[dict[Any, Any]], weights: list[_Snapshot]) -> None:
        for table, content in zip(self._tables, contents, strict=True):
            if not _hold_the_same(table, content):
                table.update({key: value for key, value in content.items() if key != CALL})
                for key in table.keys() - content.keys() - {CALL}:
                    del table[key]
        for snapshot in weights:
            snapshot.restore()

    def _remember(self) -> None:
        """Copy each module's attributes, and those of them that are dictionaries or configs."""
        found: list[Any] = [*global_hook_tables()]
        for module in self._model.modules():
            found += vars(module), *hook_tables(module)
            for value in vars(module).values():
                if isinstance(value, dict) and value:
                    found.append(value)
                elif hasattr(value, "get_text_config"):
                    found.append(vars(value))
        self._tables = list({id(table): table for table in found}.values())
        self._copies = [dict(table) for table in self._tables]

    def _is_as_remembered(self) -> bool:
        with suppress(RuntimeError, ValueError):  # two tensors or arrays that differ
            if self._tables == self._copies:
                return True
        return all(map(_hold_the_same, self._tables, self._copies))


def _hold_the_same(now: dict[Any, Any], before: dict[Any, Any]) -> bool:
    """A call in another thread may put our patches on the model, and take them off."""
    names = (now.keys() | before.keys()) - {CALL}
    pairs = ((unpatched(now.get(name)), unpatched(before.get(name))) for name in names)
    return all(a is b or (isinstance(a, int | float | str) and a == b) for a, b in pairs)


def _address(tensor: Tensor) -> int | None:
    with suppress(RuntimeError, NotImplementedError):  # a tensor without a storage of its own
        return tensor.untyped_storage().data_ptr() or None
    return None
