"""Fingerprints of a model, to tell when a cached result no longer holds."""

import ctypes
import enum
import hashlib
import numbers
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from hf_hybrid_spec.machine.memory import pin
from hf_hybrid_spec.target.hooks import forward_hooks, global_hook_tables, hook_tables
from hf_hybrid_spec.target.patches import CALL
from hf_hybrid_spec.target.provenance import Provenance, is_foreign, provenance_of
from hf_hybrid_spec.target.trainers import autocast_dtype, is_idle_hook

_COLUMNS = 1021  # a prime, so that no model's rows are a multiple of it
_MIN_SHARED_BYTES = 2**24  # fewer are hashed before other threads could start
_BUILT_IN = {bool, int, float, str, type(None)}
_SCALARS = (
    *(numbers.Number, np.generic, str, bytes, enum.Enum, os.PathLike, re.Pattern, range, slice),
    *(torch.dtype, torch.device, type(None)),
)
_MAX_DEPTH, _MAX_ITEMS = 6, 4096
_BOOKKEEPING = {*vars(nn.Module()), CALL} - {"training"}
# These are left over from the last pass, and written again before the next one reads them: the
# offset of Qwen-VL's positions, and the outlier columns of LLM.int8.
_SCRATCH = {"rope_deltas", "idx", "subB"}


@dataclass(frozen=True)
class Structure:
    """All that decides what a model computes, apart from the values of its tensors."""

    key: Hashable
    code: Provenance
    tensors: list[Tensor]  # those among its settings, which are neither weights nor buffers
    unreadable: str | None  # a setting that `key` cannot hold by its value


def structure_of(model: Any) -> Structure:
    code = provenance_of(model)
    unreadable = None
    reader = _SettingsReader(by_version=code.foreign is not None)
    key: list[Any] = [handle for table in global_hook_tables() for handle in table]
    key.append(autocast_dtype(model))
    for module in model.modules():
        key += type(module).__qualname__, len(module._modules)
        for table in hook_tables(module):  # a trainer adds its idle hook anew for every step
            key += [handle for handle, hook in table.items() if not is_idle_hook(hook)]
        for name in sorted(vars(module).keys() - _BOOKKEEPING - _SCRATCH):
            value = vars(module)[name]
            if type(value) in _BUILT_IN:
                key += name, value
            # An object that the code never mentions, such as a tokenizer, is not a setting.
            elif name in code.names or code.foreign or isinstance(value, (Tensor, *_SCALARS)):
                key += name, reader.read(value)
                if reader.has_failed and unreadable is None:
                    unreadable = f"{type(module).__name__}.{name}"
        # bitsandbytes keeps the scales of a quantized weight among that weight's attributes.
        for weight in module._parameters.values():
            if isinstance(weight, nn.Parameter) and not has_parts(weight):
                key += map(reader.read, filter(_holds_scales, vars(weight).values()))
        if code.foreign:
            key.append(reader.read(type(module).forward))
    if code.foreign:
        key += [reader.read(hook) for _, hook in forward_hooks(model)]
    digest = hashlib.blake2b(repr((code.key, key)).encode(), digest_size=16).digest()
    return Structure(digest, code, reader.tensors, unreadable)


def _holds_scales(value: Any) -> bool:
    return isinstance(value, Tensor) or hasattr(value, "absmax")


