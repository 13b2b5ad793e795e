"""The `scores` and `logits` of a call whose rows went at their own pace, put into columns."""

from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.engine.sequence import Sequence

ByColumn = tuple[Tensor, ...]  # each [rows, vocab]


def returned_columns(
    sequences: list[Sequence], ids: Tensor, processors: Any
) -> tuple[ByColumn, ByColumn]:
    """The scores and the logits, as far as they are wanted. This empties the sequences' reports.

    `ids` are the call's result, and `processors` must all be stateless.
    """
    report, start = sequences[0].report, sequences[0].sampler.prompt.shape[1]
    scores, logits = [], []
    for place in range(ids.shape[1] - start):
        if report.wants_scores:
            scores.append(_scores(sequences, place, ids[:, : start + place], processors))
        if report.wants_logits:
            logits.append(_logits(sequences, place, ids.device))
        for sequence in sequences:
            sequence.report.logits.pop(place, None)
            sequence.report.scores.pop(place, None)
    return tuple(scores), tuple(logits)


def _logits(sequences: list[Sequence], place: int, device: torch.device) -> Tensor:
    rows = [sequence.report.logits[place] for sequence in sequences]
    return torch.stack(rows).to(device, torch.float32)


def _scores(sequences: list[Sequence], place: int, ids: Tensor, processors: Any) -> Tensor:
    """A CPU has worked out all but those of the padding already, and an accelerator none."""
    if not any(place in sequence.report.scores for sequence in sequences):
        return processors(ids, _logits(sequences, place, ids.device))
    rows = []
    for row, sequence in enumerate(sequences):
        scores = sequence.report.scores.get(place)
        if scores is None:
            scores = _logits([sequence], place, ids.device)
            for processor in sequence.sampler.config.processors:
                scores = processor(ids[row : row + 1], scores)
        rows.append(scores.flatten())
    return torch.stack(rows)
