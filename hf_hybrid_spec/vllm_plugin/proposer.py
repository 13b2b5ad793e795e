"""Our draft trees on vLLM's terms: requests in numbered slots, chains of one width, no logits."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, islice
from operator import mul
from typing import Any, NamedTuple

from hf_hybrid_spec.policy.context import PolicyConfig, PolicyContext, TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.policy.estimation.shapes import shapes_of
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.tree import DraftForest, DraftTree, RowState
from hf_hybrid_spec.vllm_plugin.options import Options

_FLAT = FixedCost({1: 1.0})  # vLLM verifies the whole width, unless it trims by itself
# The rule judges a chain of this many thresholds, as a narrow draft could never reach one. Much
# more would let a long tail make up for an unlikely start.
_REACH = 2.5
# The device waits while the host drafts, and in a large batch drafts gain less. So only this many
# requests are drafted for in a step, of which some places always go to those whose turn it is.
MAX_DRAFTED_ROWS, _EXPLORED_ROWS = 24, 4


class Chain(NamedTuple):
    tokens: list[int]
    confidences: list[float]  # each token's chance, given that those before it are accepted


class Proposer:
    """Gives each request the cache's likeliest chain, if its payoff reaches the threshold.

    The payoff is the number of tokens that are expected to be accepted.
    """

    def __init__(
        self, options: Options, width: int, max_rows: int, vocab_size: int, tokenizer: Any = None
    ) -> None:
        self.speculator = options.load(tokenizer)
        self._width = width
        self.rows: dict[Id, RowState] = {}
        self._threshold = options.threshold or 0
        self._stop_tokens: dict[Id, Collection[int]] = {}
        self._trees: dict[Id, DraftTree] = {}
        self._turns: dict[Id, None] = {}  # the request that has waited longest comes first
        self._payoffs: dict[Id, float] = {}  # of the last step's chains
        depth = int(min(_REACH * self._threshold, PolicyConfig.max_draft_tokens))
        self._config = PolicyConfig(max_draft_tokens=max(depth, width))
        target = TargetInfo(_FLAT, vocab_size, trees=False, padding=0.0)
        state = TargetState(shapes_of(tokenizer))
        context = PolicyContext(target, self._config, self.speculator.predictor, state)
        self._forest = DraftForest(context, min(max_rows, MAX_DRAFTED_ROWS))

    def add(
        self,
        slot: Id,
        tokens: Sequence[int],
        prompt_length: int,
        budget: int,
        stop_tokens: Collection[int] = (),
        salt: str | None = None,
    ) -> None:
        """Start a request in `slot`. Each `salt` has its own history.

        After a preemption, `tokens` goes on past the prompt.
        """
        if slot in self.rows:
            self._remove(slot)
        request = self.speculator.request(slot, tokens[:prompt_length], budget, salt=salt)
        request.tokens += tokens[prompt_length:]
        self.rows[slot] = RowState(request, self._config.sources)
        self._stop_tokens[slot] = stop_tokens
        self._turns[slot] = None

    def finish(self, slot: Id) -> None:
        """End a request. Its output joins the history, less what a step emitted past its end."""
        request, stop_tokens = self.rows[slot].request, self._stop_tokens[slot]
        output = request.output[: request.budget]
        stops = (length for length, token in enumerate(output, 1) if token in stop_tokens)
        request.finish(next(stops, len(output)))
        self._remove(slot)

    def keep_only(self, slots: Collection[Id]) -> None:
        """Drop all other requests. They were preempted, and will be added again if they resume."""
        for slot in self.rows.keys() - slots:
            self._remove(slot)

    def observe(self, emitted: Mapping[Id, list[int]]) -> None:
        for slot, tokens in emitted.items():
            self.rows[slot].request.tokens += tokens
            if (tree := self._trees.pop(slot, None)) is not None:
                tree.learn(tokens)

    def propose(self, slots: Collection[Id]) -> dict[Id, Chain]:
        """A chain of the full width for each request, except those left to the drafter."""
        slots = self._chosen(slots)
        rows = [(self.rows[slot], _room(self.rows[slot].request)) for slot in slots]
        self._trees = dict(zip(slots, self._forest.plant(rows), strict=True))
        if rows:
            self._forest.grow()
        chains = {}
        self._payoffs = {}
        for slot, tree in self._trees.items():
            nodes = tree.planned()
            chances = [node.conditional_probability for node in nodes]
            self._payoffs[slot] = sum(accumulate(chances, mul))
            if self._payoffs[slot] >= self._threshold:
                # Filler is verified like any token, so it must be one that the target can read.
                # vLLM's own -1 is only for places past the step's width: within it, it is embedded.
                filler = self.rows[slot].request.tokens[-1:] * self._width
                tokens = [node.token for node in nodes[: self._width]] + filler
                chances += [0.0] * self._width
                chains[slot] = Chain(tokens[: self._width], chances[: self._width])
        return chains

    def _chosen(self, slots: Collection[Id]) -> list[Id]:
        """The requests to draft for in this step. One that is copying keeps its place.

        No clock counts, as all ranks must agree.
        """
        if len(slots) <= MAX_DRAFTED_ROWS:
            return list(slots)
        paying = (slot for slot, payoff in self._payoffs.items() if payoff >= 1 and slot in slots)
        best = sorted(paying, key=lambda slot: -self._payoffs[slot])
        chosen = dict.fromkeys(best[: MAX_DRAFTED_ROWS - _EXPLORED_ROWS])
        waiting = (slot for slot in self._turns if slot in slots and slot not in chosen)
        chosen |= dict.fromkeys(islice(waiting, MAX_DRAFTED_ROWS - len(chosen)))
        for slot in chosen:
            self._turns[slot] = self._turns.pop(slot)
        return list(chosen)

    def _remove(self, slot: Id) -> None:
        del self.rows[slot], self._stop_tokens[slot], self._turns[slot]
        self._trees.pop(slot, None)
        if not self.rows:  # the forest holds the last step's requests
            self._forest.plant([])


def _room(request: Request) -> int:
    return request.budget - request.generated - 1
