"""Our policies under vLLM's terms: requests in numbered slots, chains of one width, no logits."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hf_hybrid_spec.policy.context import PolicyConfig, PolicyContext, TargetInfo, TargetState
from hf_hybrid_spec.policy.draft import SUFFIX, Draft, Id, Outcome
from hf_hybrid_spec.policy.estimation.shapes import shapes_of
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.cost import FixedCost
from hf_hybrid_spec.policy.scheduling.rules import OneSourceRule
from hf_hybrid_spec.policy.scheduling.tree import MIN_PROPOSAL, DraftTree, Forest, RowState
from hf_hybrid_spec.vllm_plugin.options import Options

_FLAT = FixedCost({1: 1.0})  # vLLM verifies the whole width, unless it trims by itself


class Chain(NamedTuple):
    tokens: list[int]
    confidences: list[float]  # each token's chance, given that those before it are accepted


@dataclass
class _Row:
    state: RowState
    stop_tokens: Collection[int]
    chain: Draft  # the last that was proposed, without filler
    tree: DraftTree | None = None  # where that came from, until the forest is planted again


class Proposer:
    """Without a threshold, every request gets its likeliest chain.

    With one, a request gets the cache's chain under the rule of Hybrid Verified Decoding, and is
    otherwise left to vLLM's drafter.
    """

    def __init__(
        self, options: Options, width: int, max_rows: int, vocab_size: int, tokenizer: Any = None
    ) -> None:
        self.speculator, self.width = options.load(tokenizer), width
        self.rows: dict[Id, _Row] = {}
        self._config = PolicyConfig(max_draft_tokens=width)
        target = TargetInfo(_FLAT, vocab_size, trees=False, padding=0.0)
        known = self.speculator.predictor, TargetState(shapes_of(tokenizer))
        self._forest = Forest(PolicyContext(target, self._config, *known), max_rows)
        self._rule: OneSourceRule | None = None
        if options.threshold is not None:
            # It judges the whole chain, or a width below the threshold would never reach it.
            config = PolicyConfig(policy="threshold", threshold=options.threshold)
            self._rule = OneSourceRule(PolicyContext(target, config, *known))

    def add(
        self,
        slot: Id,
        tokens: Sequence[int],
        prompt_length: int,
        budget: int,
        stop_tokens: Collection[int] = (),
    ) -> None:
        """After a preemption, `tokens` goes on past the prompt."""
        if slot in self.rows:
            self._remove(slot, 0)
        request = self.speculator.request(slot, tokens[:prompt_length], budget)
        request.tokens += tokens[prompt_length:]
        self.rows[slot] = _Row(RowState(request, self._config.sources), stop_tokens, Draft())
        if self._rule is not None:
            self._rule.add(request)

    def finish(self, slot: Id) -> None:
        """Its output joins the history, without what a last step emitted past its end."""
        row = self.rows[slot]
        output = row.state.request.output[: row.state.request.budget]
        stops = (at + 1 for at, token in enumerate(output) if token in row.stop_tokens)
        self._remove(slot, next(stops, len(output)))

    def keep_only(self, slots: Collection[Id]) -> None:
        """The others were preempted, and will be added again if they resume."""
        for slot in self.rows.keys() - slots:
            self._remove(slot, 0)

    def observe(self, emitted: Mapping[Id, list[int]]) -> None:
        for slot, tokens in emitted.items():
            row = self.rows[slot]
            row.state.request.tokens += tokens
            if row.tree is not None:
                row.tree.learn(tokens)
            if self._rule is not None:
                self._rule.observe({slot: Outcome(row.chain, row.chain.follow(tokens), tokens, {})})
            row.chain, row.tree = Draft(), None

    def propose(self, slots: Collection[Id]) -> dict[Id, Chain]:
        """Chains of the full width. Under the rule, the drafter's requests have none."""
        for row in self.rows.values():
            row.tree = None
        depths = {slot: _room(self.rows[slot].state.request) for slot in slots}
        if self._rule is None:
            trees = self._plant(depths)
            if trees:
                self._forest.grow()
            chosen = {slot: tree.planned_draft().tokens for slot, tree in trees.items()}
        else:
            drafts = self._rule.propose(depths)
            chosen = {slot: draft.tokens[: self.width] for slot, draft in drafts.items() if draft}
            for slot, tree in self._plant({slot: depths[slot] for slot in chosen}).items():
                tree.expand_along(chosen[slot], MIN_PROPOSAL)
            self._forest.score()
        return {slot: self._filled(self.rows[slot], tokens) for slot, tokens in chosen.items()}

    def _plant(self, depths: dict[Id, int]) -> dict[Id, DraftTree]:
        planted = self._forest.plant([(self.rows[slot].state, own) for slot, own in depths.items()])
        trees = dict(zip(depths, planted, strict=True))
        for slot, tree in trees.items():
            self.rows[slot].tree = tree
        return trees

    def _filled(self, row: _Row, tokens: list[int]) -> Chain:
        """Filler is verified like any token, so it must be one that the target can read."""
        assert row.tree is not None
        row.chain = Draft.chain(tokens, SUFFIX)
        chances = [node.conditional_probability for node in row.tree.follow(tokens)]
        filler = row.state.request.tokens[-1:] * (self.width - len(tokens))
        return Chain(tokens + filler, chances + [0.0] * (self.width - len(chances)))

    def _remove(self, slot: Id, length: int) -> None:
        request = self.rows.pop(slot).state.request
        if self._rule is None:
            request.finish(length)
        else:
            self._rule.remove(slot, length)


def _room(request: Request) -> int:
    return max(request.budget - request.generated - 1, 0)
