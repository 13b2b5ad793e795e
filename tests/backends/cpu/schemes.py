"""Quantized layers and models, and what their libraries' own dequantizers make of them."""

import copy
import functools

import bitsandbytes as bnb
import pytest
import torch
from optimum import quanto
from torch import nn

from hf_hybrid_spec.backends.cpu import reference


def bnb_4bit(layer, kind="nf4", nested=False, block=64, storage=torch.uint8, repacked=False):
    quantized = bnb.nn.Linear4bit(layer.in_features, layer.out_features, bias=False, device="meta")
    options = {"quant_type": kind, "compress_statistics": nested, "quant_storage": storage}
    weight = bnb.nn.Params4bit(
        layer.weight.data, False, blocksize=block, module=quantized, **options
    )
    quantized.weight, quantized.bias = weight.to("cpu"), layer.bias
    if repacked:  # as its first pass does on a processor with AVX512-BF16
        quantized.weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(
            quantized.weight.data, quantized.weight.quant_state
        )
    return quantized.eval()


def bnb_8bit(layer):
    sizes = layer.in_features, layer.out_features
    quantized = bnb.nn.Linear8bitLt(*sizes, bias=False, has_fp16_weights=False, threshold=6.0)
    quantized.weight = bnb.nn.Int8Params(layer.weight.data, False, has_fp16_weights=False).to("cpu")
    quantized.bias = layer.bias
    return quantized.eval()


def by_quanto(layer, weights):
    holder = nn.Sequential(copy.deepcopy(layer))
    quanto.quantize(holder, weights=weights)
    quanto.freeze(holder)
    return holder[0].eval()


SCHEMES = {
    "nf4": bnb_4bit,
    "fp4": functools.partial(bnb_4bit, kind="fp4"),
    "nf4 nested": functools.partial(bnb_4bit, nested=True),
    "nf4 in blocks of 256": functools.partial(bnb_4bit, block=256),
    "nf4 stored as floats": functools.partial(bnb_4bit, storage=torch.bfloat16),
    "nf4 repacked": functools.partial(bnb_4bit, nested=True, repacked=True),
    "fp4 repacked": functools.partial(bnb_4bit, kind="fp4", repacked=True),
    "bnb 8-bit": bnb_8bit,
    "quanto int8": functools.partial(by_quanto, weights="qint8"),
    "quanto int4": functools.partial(by_quanto, weights="qint4"),
}


@pytest.fixture
def repacked_forward(monkeypatch):
    """bitsandbytes itself can only run its repacked weights on a processor with AVX512-BF16."""
    stock = reference._library_forward

    def forward(layer, x):
        state = getattr(layer.weight, "quant_state", None)
        if not getattr(state, "packing_format_for_cpu", False):
            return stock(layer, x)
        return nn.functional.linear(x, dequantized(layer).to(x.dtype), layer.bias)

    if not bnb.functional.has_avx512bf16():
        monkeypatch.setattr(reference, "_library_forward", forward)


@torch.no_grad()
def dequantized(layer):
    """Its weights, in float32."""
    if isinstance(layer, bnb.nn.Linear4bit):
        codes, state = layer.weight.data.clone(), copy.deepcopy(layer.weight.quant_state)
        if getattr(state, "packing_format_for_cpu", False):
            scales = state.absmax.T.flatten().float()  # which the inverse does not restore
            codes, state = bnb.functional._convert_weight_packed_for_cpu_inverse(codes, state)
            state.absmax, state.nested = scales, False
        return bnb.functional.dequantize_4bit(codes, state).float().view(state.shape)
    if isinstance(layer, bnb.nn.Linear8bitLt):
        scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        return bnb.functional.int8_vectorwise_dequant(layer.weight.data, scales)
    return layer.weight.dequantize().float()


def quantize(model, scheme):
    """Quantizes the layers that every scheme can take. Returns the float32 model that equals it."""
    oracle = copy.deepcopy(model).float()
    for name, layer in list(model.named_modules()):
        fits = type(layer) is nn.Linear and not (layer.in_features % 64 or layer.out_features % 64)
        if fits and name != "lm_head":
            quantized = SCHEMES[scheme](layer)
            model.set_submodule(name, quantized)
            oracle.get_submodule(name).weight.data = dequantized(quantized).detach()
    return oracle
