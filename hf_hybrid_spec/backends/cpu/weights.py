"""Finds the decoder in a Transformers model, and reads it as operations over its weights."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from hf_hybrid_spec.backends.cpu.builder import Builder
from hf_hybrid_spec.backends.cpu.families import FAMILIES
from hf_hybrid_spec.backends.cpu.kernels import structs
from hf_hybrid_spec.backends.cpu.program import Op
from hf_hybrid_spec.backends.modules import Unsupported, check_modes, check_unobserved
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.provenance import Provenance, provenance_of
from hf_hybrid_spec.target.trainers import random_setting

_KNOWN = ", ".join(family.__name__ for family in FAMILIES.values())


class Weights:
    """A model as it is now. It holds every tensor that `ops` point at, and copies no matrix."""

    def __init__(self, model: nn.Module, code: Provenance | None = None) -> None:
        check_modes()
        code = code or provenance_of(model)
        if code.any_foreign:
            raise Unsupported(f"{code.any_foreign} is custom or replaced code")
        if code.is_remote:
            raise Unsupported("the model runs its repository's own code")
        decoder = _find_decoder(model)
        _check_attention(decoder.config)
        if setting := random_setting(decoder, code.names):
            raise Unsupported(
                f"`{setting}` is random in training mode; set it to 0, or call eval()"
            )
        self.dtype: torch.dtype = decoder.embed_tokens.weight.dtype
        self._build = build = Builder(self.dtype)
        self.family = FAMILIES[type(decoder).__name__](build, model, decoder)
        self.layout = build.layout
        self.rotaries = list(build.rotaries)
        self.input_vocab_size = build.ops[0].matrix.rows
        self.vocab_size = build.ops[-1].out.width
        self.quantized_layers = build.quantized_layers
        self.is_quantized = any(op.matrix.type in structs.QUANTIZED for op in build.ops)
        self._storages = [tensor.untyped_storage() for tensor in build.tensors]
        self._addresses = [storage.data_ptr() for storage in self._storages]

    def ops(self, taps: tuple[Hashable, ...] = ()) -> tuple[Op, ...]:
        """A pass that also returns these states, side by side. target/taps.py names them."""
        ops = list(self._build.ops)
        added = []
        column = 0
        for name in taps:
            if name not in self._build.taps:
                raise ValueError(f"hidden_layers names {name!r}, which this model does not have")
            index, tap = self._build.taps[name]
            added.append((index, tap._replace(settings=(column,))))
            column += tap.source.width
        for index, tap in sorted(added, reverse=True):
            ops.insert(index, tap)
        return tuple(ops)

    def check_in_place(self) -> None:
        """A reference does not stop `resize_` or `share_memory_` from moving a storage's bytes."""
        if [storage.data_ptr() for storage in self._storages] != self._addresses:
            raise RuntimeError("a weight's storage was freed or moved during generation")


def _find_decoder(model: nn.Module) -> Any:
    module: nn.Module | None = model
    if hasattr(model, "_orig_mod"):
        raise Unsupported("the model is compiled")
    while module is not None:
        check_unobserved(module)
        kind, children = type(module), module._modules
        if kind.__name__ in FAMILIES and kind.__module__.startswith("transformers.models."):
            return module
        names = (name for name in ("model", "language_model", "text_model") if name in children)
        module = children.get(next(names, ""))
    raise Unsupported(f"{type(model).__name__} has an unknown architecture; it runs {_KNOWN}")


def _check_attention(config: Any) -> None:
    if compat.attention(config) not in ("sdpa", "eager"):
        raise Unsupported(f'attention is {compat.attention(config)}; load the model with "sdpa"')
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if both_ways or not getattr(config, "is_causal", True):
        raise Unsupported("attention is not causal")
