"""A small MLP in NumPy, which answers in microseconds and never waits for an accelerator."""

from dataclasses import dataclass

import numpy as np

from hf_hybrid_spec.policy.native import structs

_BLOCK = 48  # BLAS starts threads for larger products, and those would fight PyTorch's
_TILE = 32  # as in native/network.h


@dataclass(frozen=True)
class PayoffNetwork:
    layers: list[tuple[np.ndarray, np.ndarray]]  # weight [inputs, outputs] and bias

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """The network's one output for each row of `features` [rows, features]."""
        if len(features) > _BLOCK:
            blocks = range(0, len(features), _BLOCK)
            return np.concatenate([self(features[start : start + _BLOCK]) for start in blocks])
        *hidden, (last_weight, last_bias) = self.layers
        for weight, bias in hidden:
            features = np.maximum(features @ weight + bias, 0)
        return (features @ last_weight + last_bias)[:, 0]

    def native(self, inputs: int) -> structs.Network:
        """A copy for one thread's native code, with hidden layers widened to whole tiles."""
        widths = [inputs]
        parts = []
        given = inputs  # the width of the last layer so far, before it was widened
        for index, (weight, bias) in enumerate(self.layers, 1):
            if bias.ndim != 1 or weight.shape != (given, len(bias)):
                raise ValueError(f"Layer {index} of the `predictor` does not fit its inputs.")
            given = len(bias)
            outputs = given if index == len(self.layers) else given + -given % _TILE
            layer = np.zeros((widths[-1] + 1, outputs), np.float32)
            layer[: len(weight), :given] = weight
            layer[-1, :given] = bias
            parts.append(layer.ravel())
            widths.append(outputs)
        if not parts or given != 1:
            raise ValueError("The last layer of the `predictor` must have one output.")
        values, packed, places = np.empty((3, max(widths)), np.float32)
        network = structs.Network(hidden_layers=len(parts) - 1)
        network.point(parameters=np.concatenate(parts), widths=np.array(widths, np.int32))
        network.point(values=values, packed=packed, places=places)
        return network

    def tensors(self, name: str) -> dict[str, np.ndarray]:
        return {
            f"{name}.{index}.{kind}": np.ascontiguousarray(array)
            for index, layer in enumerate(self.layers)
            for kind, array in zip(("weight", "bias"), layer, strict=True)
        }

    @classmethod
    def from_tensors(
        cls, tensors: dict[str, np.ndarray], name: str, inputs: int
    ) -> "PayoffNetwork":
        layers: list[tuple[np.ndarray, np.ndarray]] = []
        while f"{name}.{len(layers)}.weight" in tensors:
            prefix = f"{name}.{len(layers)}"
            weight, bias = tensors[f"{prefix}.weight"], tensors.get(f"{prefix}.bias")
            if bias is None or bias.ndim != 1 or weight.shape != (inputs, len(bias)):
                raise ValueError(f"{prefix} has a missing or misshapen tensor")
            if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
                raise ValueError(f"{prefix} holds NaN or infinite weights")
            layers.append((weight.astype(np.float32), bias.astype(np.float32)))
            inputs = len(bias)
        if inputs != 1:
            raise ValueError(f"{name}.{len(layers)}.weight is missing")
        return cls(layers)
