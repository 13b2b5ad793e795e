"""The compiled trees against plain Python, and with what they were not made for."""

import random
from itertools import pairwise

import numpy as np
import pytest

from hf_hybrid_spec import History, PayoffPredictor
from hf_hybrid_spec.policy.context import PolicyConfig, PolicyContext, TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.draft import RECYCLED, ROOT, SUFFIX, Draft, Outcome
from hf_hybrid_spec.policy.estimation.network import PayoffNetwork
from hf_hybrid_spec.policy.estimation.node_features import NODE_FEATURES
from hf_hybrid_spec.policy.estimation.predictor import parts_of
from hf_hybrid_spec.policy.estimation.shapes import TokenShapes
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.tree import DraftForest, RowState
from tests.policy import reference

FLAT, FREE = FixedCost({1: 1.0}), frozenset([SUFFIX, RECYCLED])
SHAPES = TokenShapes(lambda token: [" Paris", "\n", "7)", "ab", ","][token % 5])


def text(rng, length):
    """Phrases that recur, with noise between them."""
    tokens = []
    while len(tokens) < length:
        phrase = random.Random(rng.randrange(6)).choices(range(20), k=rng.choice([2, 5, 20, 80]))
        tokens += [*phrase, rng.randrange(20)]
    return tokens[:length]


def emit(request, tokens, rng):
    shares = [sorted((rng.random() ** 4 for _ in range(8)), reverse=True) for _ in tokens]
    tops = {
        node: dict(zip(rng.sample(range(20), 8), np.array(row) / sum(row), strict=True))
        for node, row in enumerate(shares, ROOT)
    }
    request.tokens += tokens
    path = list(range(len(tokens) - 1))
    request.learn(Outcome(Draft.chain(tokens[:-1]), path, tokens, tops), recycle=True)


def started(rng):
    history = History()
    history.warm([text(rng, 150) for _ in range(8)])
    return Request(0, text(rng, rng.choice([1, 300])), 1000, history)


def predictor_of(*widths, scale=0.3):
    rng, sizes = np.random.default_rng(0), pairwise([len(NODE_FEATURES), *widths])
    layers = [(rng.normal(0, scale, size), rng.normal(0, scale, size[1])) for size in sizes]
    network = PayoffNetwork([(weight.astype("f4"), bias.astype("f4")) for weight, bias in layers])
    return PayoffPredictor(network, network)


def grown(request, context, max_depth=64):
    forest = DraftForest(context)
    (tree,) = forest.plant([(RowState(request, FREE), max_depth)])
    forest.grow()
    return tree


@pytest.mark.parametrize("sources", [FREE, {SUFFIX}, {RECYCLED}], ids=["both", SUFFIX, RECYCLED])
@pytest.mark.parametrize("seed", range(4))
def test_proposals_and_their_features_equal_the_reference(seed, sources):
    rng = random.Random(seed)
    request, output = started(rng), text(rng, 400)
    forest = DraftForest(PolicyContext(TargetInfo(FLAT, vocab_size=19), state=TargetState(SHAPES)))
    state, expander = RowState(request, sources), reference.Expander(request, sources, SHAPES, 19)
    while tokens := output[request.generated :][: rng.choice([1, 4, 70])]:
        (tree,) = forest.plant([(state, 64)])
        least, node, parents = rng.choice([0, 0.01, 0.2]), expander.root(), []
        for children, token in zip(tree.expand_along(tokens, least), tokens, strict=False):
            expected = {child.token: child for child in expander.expand(node, least)}
            assert [child.token for child in children] == list(expected)
            parents.append(node)
            node = expected.get(token)
        np.testing.assert_allclose(forest.features(), expander.take()[1], atol=1e-5)
        tree.learn(tokens)
        for parent, token in zip(parents, tokens, strict=False):
            expander.recent.follow(parent, token)
        emit(request, tokens[: len(parents)], rng)


@pytest.mark.parametrize("trees", [True, False])
@pytest.mark.parametrize("widths", [None, (1,), (5, 1), (70, 33, 2, 1), (0, 1)], ids=str)
def test_the_chosen_nodes_equal_the_reference_for_any_shape_of_predictor(widths, trees):
    rng = random.Random(0)
    request, predictor = (
        started(rng),
        predictor_of(*widths) if widths else PayoffPredictor.default(),
    )
    config, sizes = PolicyConfig(max_draft_tokens=24), []
    context = PolicyContext(TargetInfo(FLAT, trees=trees), config, predictor, TargetState(SHAPES))
    for _ in range(25):
        emit(request, text(rng, rng.randint(1, 30)), rng)
        depth = rng.choice([0, 2, 24])
        expander = reference.Expander(request, FREE, SHAPES, 2**31)
        expected = reference.Tree(expander, parts_of(predictor).node, depth).best(24, trees)
        tree = grown(request, context, depth)
        chances = [node.path_probability for node in tree.planned()]
        assert chances == pytest.approx([node.path_probability for node in expected], rel=1e-3)
        paths = tree.planned_draft().paths()[1:]
        assert sorted((len(path), path[-1]) for path in paths) == sorted(
            (node.depth, node.token) for node in expected
        )
        sizes.append(len(paths))
    assert any(sizes)


def test_a_predictor_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="`predictor`"):
        DraftForest(PolicyContext(TargetInfo(FLAT), predictor=predictor_of(4, 2)))


def test_a_predictor_that_overflows_does_not_spoil_the_calibration():
    context = PolicyContext(TargetInfo(FLAT), predictor=predictor_of(8, 8, 1, scale=1e30))
    grown(Request(0, [1, 2, 3, 1, 2], 9, None), context).learn([3, 4])
    assert np.isfinite(context.state.calibration.state).all()


def test_ids_that_the_target_lacks_are_not_drafted():
    for odd in -200, -2, -1, -(2**31), 50, 2**31 - 1:
        context = PolicyContext(TargetInfo(FLAT, vocab_size=50), state=TargetState(SHAPES))
        request = Request(0, [1, 2, odd, 3, 4, odd, 5, 1, 2, odd], 9, None)
        assert grown(request, context).planned_draft().tokens[:2] == [3, 4]
        assert odd not in grown(request, context).planned_draft().tokens


def test_trees_stop_growing_when_the_array_is_full():
    forest = DraftForest(PolicyContext(TargetInfo(FLAT), PolicyConfig(max_draft_tokens=2)))
    (tree,) = forest.plant([(RowState(Request(0, [1], 9, None), FREE), 2)])
    tree.merge([(tree.root, {0: 0.9} | dict.fromkeys(range(1, 2 * len(forest.nodes)), 0.0))])
    forest.grow()
    assert len(tree.children(tree.root)) == len(forest.nodes) - 1
    assert tree.planned_draft().tokens == [0]
