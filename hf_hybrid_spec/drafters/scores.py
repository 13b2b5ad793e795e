"""What a small model expects after each drafted path, for the length of one step."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from hf_hybrid_spec.engine.sampler import Chooser
from hf_hybrid_spec.policy.draft import ROOT, Draft, Path, TopK


class DraftScores:
    def __init__(self, chooser: Chooser, likeliest: Callable[[Tensor], list[TopK]]) -> None:
        self._chooser, self._likeliest = chooser, likeliest
        self.known: dict[int, dict[Path, tuple[TopK, Tensor]]] = defaultdict(dict)  # by row

    def read(self, scores: Tensor, places: list[tuple[int, Path]]) -> None:
        """Take [places, target vocabulary] of logits, as the call's processors and noise see it."""
        if not self._chooser.is_argmax:
            previews = zip(scores, places, strict=True)
            scores = torch.stack([self._chooser.preview(s, r, list(p)) for s, (r, p) in previews])
        for (row, path), top, own in zip(places, self._likeliest(scores), scores, strict=True):
            self.known[row][path] = {t: share for t, share in top.items() if share > 0}, own

    def tops(self, drafts: dict[int, Draft]) -> dict[int, dict[int, TopK]]:
        return {
            row: {node: self.known[row][path][0] for node, path in enumerate(draft.paths(), ROOT)}
            for row, draft in drafts.items()
        }

    def scores(self, row: int, path: Path) -> Tensor:
        return self.known[row][path][1]
