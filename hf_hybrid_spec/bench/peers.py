"""Other drafting methods as policies, so that they run in our verifier and in replay."""

from itertools import count

import numpy as np
import torch
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import EXTERNAL, Draft, Outcome
from hf_hybrid_spec.policy.estimation.node_features import Expander
from hf_hybrid_spec.training.replay import Recording
from hf_hybrid_spec.training.traces import Trace


class PromptLookup:
    """Transformers' own prompt lookup."""

    def __init__(self, length: int, session: PolicyContext) -> None:
        self._requests = session.requests
        self._lookup = PromptLookupCandidateGenerator(num_output_tokens=length, max_length=2**31)

    def allocate(self, room: dict[int, int]) -> dict[int, Draft]:
        drafts = {}
        for row, depth in room.items():
            ids = self._requests[row].tokens
            candidates, _ = self._lookup.get_candidates(torch.tensor([ids]))
            drafts[row] = Draft.chain(candidates[0, len(ids) :][:depth].tolist(), EXTERNAL)
        return drafts

    def observe(self, outcomes: dict[int, Outcome]) -> None:
        for row, outcome in outcomes.items():
            self._requests[row].advance(outcome, recycle=False)


class Arctic:
    """SuffixDecoding's own code, from `arctic-inference`. Call it with a session for a policy."""

    def __init__(self, warm: list[Trace], factor: float, least: float, tree: bool) -> None:
        try:
            from arctic_inference.suffix_decoding import SuffixDecodingCache
        except ImportError as error:
            raise ValueError("The arctic methods need the package arctic-inference.") from error
        self._cache = SuffixDecodingCache(max_tree_depth=64)
        self._options = {"max_spec_factor": factor, "min_token_prob": least, "use_tree_spec": tree}
        self._names, self._open = count(), list[int]()
        for trace in warm:
            name = self._start(trace.prompt_ids)
            self._cache.add_active_response(name, trace.output_ids)
            self._cache.stop_request(name)

    def __call__(self, session: PolicyContext) -> "Arctic":
        for name in self._open:  # every prompt starts from the same history
            self._cache.stop_request(name)
            self._cache.evict_cached_response(name)
        self._session = session
        self._open = [self._start(request.tokens) for request in session.requests]
        return self

    def allocate(self, room: dict[int, int]) -> dict[int, Draft]:
        drafts = {}
        for row, depth in room.items():
            context, most = self._session.requests[row].tokens[-64:], min(depth, 64)
            found = self._cache.speculate(self._open[row], context, most, **self._options)
            tokens = list(found.token_ids)
            drafts[row] = Draft(tokens, list(found.parents), [EXTERNAL] * len(tokens))
        return drafts

    def observe(self, outcomes: dict[int, Outcome]) -> None:
        for row, outcome in outcomes.items():
            self._cache.add_active_response(self._open[row], outcome.tokens)
            self._session.requests[row].advance(outcome, recycle=False)

    def _start(self, prompt: list[int]) -> int:
        name = next(self._names)
        self._cache.start_request(name, prompt)
        return name


class OraclePolicy:
    """The ceiling: of all that our free sources propose, it verifies only what will be accepted."""

    def __init__(self, recording: Recording, session: PolicyContext) -> None:
        self._recording, self._session = recording, session
        self._expander = Expander(recording.request, session.sources, session.shapes, 2**31)

    def allocate(self, room: dict[int, int]) -> dict[int, Draft]:
        node, tokens = self._expander.root(), []
        for token in self._recording.ahead[:-1][: self._session.max_draft_tokens]:
            children = [child for child in self._expander.expand(node, 0) if child.token == token]
            if not children:
                break
            node = children[0]
            tokens.append(token)
        widths = np.arange(1, len(tokens) + 2)
        return {
            0: Draft.chain(tokens[: np.argmax(widths / self._session.cost.of(widths))], EXTERNAL)
        }

    def observe(self, outcomes: dict[int, Outcome]) -> None:
        self._recording.request.advance(outcomes[0], recycle=True)
