"""Other drafting methods as policies, so that they run in our verifier and in replay."""

from itertools import count

import numpy as np
import torch

from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import EXTERNAL, Draft, Id, Outcome
from hf_hybrid_spec.policy.protocols import Policy
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.tree import DraftForest, RowState
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.training.replay import Recording


class PromptLookup(Policy):
    """Transformers' own prompt lookup."""

    def __init__(self, length: int, context: PolicyContext) -> None:
        super().__init__()
        self._lookup = compat.PromptLookup(num_output_tokens=length, max_length=2**31)

    def propose(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        drafts = {}
        for id, depth in max_depth.items():
            ids = self.requests[id].tokens
            candidates, _ = self._lookup.get_candidates(torch.tensor([ids]))
            drafts[id] = Draft.chain(candidates[0, len(ids) :][:depth].tolist(), EXTERNAL)
        return drafts


class Arctic(Policy):
    """SuffixDecoding's own code, from `arctic-inference`. Call it with a context for a policy."""

    def __init__(self, warm: list[Trace], factor: float, least: float, tree: bool) -> None:
        super().__init__()
        try:
            from arctic_inference.suffix_decoding import SuffixDecodingCache
        except ImportError as error:
            raise ValueError("The arctic methods need the package arctic-inference.") from error
        self._cache = SuffixDecodingCache(max_tree_depth=64)
        self._options = {"max_spec_factor": factor, "min_token_prob": least, "use_tree_spec": tree}
        self._names = count()
        self._open: dict[Id, int] = {}  # the cache's name for each of our requests
        for trace in warm:
            name = self._start(trace.prompt_ids)
            self._cache.add_active_response(name, trace.output_ids)
            self._cache.stop_request(name)

    def __call__(self, context: PolicyContext) -> "Arctic":
        for name in self._open.values():  # every prompt starts from the same history
            self._cache.stop_request(name)
            self._cache.evict_cached_response(name)
        self._open.clear()
        return self

    def add(self, request: Request) -> None:
        super().add(request)
        self._open[request.id] = self._start(request.tokens)

    def propose(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        drafts = {}
        for id, depth in max_depth.items():
            context = self.requests[id].tokens[-64:]
            found = self._cache.speculate(self._open[id], context, min(depth, 64), **self._options)
            tokens = list(found.token_ids)
            drafts[id] = Draft(tokens, list(found.parents), [EXTERNAL] * len(tokens))
        return drafts

    def observe(self, outcomes: dict[Id, Outcome], seconds: float | None = None) -> None:
        for id, outcome in outcomes.items():
            self._cache.add_active_response(self._open[id], outcome.tokens)

    def _start(self, prompt: list[int]) -> int:
        name = next(self._names)
        self._cache.start_request(name, prompt)
        return name


class OraclePolicy(Policy):
    """The ceiling: of all that our free sources propose, it verifies only what will be accepted."""

    def __init__(self, recording: Recording, context: PolicyContext) -> None:
        super().__init__()
        self._recording, self._context = recording, context
        self._forest = DraftForest(context)
        self._state = RowState(recording.request, context.config.sources)

    def propose(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        ahead = self._recording.ahead[:-1][: self._context.config.max_draft_tokens]
        (tree,) = self._forest.plant([(self._state, len(ahead))])
        tree.expand_along(ahead, 0)
        tokens = [node.token for node in tree.follow(ahead)]
        widths = np.arange(1, len(tokens) + 2)
        best = np.argmax(widths / self._context.target.cost.of(widths))
        return {0: Draft.chain(tokens[:best], EXTERNAL)}

    def observe(self, outcomes: dict[Id, Outcome], seconds: float | None = None) -> None:
        self._recording.request.learn(outcomes[0], recycle=True)
