"""Reads a linear layer as a matrix for the kernels, whether it is plain or quantized.

Nothing is copied. csrc/dequantize.h turns each quantized type into the numbers that its library's
dequantizer gives. The libraries are optional, so their classes are recognised by name.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.backends.cpu.kernels import native, structs
from hf_hybrid_spec.backends.cpu.kernels.structs import STEP, Matrix, Scheme
from hf_hybrid_spec.backends.cpu.pins import Pins
from hf_hybrid_spec.backends.modules import FOUR_BIT_LAYERS, Unsupported, check_unobserved, class_of

_PRECISIONS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in csrc/matrix.h
_LEVELS = 16  # values that a 4-bit code can stand for
_NESTED_LEVELS = 256  # and that a quantized scale can
_NESTED_BLOCK = 256  # quantized scales that share a scale
_BNB_CPU_ROWS = 32  # that bitsandbytes interleaves when it repacks a weight for the CPU
_KNOWN = "it reads bitsandbytes' NF4, FP4 and 8-bit, and optimum-quanto's int8 and int4"


def is_quantized(layer: nn.Module) -> bool:
    """Whether it is one of the quantized layers that `matrix_of` knows."""
    return class_of(layer) in _READERS


def matrix_of(pins: Pins, layer: Any, columns: int) -> Matrix:
    if type(layer) is nn.Linear:
        check_unobserved(layer)
        return plain(pins, layer._parameters["weight"], layer._parameters["bias"], columns)
    if not is_quantized(layer):
        raise Unsupported(
            f"a layer is a {type(layer).__module__}.{type(layer).__name__}, which is quantized "
            f"or adapted in an unknown way; {_KNOWN}, and plain LoRA"
        )
    if getattr(layer, "activation_qtype", None) is not None:
        raise Unsupported("the activations are quantized; quantize only the weights")
    check_unobserved(layer)
    rows = layer.out_features
    if columns != layer.in_features or columns % STEP:
        raise Unsupported(f"a quantized layer has {layer.in_features} inputs; it needs {STEP} * n")
    bias = 0 if layer.bias is None else pins.address(_bias_of(layer, pins.dtype), rows)
    kind, data, scheme = _READERS[class_of(layer)](pins, layer, rows, columns)
    if scheme.group <= 0 or scheme.group % STEP or columns % scheme.group:
        raise Unsupported(f"the weights are quantized in groups of {scheme.group}, not {STEP} * n")
    return Matrix(data, bias, kind, rows, columns, scheme=scheme)


def _bias_of(layer: Any, dtype: torch.dtype) -> Tensor:
    """bitsandbytes casts a bias to its compute dtype in the layer's first pass, and for good."""
    bias = layer.bias
    if bias.dtype is dtype:
        return bias
    restored = bias.data.to(dtype)
    return restored if restored.to(bias.dtype).equal(bias) else bias


def plain(pins: Pins, weight: Any, bias: Any, columns: int) -> Matrix:
    rows = len(weight)
    data = pins.address(weight, rows, columns)
    return Matrix(data, 0 if bias is None else pins.address(bias, rows), 0, rows, columns)


def adapter_matrix(pins: Pins, weight: Tensor, columns: int) -> Matrix:
    """PEFT keeps a 16-bit model's adapters in float32, unless it is told otherwise."""
    if weight.dtype is pins.dtype:
        return plain(pins, weight, None, columns)
    data = pins.address(weight, len(weight), columns, dtype=torch.float32)
    scheme = Scheme(group=columns + -columns % STEP)
    return Matrix(data, 0, structs.SINGLES, len(weight), columns, scheme=scheme)