class _SettingsReader:
    """Turns attributes into nested lists of plain values, and sets their tensors aside."""

    def __init__(self, by_version: bool) -> None:
        """With `by_version`, a write to a tensor changes the result, for want of a checksum."""
        self.tensors: list[Tensor] = []
        self.has_failed = False
        self._by_version = by_version
        self._seen: dict[int, tuple[int, Any]] = {}  # by id: its number, and itself

    def read(self, value: Any, depth: int = _MAX_DEPTH) -> Any:
        if isinstance(value, _SCALARS):
            return value.item() if isinstance(value, np.generic) else value
        if isinstance(value, nn.Module | type):  # a submodule is read in its own turn
            return type(value).__name__, getattr(value, "__qualname__", None)
        if id(value) in self._seen:  # most modules hold the same config
            return ["as", self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            is_versioned = self._by_version and not value.is_inference()
            return (id(value), value._version) if is_versioned else "tensor"
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.dtype, value.shape, hashlib.blake2b(value.tobytes()).digest()
        parts = self._parts(value)
        if parts is None or not depth or len(parts) > _MAX_ITEMS:
            self.has_failed = True
            return id(value)
        return [(name, self.read(part, depth - 1)) for name, part in parts]

    def _parts(self, value: Any) -> list[tuple[Any, Any]] | None:
        if isinstance(value, Mapping):
            return [(repr(name), part) for name, part in value.items()]
        if isinstance(value, list | tuple | set | frozenset):
            is_ordered = isinstance(value, list | tuple)
            return list(enumerate(value if is_ordered else sorted(value, key=repr)))
        if callable(value):  # its code is in the provenance; a foreign one may hold a switch
            cells = getattr(value, "__closure__", None) if is_foreign(value) else None
            with suppress(ValueError):  # a variable that is not yet assigned
                return list(enumerate(cell.cell_contents for cell in cells or ()))
        # A user's class may keep its state anywhere. A subclass of a config is still a config.
        is_known = not is_foreign(type(value)) or hasattr(value, "get_text_config")
        if not (is_known and hasattr(value, "__dict__")):
            return None
        return [(name, part) for name, part in vars(value).items() if name not in _SCRATCH]


def checksum(model: Any, others: Iterable[Tensor] = ()) -> bytes | None:
    """A hash of the model's weights and buffers and of `others`, or None if one cannot be read.

    It reads every byte, since writing to `.data` leaves no other trace.
    """
    try:
        return _checksum(model, others)
    except (RuntimeError, TypeError, AttributeError):  # a kind of tensor that hides its bytes
        return None


def tensors_of(model: Any, others: Iterable[Tensor]) -> list[Tensor]:
    """Its weights and buffers, `others`, and then the parts of all those that have parts."""
    tensors: list[Any] = [*model.parameters(), *model.buffers(), *others]
    for tensor in tensors:
        if has_parts(tensor):
            tensors += [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return tensors


def has_parts(tensor: Tensor) -> bool:
    """A quantized weight is made of plain tensors, and has no memory of its own."""
    return hasattr(tensor, "__tensor_flatten__")


def _checksum(model: Any, others: Iterable[Tensor]) -> bytes | None:
    tensors = tensors_of(model, others)
    pinned = {}
    elsewhere = defaultdict[torch.device, list[Tensor]](list)
    for tensor in filterfalse(has_parts, tensors):
        if tensor.is_meta or tensor.layout is not torch.strided or not _has_storage(tensor):
            return None
        if (alias := pin(_plain(tensor))) is not None:
            pinned[alias.data_ptr(), alias.nbytes] = alias  # an 8-bit layer holds its codes twice
        elif tensor.numel():
            elsewhere[tensor.device].append(tensor)
    digest = xxh3_128(repr([(t.dtype, t.shape, t.device) for t in tensors]).encode())
    digest.update(_hash_of_memory([*pinned]))
    for device, on_device in elsewhere.items():
        with torch._C.DisableTorchFunctionSubclass():
            contiguous = [tensor.detach().contiguous() for tensor in on_device]
            runs, order = adjacent_runs(contiguous) if device.type == "cuda" else (contiguous, [])
            sums = torch.cat([part for run in runs for part in _row_and_column_sums(run)])
        digest.update(repr(order).encode() + sums.cpu().numpy().tobytes())
    return digest.digest()


def _hash_of_memory(spans: list[tuple[int, int]]) -> bytes:
    """Hashes each span of memory, which is an address and a size.

    Threads share the work, since one hashes slower than memory can be read.
    """

    def hashed(share: list[tuple[int, int]]) -> bytes:
        arrays = ((ctypes.c_char * size).from_address(address) for address, size in share)
        return b"".join(xxh3_128(array).digest() for array in arrays)

    if sum(size for _, size in spans) < _MIN_SHARED_BYTES:
        return hashed(spans)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        shares = (spans[first : first + 8] for first in range(0, len(spans), 8))
        return b"".join(pool.map(hashed, shares))


def adjacent_runs(tensors: list[Tensor]) -> tuple[list[Tensor], list[int]]:
    """The bytes of tensors that follow each other in memory, and the order that they lie in.

    Each sum launches a kernel, and `from_pretrained` puts a GPU's weights side by side. The runs
    borrow the tensors' memory.
    """
    order = sorted(range(len(tensors)), key=lambda index: tensors[index].data_ptr())
    device = tensors[0].device
    spans: list[list[int]] = []  # each an address and a size
    for tensor in (tensors[index] for index in order):
        if spans and sum(spans[-1]) == tensor.data_ptr():
            spans[-1][1] += tensor.nbytes
        else:
            spans.append([tensor.data_ptr(), tensor.nbytes])
    runs = []
    for address, size in spans:
        storage = torch._C._construct_storage_from_data_pointer(address, device, size)
        runs.append(torch.empty(0, dtype=torch.uint8, device=device).set_(storage))
    return runs, order


def _plain(tensor: Tensor) -> Tensor:
    """Unwraps a Parameter, which may be of a subclass such as those of bitsandbytes."""
    return tensor.data if isinstance(tensor, nn.Parameter) else tensor


def _has_storage(tensor: Tensor) -> bool:
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def _row_and_column_sums(tensor: Tensor) -> list[Tensor]:
    """The tensor's bytes as a table of 64-bit words, summed along both axes.

    A word that moves changes its row or its column, so order matters. Integer sums are exact.
    """
    data = tensor.reshape(-1).contiguous().view(torch.uint8)
    if data.storage_offset() % 8 or (data.is_cuda and data.data_ptr() % 8):
        data = data.clone()
    whole = len(data) - len(data) % (8 * _COLUMNS)
    table = data[:whole].view(torch.int64).view(-1, _COLUMNS)
    return [table.sum(1), table.sum(0), data[whole:].long()]
