"""Profiling a companion ahead of time: how much S and A say about the target's acceptance."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.drafters.companion.model import agreement
from hf_hybrid_spec.drafters.companion.table import AgreementTable, Bins
from hf_hybrid_spec.target.model import CausalLM

OVERLAP, RATIO, ACCEPTED, CONFIDENCE = range(4)  # the columns of a profile


@torch.no_grad()
def profile(
    trace: Trace, drafter: Any, companion: Any, target: Any = None, temperature: float = 0
) -> np.ndarray:
    """S, A, acceptance and the drafter's confidence at each output position: [positions, 4].

    Under sampling, `target` draws with the same noise as the others.
    """
    models = [CausalLM(module) for module in (drafter, companion, target) if module is not None]
    ids = (trace.prompt_ids + trace.output_ids)[: min(model.position_limit for model in models)]
    count = len(ids) - len(trace.prompt_ids)
    if count < 1:
        return np.empty((0, 4), np.float32)
    vocab = min(model.vocab_size for model in models)
    scores = [_logits(model, ids[:-1], count)[:, :vocab] for model in models]
    emitted = torch.tensor(ids[-count:])
    if temperature:
        noise = -torch.empty_like(scores[0]).exponential_().log()
        scores = [logits / temperature + noise for logits in scores]
        emitted = scores[2].argmax(1)
    token, overlap, ratio, confidence = agreement(*scores[:2]).T
    return torch.stack([overlap, ratio, (token == emitted).float(), confidence], 1).numpy()


def _logits(model: CausalLM, ids: list[int], last: int) -> Tensor:
    known = [token if token < model.vocab_size else 0 for token in ids]
    positions = list(range(len(ids)))
    return model([0], [known], None, [positions], model.new_cache(), last)[0].float().cpu()


def information(train: np.ndarray, test: np.ndarray) -> tuple[float, dict[str, float]]:
    """The bits of uncertainty about acceptance in `test`, and those that each signal removes.

    Every table is counted on `train`, so finer cells cannot flatter a signal.
    """
    labels = test[:, ACCEPTED]
    chances = {
        "S and A": AgreementTable(train[:, :3]).chances(test[:, :2]),
        "S alone": _by_one(train, test, OVERLAP),
        "the drafter's top probability alone": _by_one(train, test, CONFIDENCE),
    }
    whole = _bits(np.full(len(labels), labels.mean()), labels)
    return whole, {name: whole - _bits(predicted, labels) for name, predicted in chances.items()}


def _by_one(train: np.ndarray, test: np.ndarray, column: int) -> np.ndarray:
    bins = Bins.of(train[:, [column, column]])
    known = bins.cells(train[:, [column, column]])
    asked = bins.cells(test[:, [column, column]])
    counts = np.bincount(known, minlength=len(bins))
    hits = np.bincount(known, train[:, ACCEPTED], minlength=len(bins))
    return ((hits + 10 * train[:, ACCEPTED].mean()) / (counts + 10))[asked]


def _bits(chances: np.ndarray, labels: np.ndarray) -> float:
    return float(-np.log2(np.where(labels > 0, chances, 1 - chances).clip(1e-6)).mean())
