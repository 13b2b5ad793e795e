import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hf_hybrid_spec import PayoffPredictor
from hf_hybrid_spec.policy.context import PolicyContext, TargetInfo
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.draft import SOURCES
from hf_hybrid_spec.policy.estimation import predictor as module
from hf_hybrid_spec.policy.estimation.chain_features import (
    CHAIN_FEATURES,
    RecentChains,
    described_chain,
)
from hf_hybrid_spec.policy.estimation.logistic import OnlineLogistic
from hf_hybrid_spec.policy.estimation.node_features import NODE_FEATURES
from hf_hybrid_spec.policy.estimation.shapes import SHAPES, TokenShapes
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.tree import DraftForest, RowState

LONG_MATCH = [*range(10, 90), 5, *range(10, 40)]
SHORT_MATCH = [*range(10, 90), 5, 6, 39]


def features(tokens):
    request = Request(0, tokens, 100, None)
    forest = DraftForest(PolicyContext(TargetInfo(FixedCost({1: 1.0}))))
    forest.plant([(RowState(request, frozenset(SOURCES)), 1)])[0].expand_along([0], 0)
    chain = described_chain(request, 64, RecentChains(), TokenShapes())[1]
    return chain[None], forest.features()


@pytest.fixture
def folder(tmp_path):
    PayoffPredictor.default().save_pretrained(tmp_path)
    return tmp_path


def test_the_shipped_weights_are_under_a_megabyte():
    weights = Path(module.__file__).with_name("default") / module.WEIGHTS
    assert weights.stat().st_size < 1_000_000


def test_the_default_trusts_a_long_match_and_doubts_a_short_one():
    predictor = PayoffPredictor.default()
    (long_chain, long_node), (short_chain, short_node) = features(LONG_MATCH), features(SHORT_MATCH)
    assert predictor._parts.chain(long_chain)[0] > 6 > predictor._parts.chain(short_chain)[0]
    assert predictor._parts.node(long_node)[0] > predictor._parts.node(short_node)[0] + 1


def test_features_do_not_depend_on_the_ids():
    renamed = features([100_000 - 7 * token for token in LONG_MATCH])
    for original, other, names in zip(
        features(LONG_MATCH), renamed, (CHAIN_FEATURES, NODE_FEATURES), strict=True
    ):
        assert original.shape == (1, len(names))
        assert original.tolist() == other.tolist()


def test_shapes_come_from_the_text():
    rows = TokenShapes([" Paris", "\n", "7)"].__getitem__).of([0, 1, 2])
    assert [{SHAPES[index] for index in row.nonzero()[0]} for row in rows] == [
        {"word_start", "capital", "long"},
        {"whitespace", "newline"},
        {"digit", "bracket", "punctuation"},
    ]


def test_a_saved_predictor_predicts_the_same(folder):
    loaded, default = PayoffPredictor.from_pretrained(folder), PayoffPredictor.default()
    chain, node = features(LONG_MATCH)
    assert loaded._parts.chain(chain) == default._parts.chain(chain)
    assert loaded._parts.node(node) == default._parts.node(node)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "upgrade"), ({"features": {}}, "other features")],
)
def test_another_format_is_refused(folder, change, message):
    config = folder / module.CONFIG
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        PayoffPredictor.from_pretrained(folder)


def test_damaged_weights_are_refused(folder):
    path = folder / module.WEIGHTS
    tensors = load_file(path)
    save_file(tensors | {"node.0.bias": tensors["node.0.bias"] * np.nan}, path)
    with pytest.raises(ValueError, match="NaN"):
        PayoffPredictor.from_pretrained(folder)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="Cannot load a `predictor`"):
        PayoffPredictor.from_pretrained(folder)


def test_a_language_model_is_neither_loaded_nor_overwritten(model_folder):
    with pytest.raises(ValueError, match="not a predictor"):
        PayoffPredictor.from_pretrained(model_folder)
    with pytest.raises(ValueError, match="not a predictor"):
        PayoffPredictor.default().save_pretrained(model_folder)


def test_calibration_moves_to_the_observed_rate():
    forest, chances = DraftForest(PolicyContext(TargetInfo(FixedCost({1: 1.0})))), []
    for step in range(1200):
        state = RowState(Request(0, LONG_MATCH, 100, None), frozenset(SOURCES))
        (tree,) = forest.plant([(state, 1)])
        forest.grow()
        chances.append(tree.planned()[0].path_probability)
        tree.learn([7 if step % 4 else 40])
    assert chances[0] > 0.85
    assert chances[-1] == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize("size", [3, 9])
def test_online_logistic_regression_takes_newton_steps(size):
    rng = np.random.default_rng(0)
    weights, trust, curvature = rng.normal(size=size), rng.uniform(4, 30, size), 0
    model = OnlineLogistic(weights, trust)
    for count in rng.integers(1, 20, 50):
        inputs, labels = rng.normal(size=(count, size)) * 3, rng.random(count) < 0.3
        chances = 1 / (1 + np.exp(-inputs @ weights))
        assert model(inputs) == pytest.approx(chances)
        spread = np.maximum(chances * (1 - chances), 0.02)
        curvature = curvature * 0.9995**count + (inputs.T * spread) @ inputs
        weights += np.linalg.solve(curvature + np.diag(trust), inputs.T @ (labels - chances))
        model.update(inputs, labels)
