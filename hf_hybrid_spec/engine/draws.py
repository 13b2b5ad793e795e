"""Choosing tokens at every node of a pass, so that an accelerator is waited for only once."""

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.engine.sampler import Sampler, highest
from hf_hybrid_spec.engine.scoring import Scorer
from hf_hybrid_spec.engine.stream import DrawsAhead
from hf_hybrid_spec.engine.transfer import Upload, rows_of
from hf_hybrid_spec.policy.draft import Draft, Id, Path

_MAX_PLACES = 256  # drawn together; sorting for top-p takes several times the scores' memory


class Draws:
    """The token that some rows' samplers would choose after ROOT and after each node.

    Make it before the pass, whose upload it then shares. A row that samples from the global stream
    must be the only one.
    """

    def __init__(self, samplers: dict[Id, Sampler], drafts: dict[Id, Draft]) -> None:
        self.sizes: dict[Id, int] = {}  # the places of each row that it draws for
        places = list[tuple[Sampler, Path]]()
        masks = list[np.ndarray | None]()
        for id, sampler in samplers.items():
            paths, masker = drafts[id].paths(), sampler.config.masker
            allowed = (
                [None] * len(paths)
                if masker is None
                else masker.masks(sampler.request.output, paths)
            )
            if allowed is not None:
                self.sizes[id] = len(paths)
                places += [(sampler, path) for path in paths]
                masks.extend(allowed)
        parts = (slice(start, start + _MAX_PLACES) for start in range(0, len(places), _MAX_PLACES))
        self._scorers = [Scorer(places[part], masks[part]) for part in parts]
        self._depths: Upload | None = None  # of the places, if they draw from the global stream
        self._ahead: DrawsAhead | None = None
        if places and (sampler := places[0][0]).uses_global_stream:
            depths = [len(path) for _, path in places]
            self._depths, self._deepest = Upload(depths, sampler.prompt.device), max(depths)

    def __call__(self, forward: Forward) -> tuple[list[int], Tensor]:
        """Places of `forward`, and their tokens, which mean nothing after logits that hold NaN."""
        starts = forward.starts
        places = [starts[id] + node for id, size in self.sizes.items() for node in range(size)]
        tokens = []
        for number, scorer in enumerate(self._scorers):
            part = slice(number * _MAX_PLACES, (number + 1) * _MAX_PLACES)
            # Some processors raise on NaN, which a wrong guess alone may have caused.
            logits = rows_of(forward.logits, places[part]).nan_to_num_(0.0, 0.0, -torch.inf)
            if self._depths is None:
                tokens.append(scorer.tokens(logits))
            else:
                tokens.append(self._from_stream(scorer(logits), self._depths.get()[part]))
        return places, torch.cat(tokens)

    def keep(self, count: int) -> None:
        """So many of the tokens have been emitted."""
        if self._ahead is not None:
            self._ahead.keep(count)

    def _from_stream(self, scores: Tensor, depths: Tensor) -> Tensor:
        if self._ahead is None:
            self._ahead = DrawsAhead(self._deepest + 1, scores.shape[1], scores.device)
        return highest(scores.softmax(1) / self._ahead.exponentials[depths])
