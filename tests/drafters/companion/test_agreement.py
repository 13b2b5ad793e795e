import numpy as np
import pytest

from hf_hybrid_spec.drafters.companion.profiling import information
from hf_hybrid_spec.drafters.companion.table import MAX_SAMPLES, AgreementTable, Bins

RNG = np.random.default_rng


def test_the_prior_trusts_agreement():
    low, high = AgreementTable().chances(np.array([[0.3, 0.2], [0.95, 1.0]]))
    assert low < 0.4 < 0.7 < high


def test_cells_fill_evenly_however_the_samples_crowd():
    points = RNG(0).random((6400, 2)) ** [0.05, 8]
    assert set(np.bincount(Bins.of(points).cells(points))) <= {99, 100, 101}


def test_it_learns_online_against_its_prior_in_bounded_memory():
    table, rng = AgreementTable(), RNG(0)
    for _ in range(100):
        points = rng.random((100, 2))
        table.update(np.column_stack([points, points[:, 1] < 0.5]))
    assert table.chances(np.array([[0.9, 0.1], [0.9, 0.9]])) == pytest.approx([1, 0], abs=0.1)
    assert len(table.samples) == MAX_SAMPLES


def test_the_gain_is_one_bit_for_a_signal_that_decides_a_coin_and_none_for_noise():
    def rows(seed):
        overlap, ratio, confidence = RNG(seed).random((3, 8000))
        return np.column_stack([overlap, ratio, ratio > 0.5, confidence])

    whole, gains = information(rows(0), rows(1))
    assert whole == pytest.approx(1, abs=0.01)
    both, *alone = gains.values()
    assert both > 0.8
    assert alone == pytest.approx([0, 0], abs=0.02)
