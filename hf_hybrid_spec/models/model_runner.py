"""The runner that the engine and the drafters use: it picks the way to run, and guards it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.models.causal_lm import Prefilled
from hf_hybrid_spec.models.chain_runner import ChainRunner
from hf_hybrid_spec.models.profile import ProfiledModel
from hf_hybrid_spec.models.tree_runner import TreeRunner
from hf_hybrid_spec.policy.draft import Draft, Id


@dataclass(frozen=True)
class PreparedBatch:
    """The prompts as generate() has prepared them."""

    ids: Tensor
    config: Any
    inputs: dict[str, Any]  # the model's other inputs
    wants_cache: bool  # whether the caller gets to see the cache among them


class ModelRunner:
    """With hooks on the target, the first step is a plain one on the model's own cache.

    That shows the hooks that act only while decoding. Once one has acted, no draft is verified.
    """

    def __init__(
        self,
        model: ProfiledModel,
        batch: PreparedBatch | None = None,
        pads: bool = True,
        exact: bool = True,
    ) -> None:
        """`exact` is False for a drafter, whose hooks cannot change the output."""
        self._model, self._batch, self._watch = model, batch, model.watch
        self._trees = None if model.windows is None else TreeRunner(model, model.windows, pads)
        self._exact, self._rehearses = exact, exact and model.watch.sees_activations
        self._inner = ChainRunner(model) if self._rehearses else self._trees or ChainRunner(model)
        self._tokens: dict[Id, list[int]] = {}  # what each row has run after its prompt
        self._feeds: dict[Id, Draft] = {}
        self.last: Forward | None = None  # of the last pass over drafts
        self._given: Prefilled | None = None  # the cache that is wanted back
        if batch is not None and batch.wants_cache:
            model.watch.cache = batch.inputs[model.cache_keyword]

    @property
    def lockstep(self) -> bool:
        return self._inner.lockstep or self._is_plain

    def room(self, id: Id) -> int:
        return 1 if self._is_plain else self._inner.room(id)

    def prefill(self, prompts: dict[Id, list[int]]) -> Forward:
        with self._watch.watching():
            if (batch := self._batch) is None:
                forward = self._inner.prefill(prompts)
            else:
                forward, prefilled = self._model.prefill_prepared(
                    list(prompts), batch.ids, batch.config, batch.inputs
                )
                self._inner.adopt(prefilled)
                self._given = prefilled if batch.wants_cache else None
        self._tokens |= {id: [] for id in prompts}
        return forward

    def forward(self, feeds: dict[Id, Draft], skip: int = 0) -> Forward:
        self.last = None  # frees the last logits before the next are made
        with self._watch.watching():
            self.last = forward = self._inner.forward(feeds, skip)
        self._feeds, self._watch.compares, forward.void = feeds, False, self._is_plain
        return forward

    def commit(self, paths: dict[Id, list[int]]) -> None:
        self._inner.commit(paths)
        for id, path in paths.items():
            self._tokens[id] += [self._feeds[id].tokens[node] for node in path]
        if self._rehearses and self._watch.reason is None:
            self._rehearses = False
            if self._trees is not None and isinstance(self._inner, ChainRunner):
                prefilled = self._inner.settle()
                self._inner = self._trees
                self._trees.adopt(prefilled)
                for id in set(prefilled.rows) - self._tokens.keys():
                    self._trees.release(id)

    def release(self, id: Id) -> None:
        if self._given is None:
            self._inner.release(id)
            del self._tokens[id]

    def close(self, outputs: list[list[int]] | None = None) -> None:
        """Hand back the cache, if it is wanted. Without `outputs`, the call has failed."""
        given, self._given = self._given, None
        if given is None:
            return
        if isinstance(self._inner, ChainRunner):
            self._inner.settle()
            return
        fed = [self._tokens[id] for id in given.rows]
        if outputs is None:
            wanted = [tokens[: min(map(len, fed))] for tokens in fed]
        else:
            wanted = [tokens[:-1] for tokens in outputs]
        self._inner.restore(given, fed, wanted, self._model.dtype)

    @property
    def _is_plain(self) -> bool:
        return self._rehearses or (self._exact and self._watch.reason is not None)
