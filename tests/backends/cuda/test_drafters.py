"""Whole drafts in one replay. The oracle is the same drafter, led pass by pass by the host."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from hf_hybrid_spec import HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.backends.cuda.graphs import Graphs
from hf_hybrid_spec.drafters.draft_model import ModelDrafter
from hf_hybrid_spec.drafters.states import opening
from hf_hybrid_spec.drafters.states.replayed import ReplayedDrafter
from hf_hybrid_spec.drafters.states.stepped import SteppedDrafter
from hf_hybrid_spec.policy.draft import Draft
from hf_hybrid_spec.policy.drafter_gate import LEVELS, DepthGate
from tests import tiny
from tests.backends.cuda import harness
from tests.drafters import networks
from tests.drafters.eagle3 import heads

LAYOUTS = Path(networks.__file__).with_name("layouts") / "reference"
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 8, "top_p": 0.9, "min_p": 0.02}


def with_head(**options):
    head = heads.head(layer_ids=[0, 1, 2], **options)
    return heads.target(num_hidden_layers=2), head


def with_layout(name):
    return AutoModelForCausalLM.from_pretrained(LAYOUTS / "target"), LAYOUTS / name


def of_pair(make, *args):
    pair = make(*args)
    return pair.target, pair.assistant


WINDOW = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 3}
KINDS = {
    "head": with_head,
    "head with a window": partial(with_head, layer=WINDOW | {"max_window_layers": 0}),
    "DFlash": partial(of_pair, networks.with_dflash),
    "Gemma": partial(of_pair, networks.with_gemma),
    "MTP": partial(of_pair, networks.with_mtp, "mellum"),
    "three MTP layers": partial(of_pair, networks.with_mtp, "deepseek_v3"),
    **{
        name: partial(with_layout, name)
        for name in ("deepspec-dspark", "z-lab-dflash2", "speculators-peagle")
    },
}


class Checked(ReplayedDrafter):
    """A twin looks at every node that this has chosen, and must see the same there."""

    def __init__(self, network, pairing):
        super().__init__(network, pairing)
        self.twin = SteppedDrafter(copy.copy(network), pairing)
        self.depths = set()

    def add(self, sequence):
        super().add(sequence)
        self.twin.add(sequence)

    def follow(self, id, hidden):
        super().follow(id, hidden)
        self.twin.follow(id, hidden)

    def remove(self, id):
        super().remove(id)
        self.twin.remove(id)

    def evaluate(self, drafts):
        tops = super().evaluate(drafts)
        trees = {id: Draft.tree(sorted(self.known[id], key=len)[1:]) for id in drafts}
        self.twin.run(trees)
        for id in drafts:
            for path, (top, _) in self.known[id].items():
                theirs = self.twin.known[id][path][0]
                assert top == pytest.approx(theirs, abs=2e-4), (id, path)
                self.depths.add(len(path))
        return tops


@pytest.fixture
def drafters(monkeypatch):
    """Those that the calls open, each with a twin."""
    opened = []

    def checked(*given):
        opened.append(Checked(*given))
        return opened[-1]

    monkeypatch.setattr(opening, "ReplayedDrafter", checked)
    with networks.lending():
        yield opened


def call(target, generator, *lengths, **options):
    inputs = harness.prompts(*lengths, vocab=networks.VOCAB)
    options = {"max_new_tokens": 8, "eos_token_id": None, **inputs, **options}
    ours = target.generate(**options, candidate_generator=generator)
    assert "do_sample" in options or ours.equal(target.generate(**options))
    assert generator.last_stats.drafted["model"]
    return generator.last_stats


@pytest.mark.parametrize("kind", KINDS)
def test_a_replay_gives_every_node_what_the_host_would(drafters, kind):
    target, assistant = KINDS[kind]()
    generator = ModelCandidateGenerator(assistant, cost=tiny.FLAT, max_draft_tokens=3)
    stats = call(target.to(harness.DEVICE), generator, 9, 1, 70)
    assert stats.drafter_passes < stats.target_passes and max(drafters[0].depths) >= 2
    has_graphs = harness.DEVICE.type == "cpu" or "MTP" not in kind  # its experts may read
    assert drafters[0]._workspace.graphs.replays or not has_graphs


@pytest.mark.parametrize("kind", ["head", "DFlash"])
def test_it_imitates_the_warpers_and_knows_the_noise(drafters, kind):
    target, assistant = KINDS[kind]()
    generator = ModelCandidateGenerator(assistant, cost=tiny.FLAT, max_draft_tokens=3)
    call(target.to(harness.DEVICE), generator, 9, 4, max_new_tokens=5, **SAMPLED)
    assert max(drafters[0].depths) >= 2


def test_the_graphs_outlive_a_call_but_not_the_weights(drafters):
    target, head = with_head()
    target.to(harness.DEVICE), head.to(harness.DEVICE)
    generator = ModelCandidateGenerator(head, cost=tiny.FLAT, max_draft_tokens=2)
    with torch.inference_mode():
        call(target, generator, 9, max_new_tokens=6)
    call(target, generator, 5, max_new_tokens=3)
    target.get_input_embeddings().weight.data = target.get_input_embeddings().weight.data + 1
    call(target, generator, 5, max_new_tokens=3)
    first, second, third = (drafter._workspace for drafter in drafters)
    assert first is second is not third and first.graphs.recordings == 1


def test_rows_come_and_go(drafters):
    target, head = with_head()
    target.to(harness.DEVICE)
    rows = [networks.prompts(4 + row)["input_ids"][0].tolist() for row in range(5)]
    config = GenerationConfig(max_new_tokens=8)
    generator = ModelCandidateGenerator(head, cost=tiny.FLAT, max_draft_tokens=3)
    three = type("Batching", (), {"max_requests_per_batch": 3})
    ours = target.generate_batch(rows, config, three, candidate_generator=generator)
    for row, output in zip(rows, ours.values(), strict=True):
        plain = target.generate(torch.tensor([row], device=harness.DEVICE), config)
        assert output.generated_tokens == plain[0, len(row) :].tolist()
    assert drafters[-1].depths


def test_a_network_that_reads_a_value_back_runs_without_a_graph(drafters):
    target, head = with_head()
    head.norm.register_forward_hook(lambda *given: given[2] + 0 * given[2].sum().item())
    generator = ModelCandidateGenerator(head, cost=tiny.FLAT, max_draft_tokens=2)
    call(target.to(harness.DEVICE), generator, 9)
    assert not drafters[0]._workspace.graphs.recordings


@pytest.mark.parametrize(
    ("options", "lengths"),
    [({}, (9, 4, 6)), (SAMPLED, (9, 4, 6)), pytest.param({}, (5,), marks=pytest.mark.kernels)],
)
def test_a_draft_model_writes_its_chain_in_one_replay(options, lengths, monkeypatch):
    """It is the target's twin, so each chain must be what the target then writes."""
    target, replay, run = harness.build(num_hidden_layers=1), Graphs._replay, ModelDrafter.run
    replays, replays_of_a_run, chains = [], [], []

    def watched(self, drafts):
        before = len(replays)
        run(self, drafts)
        replays_of_a_run.append(len(replays) - before)
        for id in drafts:
            request = self.sequences[id].request
            chains.append((request, request.generated, max(self.known[id], key=len)))

    monkeypatch.setattr(Graphs, "_replay", lambda *given: replays.append(1) or replay(*given))
    monkeypatch.setattr(ModelDrafter, "run", watched)
    generator = ModelCandidateGenerator(copy.deepcopy(target), cost=tiny.FLAT, max_draft_tokens=2)
    stats = call(target, generator, *lengths, max_new_tokens=13, **options)
    assert max(replays_of_a_run) == 1 and stats.drafter_passes <= stats.target_passes
    for request, start, chain in chains:
        written = tuple(request.output[start:][: len(chain)])
        assert len(chain) == 3 and written == chain[: len(written)]


def test_a_companion_judges_a_replayed_draft():
    target, head = with_head()
    companion = tiny.imitator(target.to(harness.DEVICE))
    generator = HybridCandidateGenerator(head, companion_model=companion, cost=tiny.FLAT)
    assert call(target, generator, 9, max_new_tokens=4).companion_passes


@pytest.mark.parametrize(("price", "settles_at"), [(0.0, {8}), (0.1, {4}), (0.2, {2, 3}), (9, {1})])
def test_drafts_get_as_deep_as_pays(price, settles_at):
    """Level n is reached with a chance of 0.6 ** n."""
    gate = DepthGate()
    for _ in range(20 * len(LEVELS)):
        gate.observe(0.6**gate.levels, price)
    assert gate.levels in settles_at
