"""The addresses of a model's tensors, each checked against what the kernels will read there."""

from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends.modules import Unsupported
from hf_hybrid_spec.machine.memory import pin


class Pins:
    """Keeps alive every tensor whose address it has given out. `dtype` is the model's."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.tensors: list[Tensor] = []

    def address(self, tensor: Any, *shape: int, dtype: torch.dtype | None = None) -> int:
        """The address of a weight, which must have this shape, and `dtype` or else the model's."""
        alias = pin(tensor)
        if alias is None:
            if not tensor.is_cpu:
                raise Unsupported("the model is not on the CPU")
            raise Unsupported(
                "a weight is quantized in an unknown way, not contiguous, or has no storage"
            )
        if alias.dtype is not (dtype or self.dtype):
            raise Unsupported("the weights differ in dtype; convert the whole model to one")
        if alias.shape != shape:
            raise Unsupported(f"a weight has shape {tuple(alias.shape)}, and not {shape}")
        self.tensors.append(alias)
        return alias.data_ptr()

    def flat_address(self, tensor: Tensor, count: int, dtype: torch.dtype) -> int:
        """The address of a contiguous tensor of `count` numbers, whatever its shape."""
        if tensor.numel() != count:
            raise Unsupported(f"a quantized weight has {tensor.numel()} numbers, and not {count}")
        return self.address(tensor, *tensor.shape, dtype=dtype)
