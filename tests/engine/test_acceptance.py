"""Cases worked by hand."""

import torch

from hf_hybrid_spec.engine.acceptance import accept
from hf_hybrid_spec.engine.logits import TargetLogits
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.engine.sampler import Sampler, SamplingConfig
from hf_hybrid_spec.engine.sequence import Sequence, Stopping
from hf_hybrid_spec.policy.draft import ROOT, Draft
from hf_hybrid_spec.policy.request import Request

# 1 -> (2 | 3 -> 4), and 5 beside 1.
TREE = Draft(
    [1, 5, 2, 3, 4], [ROOT, ROOT, 0, 0, 3], ["suffix", "suffix", "suffix", "model", "model"]
)


def walked(*choices, budget=10, eos=(), lockstep=False, processors=()):
    """Each of `choices` holds a row's likeliest token after ROOT and after each node."""
    logits = torch.nn.functional.one_hot(torch.tensor(choices).flatten(), 10).float()
    forward = Forward(logits, {row: 6 * row for row in range(len(choices))})
    drafts, sequences = dict.fromkeys(forward.starts, TREE), {}
    for row in drafts:
        request = Request(row, [9], budget, None)
        sampler = Sampler(request, torch.tensor([[9]]), SamplingConfig(processors=processors))
        sequences[row] = Sequence(request, sampler, Stopping(frozenset(eos)))
    outcomes = accept(sequences, drafts, TargetLogits(forward, drafts), lockstep)
    assert all(sequences[row].output == outcome.tokens for row, outcome in outcomes.items())
    return [
        (outcome.path, outcome.tokens, sequences[row].sources) for row, outcome in outcomes.items()
    ]


DEEP, SHALLOW, NONE = [1, 3, 0, 0, 4, 8], [5, 0, 6, 0, 0, 0], [7, 2, 2, 2, 2, 2]


def test_each_row_follows_its_own_branch_and_adds_the_targets_token():
    assert walked(DEEP, SHALLOW, NONE) == [
        ([0, 3, 4], [1, 3, 4, 8], ["suffix", "model", "model", "target"]),
        ([1], [5, 6], ["suffix", "target"]),
        ([], [7], ["target"]),
    ]


def test_in_lockstep_the_first_miss_stops_all():
    assert [row[:2] for row in walked(DEEP, SHALLOW, lockstep=True)] == [
        ([0], [1, 3]),
        ([1], [5, 6]),
    ]


def test_nothing_follows_an_eos_or_the_budget():
    assert walked(DEEP, eos=[3])[0][:2] == walked(DEEP, budget=2)[0][:2] == ([0], [1, 3])


def test_a_processor_sees_each_token_once_and_can_turn_the_path():
    seen = []

    def ban(ids, scores):
        seen.append(ids[0].tolist())
        return scores.index_fill(1, torch.tensor([2]), 5.0) if len(seen) == 2 else scores

    assert walked(DEEP, processors=[ban])[0][:2] == ([0, 2], [1, 2, 0])
    assert seen == [[9], [9, 1], [9, 1, 2]]
