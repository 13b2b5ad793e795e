"""Launching a kernel on a GPU, or under the interpreter."""

from typing import Any

from torch import Tensor

from hf_hybrid_spec.backends.cuda import imitation

LEAST_LANES = 16  # on each side of a product on tensor cores
# The interpreter's time goes by the number of programs, so it gets fewer and larger ones.
_INTERPRETED_GROWTH = 16


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """The first argument is a tensor. To fuse a product with a sum would change their rounding."""
    if is_compiled_for(args[0]):
        kernel[grid](*args, **kwargs, enable_fp_fusion=False)
        return
    from hf_hybrid_spec.backends.cuda.kernels.interpreter import interpret

    imitation.launch(interpret, kernel, grid, *args, **kwargs)


def is_compiled_for(tensor: Tensor) -> bool:
    return tensor.is_cuda


def rows_of_program(tensor: Tensor, lanes: int, elements: int) -> int:
    """How many rows of so many `lanes` a program takes, if a GPU's is to hold `elements`."""
    growth = 1 if is_compiled_for(tensor) else _INTERPRETED_GROWTH
    return max(growth * elements // lanes, 1)
