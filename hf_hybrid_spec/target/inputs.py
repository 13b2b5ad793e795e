"""A call's inputs beside its tokens, such as images or an encoder's output, and which reach a step.

No model is known by name: its own methods are asked what they would give it next.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.target import compat

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")  # the first replaces the others
_USUAL = {*CACHE_KEYWORDS, "use_cache", "logits_to_keep", "cache_position"}
_TYPES = "token_type_ids"
_DATA = Tensor | bool | int | float | str | None


class Names(NamedTuple):
    """The names of the arguments that describe the text being written."""

    ids: str = "input_ids"
    mask: str = "attention_mask"
    positions: str = "position_ids"

    @classmethod
    def of(cls, module: Any) -> "Names":
        prefix = "decoder_" if module.config.is_encoder_decoder else ""
        return cls(*(prefix + name for name in cls()))

    def others(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The inputs that hold something, and are none of these, the cache or its settings."""
        return {
            name: value
            for name, value in inputs.items()
            if name not in (*self, *_USUAL) and any(v is not None for v in tree_leaves(value))
        }


@dataclass(frozen=True)
class ExtraInputs:
    """A call's inputs beside its tokens, as its prefill and its steps get them.

    A row's id is its index in the call. The probe's rows wrap around.
    """

    rows: int = 1
    prompt: dict[str, Any] = field(default_factory=dict)  # as the prefill gets them
    types: dict[str, Tensor] = field(default_factory=dict)  # those with a number for each token
    has_positions: bool = False
    # With 3-D positions, [axes, rows, 1]: how far each axis is ahead of the last.
    offsets: Tensor | None = None
    held: dict[str, Any] = field(default_factory=dict)  # as generate() has them after the prefill
    steps: dict[str, Any] = field(default_factory=dict)  # as a step of one token gets them
    token_axes: dict[str, int] = field(default_factory=dict)  # of those that cover each token
    source: Tensor | None = None  # what the encoder was given, if there is one
    unforeseeable: str | None = None  # an input whose value in later steps we cannot tell

    @classmethod
    def of(
        cls, module: Any, ids: Tensor, inputs: dict[str, Any], source: Tensor | None = None
    ) -> "ExtraInputs":
        """Sorts the inputs that generate() has prepared."""
        names = Names.of(module)
        prompt = names.others(inputs)
        positions = inputs.get(names.positions)
        offsets = None
        if positions is not None and positions.ndim == 3:
            offsets = (positions - positions[-1])[..., -1:].expand(-1, len(ids), -1)
        types = {
            name: value
            for name, value in prompt.items()
            if isinstance(value, Tensor) and value.shape == ids.shape and _TYPES in name
        }
        steps = _foresee(module, ids, inputs, prompt) if prompt else {}
        return cls(len(ids), prompt, types, positions is not None, offsets, source=source, **steps)

    @property
    def has_media(self) -> bool:
        return len(self.prompt) > len(self.types)

    @cached_property
    def signature(self) -> Hashable:
        """A key that holds all about these inputs that a probe's verdict depends on."""
        values = {name: self.steps[name] for name in self.token_axes}
        values |= {f"last {name}": value[:, -1] for name, value in self.types.items()}
        return (
            *((name, isinstance(v, bool | int | str) and v) for name, v in self.steps.items()),
            *((name, *value.unique().tolist()) for name, value in values.items()),
            self.offsets is not None and len(self.offsets),
            self.has_positions and bool(self.steps),
        )

    def for_pass(self, rows: Sequence[Id], width: int) -> dict[str, Any]:
        steps = self.select(self.steps, rows)
        return steps | {
            name: _widened(steps[name], axis, width) for name, axis in self.token_axes.items()
        }

    def constant(self, rows: Sequence[Id]) -> dict[str, Any]:
        """The inputs that every pass gets unchanged."""
        steps = {name: value for name, value in self.steps.items() if name not in self.token_axes}
        return self.select(steps, rows)

    def laid_out(self, positions: Tensor, rows: Sequence[Id]) -> Tensor:
        """Gives positions [rows, width] all the axes that the model counts."""
        if self.offsets is None:
            return positions
        offsets = self.offsets if self._are_all(rows) else self.offsets[:, self._indices(rows)]
        return positions + offsets.to(positions.device)

    def select(self, inputs: dict[str, Any], rows: Sequence[Id]) -> dict[str, Any]:
        if not inputs or self._are_all(rows):
            return inputs
        indices = self._indices(rows)

        def rows_of(tensor: Tensor) -> Tensor:
            return tensor[indices] if tensor.shape[:1] == (self.rows,) else tensor

        return tree_map_only(Tensor, rows_of, inputs)

    def _are_all(self, rows: Sequence[Id]) -> bool:
        return list(rows) == list(range(self.rows))

    def _indices(self, rows: Sequence[Id]) -> list[int]:
        return [row % self.rows for row in rows]


NO_EXTRA = ExtraInputs()


def _foresee(
    module: Any, ids: Tensor, inputs: dict[str, Any], extra: dict[str, Any]
) -> dict[str, Any]:
    """The fields of `ExtraInputs` about steps, found by preparing passes of one token and two."""
    for name, value in extra.items():  # an iterator, say, would be used up here
        if not all(isinstance(part, _DATA) for part in tree_leaves(value)):
            return {"unforeseeable": name}
    names = Names.of(module)
    inputs = dict(inputs)
    found = []
    try:
        for width in (1, 2):
            inputs = compat.inputs_after(module, compat.CausalLMOutput(), inputs)
            step = module.prepare_inputs_for_generation(
                torch.nn.functional.pad(ids, (0, width)), next_sequence_length=width, **inputs
            )
            for name in step.keys() & extra.keys():  # some releases leave it to the model to cut
                if _TYPES in name and step[name] is not None:
                    step[name] = step[name][..., -width:]
            found.append((names.others(inputs), names.others(step)))
    except Exception:  # they need the outputs of a real pass
        return {"unforeseeable": next(iter(extra))}
    (held, one_token), (_, two_tokens) = found
    token_axes = {}
    for name in one_token | two_tokens:
        first, second = one_token.get(name), two_tokens.get(name)
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            for axis, sizes in enumerate(zip(first.shape, second.shape, strict=False)):
                if sizes == (1, 2):
                    first = _widened(first, axis, 2)
                    token_axes[name] = axis
        if not is_same(first, second):
            return {"unforeseeable": name}
    return {"held": held, "steps": one_token, "token_axes": token_axes}


def _widened(tensor: Tensor, axis: int, width: int) -> Tensor:
    return tensor.repeat([width if index == axis else 1 for index in range(tensor.ndim)])


def is_same(left: Any, right: Any) -> bool:
    lefts, rights = tree_leaves(left), tree_leaves(right)
    return len(lefts) == len(rights) and all(
        a is b or (type(a) is type(b) and (a.equal(b) if isinstance(a, Tensor) else a == b))
        for a, b in zip(lefts, rights, strict=True)
    )
