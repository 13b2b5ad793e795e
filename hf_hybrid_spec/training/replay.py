"""Replaying traces through the code that decoding runs, with the recording as the target."""

import random
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass

import numpy as np

from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.policy.context import PolicyContext, TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.draft import RECYCLED, ROOT, SUFFIX, Draft, Id, Outcome, TopK
from hf_hybrid_spec.policy.estimation.chain_features import (
    CHAIN_FEATURES,
    RecentChains,
    described_chain,
)
from hf_hybrid_spec.policy.estimation.network import PayoffNetwork
from hf_hybrid_spec.policy.estimation.node_features import NODE_FEATURES
from hf_hybrid_spec.policy.estimation.shapes import TokenShapes
from hf_hybrid_spec.policy.protocols import Policy
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.tree import MIN_PROPOSAL, DraftForest, RowState
from hf_hybrid_spec.policy.sources.history import History, store_of
from hf_hybrid_spec.policy.sources.suffix_index import DEPTH

REPEATED = 0.15  # of the traces; a network that never saw an exact repeat would doubt one


def copy_of(history: History) -> History:
    """A history that starts out the same and then goes its own way."""
    twin = History(history.max_tokens)
    store_of(twin).index = store_of(history).index.copy()
    store_of(twin).recycled = copy(store_of(history).recycled)
    return twin


class Recording:
    """A trace in the place of a target. It knows the top tokens along its own path only."""

    def __init__(self, trace: Trace, history: History | None, id: Id = 0) -> None:
        self.request = Request(id, trace.prompt_ids, trace.max_new_tokens, history)
        self._output, self._tops = trace.output_ids, trace.tops()

    @property
    def ahead(self) -> list[int]:
        start = self.request.generated
        return self._output[start : start + DEPTH + 1]

    @property
    def max_depth(self) -> int:
        return self.request.budget - self.request.generated - 1

    def verify(self, draft: Draft) -> Outcome:
        """Emit what a pass over `draft` would."""
        ahead, start = self.ahead, self.request.generated
        path = draft.follow(ahead)
        tops: dict[int, TopK] = dict(
            zip([ROOT, *path], self._tops[start : start + len(ahead)], strict=False)
        )
        self.request.tokens += ahead[: len(path) + 1]
        return Outcome(draft, path, ahead[: len(path) + 1], tops)

    def skip(self, count: int) -> None:
        """Emit the next `count` tokens, as a pass that accepted all but the last would."""
        self.request.learn(self.verify(Draft.chain(self.ahead[: count - 1])), recycle=True)

    def skip_rest(self) -> None:
        while self.ahead:
            self.skip(DEPTH)

    def decode(self, policy: Policy) -> list[int]:
        """Run `policy` to the end, and return the width of each pass after the prefill."""
        widths = []
        policy.add(self.request)
        id = self.request.id
        policy.observe({id: self.verify(Draft())})
        while self.ahead:
            draft = policy.propose({id: self.max_depth})[id]
            widths.append(len(draft) + 1)
            policy.observe({id: self.verify(draft)})
        return widths


def warmed(traces: Iterable[Trace], start: History | None = None) -> History:
    """The history that a generator would have after writing these outputs. It adds to `start`."""
    history = start or History()
    outputs = []
    for trace in traces:
        Recording(trace, history).skip_rest()
        outputs.append(trace.output_ids)
    history.warm(outputs)
    return history


@dataclass
class Examples:
    features: np.ndarray  # [examples, features]
    labels: np.ndarray  # [examples]

    @classmethod
    def join(cls, parts: Iterable["Examples"]) -> "Examples":
        features, labels = zip(*((part.features, part.labels) for part in parts), strict=True)
        return cls(np.concatenate(features), np.concatenate(labels))


Drafted = tuple[float, np.ndarray, int]  # a chain's score, features and accepted length


def drafted_chains(recording: Recording, shapes: TokenShapes) -> list[Drafted | None]:
    """The cache's draft at every position, if it has one there."""
    chains: list[Drafted | None] = []
    recent = RecentChains()
    recording.skip(1)
    while recording.ahead:
        chain, features = described_chain(recording.request, recording.max_depth, recent, shapes)
        accepted = len(Draft.chain(chain.tokens).follow(recording.ahead))
        chains.append(None if features is None else (chain.score, features, accepted))
        recording.skip(1)
    return chains


def chain_examples(
    chains: list[Drafted | None], threshold: float, network: PayoffNetwork | None = None
) -> Examples:
    """One trace's drafts, labelled with the tokens that match what followed.

    The history features come from passes that take the draft when `network`, or without one its
    score, reaches `threshold`.
    """
    recent = RecentChains()
    rows, labels = [], []
    next_pass, taken = 0, None
    for position, chain in enumerate(chains):
        starts_pass = position == next_pass
        if starts_pass:
            recent.note(taken)
            next_pass, taken = position + 1, None
        if chain is not None:
            score, features, accepted = chain
            rows.append(recent.put_into(features))
            labels.append(accepted)
            if starts_pass and (network(rows[-1][None])[0] if network else score) >= threshold:
                next_pass, taken = next_pass + accepted, accepted
    return Examples(np.array(rows, "f4").reshape(-1, len(CHAIN_FEATURES)), np.array(labels, "f4"))


def node_examples(
    recording: Recording, shapes: TokenShapes, sources: frozenset[str], rng: random.Random
) -> Examples:
    """The proposals after every recorded token, labelled with whether they came next."""
    context = PolicyContext(TargetInfo(FixedCost({1: 1.0})), state=TargetState(shapes))
    forest = DraftForest(context)
    state = RowState(recording.request, sources)
    features, labels = [np.empty((0, len(NODE_FEATURES)), "f4")], []
    recording.skip(1)
    while recording.ahead:
        # Drafts are cut at random, as a cost curve would cut them.
        tokens = recording.ahead[: rng.choice((1, 2, 4, 8, 16, DEPTH))]
        (tree,) = forest.plant([(state, DEPTH)])
        families = tree.expand_along(tokens, MIN_PROPOSAL)
        for children, token in zip(families, tokens, strict=False):
            labels += [child.token == token for child in children]
        features.append(forest.features())
        tree.learn(tokens)
        recording.skip(len(families))
    return Examples(np.concatenate(features), np.array(labels, "f4"))


def sessions(
    traces: list[Trace], shapes: TokenShapes, warm: bool, rng: random.Random
) -> Iterator[tuple[Recording, TokenShapes, frozenset[str]]]:
    """The traces in random order, under set-ups that users have. Some prompts are sent twice.

    With `warm`, one history grows over all of them; otherwise it is cleared every few.
    """
    history = History()
    in_order = sorted(traces, key=lambda trace: (trace.workload, trace.id))
    for trace in rng.sample(in_order, len(traces)):
        times_sent = 2 if rng.random() < REPEATED else 1
        for _ in range(times_sent):
            if not warm and rng.random() < 0.3:
                history.clear()
            recording = Recording(trace, history)
            (sources,) = rng.choices([(SUFFIX, RECYCLED), (SUFFIX,), (RECYCLED,)], [8, 1.5, 0.5])
            yield recording, shapes if rng.random() < 0.9 else TokenShapes(), frozenset(sources)
            recording.skip_rest()
            recording.request.finish()
