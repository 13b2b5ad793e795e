import random

from hf_hybrid_spec import History
from hf_hybrid_spec.estimation.shapes import TokenShapes
from hf_hybrid_spec.training.evaluate import Quality, held_out_examples
from hf_hybrid_spec.training.fit import fit_chains
from hf_hybrid_spec.training.replay import Recording, chain_examples
from hf_hybrid_spec.training.traces import Trace


def trace(prompt, output):
    return Trace("1", "mine", "", len(output), prompt, output, [], [])


def test_a_label_is_the_length_that_the_target_would_accept():
    recording = Recording(trace([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5, 9, 9]), None)
    assert chain_examples(recording, TokenShapes(), 6).labels.tolist() == [2, 1, 0]


def test_the_fit_learns_what_the_suffix_score_cannot_see():
    """Outputs copy their prompts, but after a short prompt they slip every tenth token."""
    rng = random.Random(0)

    def made_up(length):
        prompt = rng.sample(range(100_000), length)
        slips = [length < 150 and index % 10 == 9 for index in range(100)]
        return trace(prompt, [t + slip * 10**6 for t, slip in zip(prompt, slips, strict=False)])

    train, test = ([made_up(length) for length in (100, 200) * n] for n in (20, 3))
    network = fit_chains([(train, TokenShapes())])
    quality = Quality.of(network, held_out_examples(network, test, History(), TokenShapes()))
    assert min(quality.precision, quality.recall) > 0.95
    assert quality.ranking > quality.score_ranking
