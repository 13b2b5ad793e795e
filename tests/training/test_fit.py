import random

import numpy as np
import pytest
from torch.nn.functional import mse_loss

from hf_hybrid_spec import History, PayoffPredictor
from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.policy.estimation.chain_features import CHAIN_FEATURES
from hf_hybrid_spec.policy.estimation.shapes import TokenShapes
from hf_hybrid_spec.training.evaluate import (
    DEFAULT,
    TRAINED,
    Evaluation,
    Quality,
    Result,
    held_out_chains,
    held_out_examples,
    split,
)
from hf_hybrid_spec.training.fit import fit_chains, fit_network
from hf_hybrid_spec.training.replay import (
    Examples,
    Recording,
    chain_examples,
    drafted_chains,
    warmed,
)


def trace(prompt, output):
    return Trace("1", "mine", "", len(output), prompt, output, [], [])


def test_a_label_is_the_length_that_the_target_would_accept():
    recording = Recording(trace([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5, 9, 9]), None)
    assert chain_examples(drafted_chains(recording, TokenShapes()), 6).labels.tolist() == [2, 1, 0]


def test_the_default_expects_most_of_an_answer_that_is_repeated_exactly():
    pick = random.Random(0)
    again = trace(*(pick.choices(range(2000), k=length) for length in (60, 120)))
    network = PayoffPredictor.default()._parts.chain
    examples = held_out_examples(
        network, held_out_chains([(again, warmed([again]), TokenShapes())])
    )
    assert examples.labels.mean() > 25
    assert network(examples.features).mean() > 0.7 * examples.labels.mean()


def test_the_fit_learns_what_the_suffix_score_cannot_see():
    """Outputs copy their prompts, but after a short prompt they slip every tenth token."""
    rng = random.Random(0)

    def made_up(length):
        prompt = rng.sample(range(100_000), length)
        slips = [length < 150 and index % 10 == 9 for index in range(100)]
        return trace(prompt, [t + slip * 10**6 for t, slip in zip(prompt, slips, strict=False)])

    train, test = ([made_up(length) for length in (100, 200) * n] for n in (20, 3))
    network = fit_chains([(train, TokenShapes())])
    chains = held_out_chains([(trace, History(), TokenShapes()) for trace in test])
    examples = held_out_examples(network, chains)
    ours, score = (Quality.of(judged, examples).figures() for judged in (network, None))
    assert min(ours["precision"], ours["recall"]) > 0.95
    assert ours["ranking"] > score["ranking"]


def test_no_prompt_is_both_trained_on_and_held_apart():
    traces = [trace([prompt], [output]) for prompt in range(20) for output in range(3)]
    ((kept, _),), (apart,) = split([(traces, TokenShapes())], 0.2)
    assert (len(kept), len(apart)) == (48, 12)
    assert not {t.prompt_ids[0] for t in kept} & {t.prompt_ids[0] for t in apart}


def test_tuning_starts_from_the_given_network():
    start, rng = PayoffPredictor.default()._parts.chain, np.random.default_rng(0)
    examples = Examples(rng.random((50, len(CHAIN_FEATURES)), "f4"), np.zeros(50, "f4"))
    tuned = fit_network(examples, mse_loss, 256, 0, start)
    assert tuned(examples.features) == pytest.approx(start(examples.features), abs=1e-3)


@pytest.mark.parametrize(
    ("gains", "better"),
    [([0.05, 0.04, 0.06], True), ([0.3, -0.2, 0.1], False), ([0.001] * 9, False), ([0.5], False)],
)
def test_only_a_clear_gain_counts_as_better(gains, better):
    results = {TRAINED: Result(None, None, np.array(gains)), DEFAULT: Result(None, None, 0)}
    assert ("no better" not in Evaluation(results, None).verdict()) == better
