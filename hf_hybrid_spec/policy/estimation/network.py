"""A small MLP in NumPy, which answers in microseconds and never waits for an accelerator."""

from dataclasses import dataclass

import numpy as np

_BLOCK = 48  # BLAS starts threads for larger products, and those would fight PyTorch's


@dataclass(frozen=True)
class Network:
    layers: list[tuple[np.ndarray, np.ndarray]]  # weight [inputs, outputs] and bias

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """[rows, features] to [rows]."""
        if len(features) > _BLOCK:
            blocks = range(0, len(features), _BLOCK)
            return np.concatenate([self(features[start : start + _BLOCK]) for start in blocks])
        *hidden, (last_weight, last_bias) = self.layers
        for weight, bias in hidden:
            features = np.maximum(features @ weight + bias, 0)
        return (features @ last_weight + last_bias)[:, 0]

    def tensors(self, name: str) -> dict[str, np.ndarray]:
        return {
            f"{name}.{index}.{kind}": np.ascontiguousarray(array)
            for index, layer in enumerate(self.layers)
            for kind, array in zip(("weight", "bias"), layer, strict=True)
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, np.ndarray], name: str, inputs: int) -> "Network":
        layers: list[tuple[np.ndarray, np.ndarray]] = []
        while (prefix := f"{name}.{len(layers)}") + ".weight" in tensors:
            weight, bias = tensors[f"{prefix}.weight"], tensors.get(f"{prefix}.bias")
            if bias is None or bias.ndim != 1 or weight.shape != (inputs, len(bias)):
                raise ValueError(f"{prefix} has a missing or misshapen tensor")
            if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
                raise ValueError(f"{prefix} holds NaN or infinite weights")
            layers.append((weight.astype(np.float32), bias.astype(np.float32)))
            inputs = len(bias)
        if inputs != 1:
            raise ValueError(f"{prefix}.weight is missing")
        return cls(layers)
