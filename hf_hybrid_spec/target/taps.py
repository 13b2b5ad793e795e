"""The target's hidden states, for the drafters that read them."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.target.intercepts import intercepting

Place = tuple[nn.Module, bool]  # a module, and whether its output is meant or its input
# What the fused decoder can show beside the numbered states: the final norm's output, and with a
# layer's number, the keys and the values that it caches.
OUTPUT, KEYS, VALUES = "output", "keys", "values"


def layer_stack(model: Any) -> str | None:
    """The name of the list of its decoder layers. An encoder may have as many."""
    total = model.config.get_text_config(decoder=True).num_hidden_layers
    lists = {
        module: name
        for name, module in model.named_modules()
        if type(module) is nn.ModuleList and len(module) == total
    }
    ordered = *model.get_decoder().modules(), *lists
    return next((lists[module] for module in ordered if module in lists), None)


def _decoder(model: Any) -> nn.Module:
    return model.get_submodule(str(layer_stack(model)).rpartition(".")[0])


def final_norm(model: Any) -> nn.Module:
    """The module that turns the last layer's output into the last of `hidden_states`."""
    return getattr(_decoder(model), "norm", None) or nn.Identity()


def normed(norm: nn.Module, states: Tensor) -> Tensor:
    """`states` after a norm of the target's, which may lie on another device."""
    weight = next(norm.parameters(), states)
    return norm(states if weight.is_meta else states.to(weight.device)).to(states)


class HiddenStateTap:
    """Records some of a model's hidden states as its passes run.

    State 0 is the first layer's input, and state i the output of the i-th layer.
    """

    def __init__(
        self, layers: Sequence[nn.Module], states: Sequence[int], decoder: nn.Module | None = None
    ) -> None:
        self.states = tuple(states)
        self._decoder = decoder
        self.places: list[Place] = [(layers[max(state - 1, 0)], state > 0) for state in states]
        self.names: tuple[Hashable, ...] = self.states  # the same, as the fused decoder has them
        self.heard: dict[Place, list[Any]] = {}
        self.works = True

    @classmethod
    def on(cls, model: Any, states: Sequence[int]) -> "HiddenStateTap":
        return cls(model.get_submodule(layer_stack(model)), states, _decoder(model))

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Records the states of this thread's passes, for `take` to return."""
        self.heard = {place: [] for place in self.places}
        modules = {module for module, _ in self.places}
        if self._decoder is not None:
            modules.add(self._decoder)
        with intercepting({module: partial(self._heard_call, module) for module in modules}):
            yield
        if self.works and not all(self.heard.values()):
            self.works = False
            warnings.warn(
                "`assistant_model` is not drafting: the target's layers ran without their hooks, "
                "as they may when compiled.",
                stacklevel=2,
            )

    def _heard_call(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.hear(module, call, args, kwargs)

    def hear(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs one of the modules, and records its input or its output if that is wanted."""
        if module is self._decoder and "logits_to_keep" in kwargs:
            kwargs["logits_to_keep"] = 0  # or Gemma 4 skips the other tokens in its last layers
        output = call(*args, **kwargs)
        for is_output, state in (False, args), (True, output):
            heard = self.heard.get((module, is_output))
            if state is not None and heard is not None:
                heard.append(state if isinstance(state, Tensor) else state[0])
        return output

    def take(self) -> Tensor | None:
        """The recorded states [rows, tokens, states * width], or None if the tap does not work."""
        heard, self.heard = self.heard, {}
        if not self.works:
            return None
        states = [torch.cat(heard[place], 1) for place in self.places]
        return torch.cat([state.to(states[-1].device) for state in states], 2)
