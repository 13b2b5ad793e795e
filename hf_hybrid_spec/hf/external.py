"""Any `CandidateGenerator` as a policy for the engine."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.policy.draft import EXTERNAL, Draft, Id, Outcome
from hf_hybrid_spec.policy.protocols import Policy
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.session.session import Session
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.taps import HiddenStateTap


class OutputTap(HiddenStateTap):
    """Adds a generator's `model_kwargs_overrides` to the target's passes, and keeps the output."""

    def __init__(self, target: nn.Module, overrides: dict[str, Any]) -> None:
        super().__init__([], ())
        self.places, self._overrides = [(target, True)], overrides

    def hear(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.heard[module, True].append(output := call(*args, **kwargs | self._overrides))
        return output

    def take(self) -> None:
        return None

    def output(self, width: int) -> Any:
        """The output as if of one pass over `width` tokens. Ours may be several, or be wider."""
        (outputs,) = self.heard.values()
        if getattr(outputs[-1], "hidden_states", None):
            outputs[-1].hidden_states = tuple(
                None if parts[0] is None else torch.cat(parts, -2)[..., -width:, :]
                for parts in zip(*(output.hidden_states for output in outputs), strict=True)
            )
        return outputs[-1]


def output_tap(generator: Any, model: Any) -> OutputTap | None:
    """For a generator that reads the target's outputs, such as its hidden states."""
    if not getattr(generator, "requires_model_outputs", False):
        return None
    return OutputTap(model, dict(getattr(generator, "model_kwargs_overrides", None) or {}))


class ExternalPolicy(Policy):
    """One row, one chain. A draft is cut where it leaves the vocabulary or is too long."""

    def __init__(self, generator: Any, cap: int, session: Session) -> None:
        super().__init__()
        self._generator, self._session, self._runner = generator, session, session.runner
        self._target = target = session.model
        self._vocabulary, self._cap = range(target.vocab_size), cap
        self._given: dict[str, Any] = {}  # to `get_candidates`, as Transformers' own loop does
        if isinstance(target.tap, OutputTap) and (prompts := session.backend.use.prompts):
            inputs = dict(prompts.inputs)
            self._given = {"model_kwargs": inputs, "model_outputs": None, "n_last_matches": 0}

    def add(self, request: Request) -> None:
        """Such a generator is first asked before the prefill, which here verifies no draft."""
        super().add(request)
        if self._given:
            ids = self._session.sequences[0].sampler.ids()
            self._generator.get_candidates(ids, **self._given, is_first_iteration=True)

    def propose(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        ids = self._session.sequences[0].sampler.ids()
        given = self._given and self._given | {"is_first_iteration": False}
        result = self._generator.get_candidates(ids, **given)
        candidates = result[0] if isinstance(result, tuple | list) and result else None
        if not (isinstance(candidates, Tensor) and candidates.ndim == 2 and len(candidates) == 1):
            raise TypeError(
                f"{type(self._generator).__name__}.get_candidates must return a pair: the ids "
                "followed by the draft, as a [1, length] tensor, and logits or None."
            )
        tokens = candidates[0, ids.shape[1] :][: min(max_depth[0], self._cap)].long().tolist()
        return {0: Draft.chain(list(takewhile(self._vocabulary.__contains__, tokens)), EXTERNAL)}

    def observe(self, outcomes: dict[Id, Outcome], seconds: float | None = None) -> None:
        ids = self._session.sequences[0].sampler.ids()
        matches, forward = len(outcomes[0].path), self._runner.last
        if isinstance(tap := self._target.tap, OutputTap):
            output = tap.output(ids.shape[1] if forward is None else 1 + len(outcomes[0].draft))
            before = self._given["model_kwargs"]
            inputs = compat.inputs_after(self._target.module, output, before, matches + 1)
            self._given.update(model_kwargs=inputs, model_outputs=output, n_last_matches=matches)
        if forward is not None:  # the prefill verified no draft
            self._generator.update_candidate_strategy(ids, forward.logits[None].float(), matches)
