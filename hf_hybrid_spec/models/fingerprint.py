"""What a belief about a model rests on. When this changes, the belief is dropped."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.kernels.patches import CALL
from hf_hybrid_spec.models.hooks import global_hook_tables, hook_tables

# Whose `forward` depends only on the module's weights and plain attributes.
_LIBRARIES = {
    *("torch", "transformers", "transformers_modules", "accelerate", "peft"),
    *("kernels", "bitsandbytes", "optimum", "torchao"),
}
_RUN, _LANES = 251, 1021  # primes, so that moving a row or a column moves its numbers to other sums
_PLAIN = {bool, int, float, str, type(None)}
_STOCK = {*vars(torch.nn.Module()), CALL, "forward"} - {"training"}


@dataclass(frozen=True)
class Structure:
    key: Hashable
    is_foreign: bool  # whether it runs code that may depend on anything


def structure_of(model: Any, watched: set[int]) -> Structure:
    """All but the weights' values and the `watched` hooks: modules, their settings, their code."""
    key: list[Any] = [repr(vars(model.config.get_text_config(decoder=True)))]
    key += [hook for table in global_hook_tables() for hook in table if hook not in watched]
    is_foreign = False
    kind = model.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        key.append(torch.get_autocast_dtype(kind))
    for module in model.modules():
        own = vars(module)
        forward = own.get("forward") or type(module).forward
        function = getattr(forward, "func", forward)
        home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
        library = home.partition(".")[0]
        key += type(module), getattr(function, "__code__", None) or id(function)
        key += [hook for table in hook_tables(module) for hook in table if hook not in watched]
        if library in ("torch", "transformers", "kernels"):
            key += [value for value in own.values() if type(value) in (bool, int, float)]
        else:
            key += [_outline(value) for name, value in own.items() if name not in _STOCK]
        if library not in _LIBRARIES:
            is_foreign = True
            cells = getattr(function, "__closure__", None) or ()
            with suppress(ValueError):  # a variable that is not yet assigned
                key += [_outline(cell.cell_contents) for cell in cells]
    return Structure(hash(tuple(key)), is_foreign)


def checksum(model: Any) -> Hashable | None:
    """Of all the weights, as writing to `.data` leaves no other trace. None if unreadable."""
    tensors, sums = [*model.parameters(), *model.buffers()], defaultdict[Any, list[Tensor]](list)
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):  # a quantized weight is made of plain tensors
            tensors += [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        elif tensor.is_meta or tensor.layout is not torch.strided or not _has_storage(tensor):
            return None
        elif tensor.numel():
            with torch._C.DisableTorchFunctionSubclass():
                sums[tensor.device] += _lane_sums(tensor.detach())
    digest = hashlib.blake2b(repr([(t.dtype, t.shape, t.device) for t in tensors]).encode())
    for parts in sums.values():
        digest.update(torch.cat(parts).cpu().numpy().data)
    return digest.digest()


def _has_storage(tensor: Tensor) -> bool:
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def _lane_sums(tensor: Tensor) -> list[Tensor]:
    """Integer sums are exact, so they do not depend on the order of the additions."""
    data = tensor.reshape(-1).contiguous().view(torch.uint8)
    if data.storage_offset() % 8 or len(data) % 8:
        data = torch.nn.functional.pad(data, (0, -len(data) % 8))
    words, rest = data.view(torch.int64), list[Tensor]()
    # Summing short runs goes at the speed of memory, and summing lanes does not.
    for size, axis in [(_RUN, 1)] * (len(words) > _RUN * 64) + [(_LANES, 0)]:
        if whole := len(words) - len(words) % size:
            rest.append(words[whole:])
            words = words[:whole].view(-1, size).sum(axis)
    return [words, *rest]


def _outline(value: Any, depth: int = 2) -> Hashable:
    """Enough of a value to notice a switch or a steering vector that changes."""
    if type(value) in _PLAIN:
        return repr(value)
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if depth and isinstance(value, dict | list | tuple | set) and len(value) <= 64:
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return tuple((str(name), _outline(part, depth - 1)) for name, part in parts)
    return id(value)
