"""The `speculator_options` of a `speculative_config`, checked."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hf_hybrid_spec.policy.context import PolicyConfig
from hf_hybrid_spec.policy.estimation.predictor import PayoffPredictor
from hf_hybrid_spec.policy.sources.history import History
from hf_hybrid_spec.policy.speculator import Speculator
from hf_hybrid_spec.storage.files import PathLike
from hf_hybrid_spec.storage.hub import check_names


@dataclass(frozen=True)
class Options:
    predictor: PathLike | None = None
    history: PathLike | bool | None = None
    threshold: float | None = None  # None: there is no drafter to choose instead

    @classmethod
    def of(cls, given: Mapping[str, Any] | None, has_drafter: bool) -> "Options":
        given = dict(given or {})
        check_names(given, cls)
        if given.get("threshold") is None:
            given["threshold"] = PolicyConfig.threshold if has_drafter else None
        elif not has_drafter:
            raise ValueError(
                "`threshold` chooses between the suffix cache and a drafter. Name an EAGLE-3 head "
                "or a draft model as the `model` of `speculative_config`, or leave it out."
            )
        return cls(**given)

    def __post_init__(self) -> None:
        if not isinstance(self.predictor, str | os.PathLike | None):
            raise TypeError(f"`predictor` must be a Hub id or a folder, not {self.predictor!r}.")
        if not isinstance(self.history, str | os.PathLike | bool | None):
            raise TypeError(
                f"`history` must be the path of a saved History, or False, not {self.history!r}."
            )
        if self.threshold is not None:
            PolicyConfig(threshold=self.threshold)  # which checks it

    def load(self, tokenizer: Any = None) -> Speculator:
        history: History | None
        if isinstance(self.history, bool | None):
            history = None if self.history is False else History()
        else:
            history = History.load(self.history, tokenizer)
        if self.predictor is None:
            return Speculator(history=history)
        return Speculator(PayoffPredictor.from_pretrained(self.predictor), history)
