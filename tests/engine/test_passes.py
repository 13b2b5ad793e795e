"""What crosses to the host in a pass, and what the draft model is fed."""

from contextlib import ExitStack

import pytest
import torch
from torch.overrides import TorchFunctionMode

from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.drafters.draft_model import ModelDrafter
from hf_hybrid_spec.drafters.kind import Pairing
from hf_hybrid_spec.engine.logits import top_k
from hf_hybrid_spec.engine.sampler import Sampler, SamplingConfig
from hf_hybrid_spec.engine.sequence import Sequence, Stopping
from hf_hybrid_spec.policy.draft import ROOT, Draft
from hf_hybrid_spec.policy.request import Request
from tests import tiny


@pytest.fixture(params=["cpu", "accelerator"])
def either_path(request, monkeypatch):
    if request.param == "accelerator":
        take_the_accelerators_path(monkeypatch)


def take_the_accelerators_path(monkeypatch):
    monkeypatch.setattr("hf_hybrid_spec.engine.logits._FITS_FLOAT32", ())


@pytest.mark.parametrize("vocab", [3, 64, 1000, 5000])
def test_top_k_equals_argmax_and_topk(vocab, either_path):
    logits = torch.randn(5, vocab, generator=torch.Generator().manual_seed(0))
    best, tops = top_k(logits)
    values, tokens = logits.topk(min(8, vocab))
    assert best == logits.argmax(1).tolist()
    assert [list(top) for top in tops] == tokens.tolist()
    torch.testing.assert_close(torch.tensor([[*top.values()] for top in tops]), values.softmax(1))


def test_an_exact_tie_goes_to_the_first_token_as_in_plain_decoding(either_path):
    logits = torch.randint(3, (20, 2000), generator=torch.Generator().manual_seed(0)).bfloat16()
    assert top_k(logits)[0] == logits.argmax(1).tolist()


def test_a_row_without_a_finite_maximum_has_an_argmax_but_no_top_tokens(either_path):
    logits = torch.randn(5, 3000, generator=torch.Generator().manual_seed(0))
    logits[0, [700, 2999]], logits[1, 2999], logits[2, 9] = torch.nan, torch.nan, torch.inf
    logits[3], logits[4, 1:] = -torch.inf, -torch.inf
    best, tops = top_k(logits)
    assert best == logits.argmax(1).tolist()
    assert tops[:4] == [{}] * 4 and tops[4][0] == 1


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for an accelerator."""

    WAITS = ("cpu", "item", "tolist", "nonzero", "equal", "__bool__", "__int__", "__float__")

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", None) in self.WAITS
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("lengths", [(9,), (9, 4, 13)])
@pytest.mark.usefixtures("own_forward")
def test_a_greedy_pass_reads_the_device_once(model, lengths, monkeypatch):
    take_the_accelerators_path(monkeypatch)
    inputs = tiny.prompts(*lengths) | {"eos_token_id": tiny.VOCAB}
    plain, _ = tiny.assert_same(model, inputs, max_new_tokens=80)
    seen = []
    for budget in (20, 80):
        generator = tiny.primed(plain, max_draft_tokens=8)
        with HostReads() as reads:
            model.generate(**inputs, max_new_tokens=budget, candidate_generator=generator)
        seen.append((reads.count, generator.last_stats.target_passes))
    (few_reads, few_passes), (many_reads, many_passes) = seen
    assert many_reads - few_reads == many_passes - few_passes > 0


def test_the_drafter_catches_up_and_looks_at_a_tree_in_one_pass(model, inputs):
    request = Request(0, inputs["input_ids"][0].tolist(), 100, None)
    sampler = Sampler(request, inputs["input_ids"], SamplingConfig())
    with torch.no_grad(), ExitStack() as stack:
        drafter = ModelDrafter(model, Pairing("model", None, Needs(is_target=False), stack))
        drafter.add(Sequence(request, sampler, Stopping()))
        request.tokens += [5]
        drafter.evaluate({0: Draft.chain([70, 71])})
        request.tokens += list(range(20, 60))  # what other sources drafted meanwhile
        with tiny.counting(model) as passes:
            tops = drafter.evaluate({0: Draft([7, 8, 9], [ROOT, ROOT, 0], ["model"] * 3)})[0]
    assert passes == [(1, 43)]
    for node, path in {ROOT: [], 0: [7], 1: [8], 2: [7, 9]}.items():
        uncached = model(sampler.ids(path)).logits[0, -1]
        assert list(tops[node]) == uncached.topk(len(tops[node])).indices.tolist()
