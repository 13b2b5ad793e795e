"""The companion: a second small model that scores a whole draft in one pass."""

import torch
from torch import Tensor

from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.companion.table import Agreement
from hf_hybrid_spec.policy.draft import ROOT, Draft, Id


def agreement(drafted: Tensor, companion: Tensor) -> Tensor:
    """Compare the draft model's scores (q) with the companion's (c), both [positions, vocab].

    Returns [positions, 4]: the drafted token, S, A and q(token).
    """
    q = drafted.float().softmax(1)
    c = companion.to(drafted.device).float().softmax(1)
    confidence, token = q.max(1)
    ratio = (c.gather(1, token[:, None])[:, 0] / confidence).clamp(max=1)
    overlap = q.minimum(c).sum(1).clamp(max=1)
    return torch.stack([token.float(), overlap, ratio, confidence], 1).nan_to_num()


class ModelCompanion:
    """Compares a second model's scores with those of the drafter, at every node of a draft.

    Under sampling, both models' scores hold the noise that the target will use. Nothing here
    reaches the target's choice, so trimming by it cannot bias the output.
    """

    def __init__(self, drafter: BaseDrafter, companion: BaseDrafter) -> None:
        self._drafter, self._companion = drafter, companion
        drafter.keeps_scores = True
        self.trees, self.cost = companion.trees, companion.cost
        self.max_depth, self.backlog = companion.max_depth, companion.backlog

    @property
    def prefill_seconds(self) -> float:
        return self._companion.prefill_seconds

    def judge(self, drafts: dict[Id, Draft]) -> dict[Id, dict[int, Agreement]]:
        result: dict[Id, dict[int, Agreement]] = {}

        def read() -> None:
            known = self._companion.known
            if all(path in known[id] for id, draft in drafts.items() for path in draft.paths()):
                result.update(self._agreements(drafts))

        self._companion.reader = read  # so that its pass is read once, and timed with that wait
        try:
            self._companion.run(drafts)
        finally:
            self._companion.reader = None
        return result or self._agreements(drafts)

    def _agreements(self, drafts: dict[Id, Draft]) -> dict[Id, dict[int, Agreement]]:
        places = [
            (row, node, path)
            for row, draft in drafts.items()
            for node, path in enumerate(draft.paths(), ROOT)
        ]
        drafted = torch.stack([self._drafter.scores(row, path) for row, _, path in places])
        judged = torch.stack([self._companion.scores(row, path) for row, _, path in places])
        agreements = agreement(drafted, judged).tolist()
        result: dict[int, dict[int, Agreement]] = {row: {} for row in drafts}
        for (row, node, _), (token, overlap, ratio, _) in zip(places, agreements, strict=True):
            result[row][node] = Agreement(int(token), overlap, ratio)
        return result
