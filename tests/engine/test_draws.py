"""Drawing at every node of a pass, as on an accelerator, against drawing token by token."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.engine import acceptance, stream
from hf_hybrid_spec.engine.sampler import SamplingConfig, only_allowed
from hf_hybrid_spec.hf import constraint
from hf_hybrid_spec.policy.draft import ROOT, Draft
from hf_hybrid_spec.session.job import Job
from tests import tiny
from tests.device import cases

CPU = torch.device("cpu")


@pytest.fixture
def drawn_singly(monkeypatch):
    """Makes the engine draw as on an accelerator, and lists the rows that it leaves out."""
    rows, draw = [], acceptance._draw

    def noting(sequences, nodes, *others):
        rows.extend(nodes)
        return draw(sequences, nodes, *others)

    monkeypatch.setattr(acceptance, "is_interpreting", lambda: True)
    monkeypatch.setattr(acceptance, "_draw", noting)
    return rows


def test_only_the_row_with_a_processor_of_its_own_is_drawn_token_by_token(model, request):
    def run():
        generator = HybridCandidateGenerator(cost=tiny.FLAT)
        reversing = SamplingConfig(processors=[lambda ids, scores: scores.flip(1)])
        jobs = [*cases.mixed_jobs(model, generator), Job([4, 5], 20, reversing)]
        return cases.run_jobs(model, generator, jobs), generator.last_stats

    expected, _ = run()
    drawn_singly = request.getfixturevalue("drawn_singly")
    outputs, stats = run()
    assert outputs == expected and stats.accepted.total()
    assert drawn_singly == [8] * 20


def test_a_seeded_row_is_drawn_ahead_and_gives_plain_samplings_tokens(drawn_singly):
    cases.check_seeded_row(CPU, lambda model: model)
    assert not drawn_singly


def test_it_is_not_drawn_ahead_if_the_users_code_may_draw_in_between(model, inputs, drawn_singly):
    def gamble(ids, _):
        return torch.rand(len(ids)) > 1

    tiny.assert_same(model, inputs, do_sample=True, top_k=3, stopping_criteria=[gamble])
    assert len(drawn_singly) == 30


def test_it_is_not_drawn_ahead_if_pytorch_samples_in_another_way(monkeypatch):
    monkeypatch.setattr(torch, "multinomial", lambda shares, _: torch.randint(4000, (1, 1)))
    before = torch.get_rng_state()
    assert not stream.can_draw_ahead.__wrapped__(CPU)
    assert torch.get_rng_state().equal(before)


def test_threads_never_use_the_same_numbers():
    def used(_):
        ahead = stream.DrawsAhead(6, 4, CPU)
        ahead.keep(2)
        return [tuple(row) for row in ahead.exponentials[:2].tolist()]

    with ThreadPoolExecutor(4) as threads:
        numbers = [row for rows in threads.map(used, range(400)) for row in rows]
    assert len(set(numbers)) == 800


@pytest.mark.parametrize("seed", range(5))
def test_a_grammars_masks_are_those_of_its_calls(seed):
    rng, tokenizer = random.Random(seed), tiny.tokenizer()
    vocabulary = constraint.read_vocabulary(tokenizer, tiny.VOCAB, [1])
    matcher = constraint.new_matcher(vocabulary, "start: /c(ab?|b){1,3}/")
    output, tokens = tokenizer.encode("c"), [*tokenizer.encode("abx"), 1]
    a, b = tokens[:2]
    paths = {(), (a,), (a, b), (b,), (b, 1)}
    while len(paths) < 60:
        paths.add((*rng.choice(sorted(paths)), rng.choice(tokens)))
    paths = Draft.tree(sorted(paths, key=len)[1:]).paths()
    masks = constraint.Constraint(matcher).masks(output, paths)
    masked = only_allowed(
        torch.from_numpy(masks.view(np.uint8).copy()), torch.zeros(60, tiny.VOCAB)
    )
    reached = 0
    for path, scores in zip(paths, masked, strict=True):
        processor, text = constraint.Constraint(matcher), [0]
        for token in *output, *path, ROOT:
            expected = processor(torch.tensor([text]), torch.zeros(1, tiny.VOCAB))[0]
            if token == ROOT:
                reached += 1
                assert scores.equal(expected), path
            elif token == 1 or expected[token] < 0:
                break
            text.append(token)
    assert reached > 3