def _bnb_4bit(pins: Pins, layer: Any, rows: int, columns: int) -> tuple[int, int, Scheme]:
    # A weight that was moved or wrapped may have lost its state, and the layer keeps another.
    state = getattr(layer.weight, "quant_state", None) or layer.quant_state
    if state is None or tuple(state.shape) != (rows, columns) or state.blocksize.bit_count() != 1:
        raise Unsupported("a 4-bit layer is not quantized yet, or is sharded")
    size = rows * columns
    block = state.blocksize
    codes = layer.weight.data  # FSDP's users store them under another dtype
    data = pins.flat_address(codes, size // 2 // codes.itemsize, codes.dtype)
    levels = pins.address(state.code, _LEVELS, dtype=torch.float32)
    if getattr(state, "packing_format_for_cpu", False):
        _require_rows(rows, _BNB_CPU_ROWS)
        scales = pins.address(state.absmax, columns // block, rows, dtype=torch.bfloat16)
        precision = _PRECISIONS[state.original_dtype]
        return structs.BNB_4BIT_CPU, data, Scheme(scales, 0, block, block, precision, levels)
    blocks = -(-size // block)
    scales = pins.address(
        state.absmax, blocks, dtype=torch.uint8 if state.nested else torch.float32
    )
    scheme = Scheme(scales, 0, math.gcd(columns, block), block, _PRECISIONS[state.dtype], levels)
    if state.nested:
        inner = state.state2
        inner_blocks = -(-blocks // _NESTED_BLOCK)
        if inner.blocksize != _NESTED_BLOCK or inner.dtype is not torch.float32:
            raise Unsupported("the scales are quantized in an unknown way")
        scheme = scheme._replace(
            scale_levels=pins.address(inner.code, _NESTED_LEVELS, dtype=torch.float32),
            scale_scales=pins.address(inner.absmax, inner_blocks, dtype=torch.float32),
            scale_offset=float(state.offset),
        )
    return structs.BNB_4BIT, data, scheme


def _bnb_8bit(pins: Pins, layer: Any, rows: int, columns: int) -> tuple[int, int, Scheme]:
    # The layer's first pass moves the codes and the scales from its weight to its state.
    holder = layer.state if getattr(layer.weight, "CB", None) is None else layer.weight
    if layer.state.has_fp16_weights or holder.CB is None:
        raise Unsupported("an 8-bit layer quantizes its weights anew in every pass")
    data = pins.address(holder.CB.data, rows, columns, dtype=torch.int8)
    scales = pins.address(holder.SCB, rows, dtype=torch.float32)
    return structs.BNB_8BIT, data, Scheme(scales, group=columns)


def _quanto(pins: Pins, layer: Any, rows: int, columns: int) -> tuple[int, int, Scheme]:
    if not layer.frozen:
        raise Unsupported("the weights are quantized anew in every pass; call quanto's `freeze`")
    weight = layer.weight
    size = rows * columns
    kind = type(weight).__name__, weight.qtype.name, weight.axis
    if kind == ("WeightQBytesTensor", "qint8", 0):
        data = pins.address(weight._data, rows, columns, dtype=torch.int8)
        return structs.QUANTO_INT8, data, Scheme(pins.address(weight._scale, rows, 1), 0, columns)
    group = getattr(weight, "_group_size", None) or columns
    if kind == ("WeightQBitsTensor", "qint4", 0) and weight._shift.is_floating_point():
        _require_rows(rows, 2)
        data = pins.flat_address(weight._data._data, size // 2, torch.uint8)
        scales = pins.address(weight._scale, size // group, 1)
        shifts = pins.address(weight._shift, size // group, 1)
        return structs.QUANTO_INT4, data, Scheme(scales, shifts, group)
    if kind == ("TinyGemmWeightQBitsTensor", "qint4", 0) and pins.dtype is torch.bfloat16:
        _require_rows(rows, 64 if native.host_cpu().startswith(native.CPUS["AVX512"]) else 32)
        data = pins.flat_address(weight._data._data, size // 2, torch.uint8)
        pairs = pins.address(weight._scale_shift, columns // group, rows, 2)
        return structs.QUANTO_INT4_CPU, data, Scheme(pairs, 0, group)
    raise Unsupported(f"the weights are quantized as quanto's {weight.qtype.name}; {_KNOWN}")


def _require_rows(rows: int, interleaved: int) -> None:
    if rows % interleaved:
        raise Unsupported(f"a quantized layer has {rows} outputs; it needs {interleaved} * n")


_READERS = {
    **dict.fromkeys(FOUR_BIT_LAYERS, _bnb_4bit),
    "bitsandbytes.nn.modules.Linear8bitLt": _bnb_8bit,
    "optimum.quanto.nn.qlinear.QLinear": _quanto,
}
