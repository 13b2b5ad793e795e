"""Wrong wiring only lowers acceptance, so each test also recomputes what the head said."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

from hf_hybrid_spec import HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.drafters.state_drafter import StateDrafter
from hf_hybrid_spec.policy.draft import ROOT, Draft
from tests import exact, tiny
from tests.drafters.eagle3 import heads

ONE, THREE = (tiny.prompts(*sizes, vocab=heads.VOCAB) for sizes in ([9], [9, 1, 13]))
FLAGS = {"norm_before_residual": True, "fc_norm": True, "norm_output": True}


@pytest.fixture
def said(monkeypatch):
    """The head's scores, by the text so far and the drafted path."""
    evaluate, found = StateDrafter.evaluate, {}

    def watched(self, drafts):
        tops = evaluate(self, drafts)
        for row, draft in drafts.items():
            text = tuple(self.sequences[row].request.tokens)
            found.update({(text, path): self.scores(row, path) for path in draft.paths()})
        return tops

    monkeypatch.setattr(StateDrafter, "evaluate", watched)
    return found


def assert_recomputed(model, head, said, known=0):
    assert max(len(path) for _, path in said) >= 2
    checked = list(said.items())
    for (text, path), scores in checked[:: 1 + len(checked) // 40]:
        expected = heads.recomputed(model, head, text, path, known)
        assert scores[1] == -torch.inf
        torch.testing.assert_close(scores[scores.isfinite()], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "options", "policy"),
    [
        ("llama", {}, "goodput"),
        ("llama", {**FLAGS, "embeddings": True, "layer_ids": [0, 3, 7]}, "threshold"),
        ("qwen3", {"layer": {"model_type": "qwen3"}}, "goodput"),
        ("gemma3_text", {}, "goodput"),
        ("gpt2", {}, "score"),
        ("lfm2", {}, "goodput"),  # it takes chains, with rows in step
    ],
)
@pytest.mark.usefixtures("own_forward")
def test_cached_drafting_matches_an_uncached_recomputation(said, architecture, options, policy):
    model, head = heads.target(architecture), heads.head(**options)
    generator = ModelCandidateGenerator(head, policy=policy, cost=tiny.FLAT)
    tiny.assert_same(model, ONE if architecture == "lfm2" else THREE, generator, max_new_tokens=60)
    assert_recomputed(model, head, said)
    levels = Counter((text, len(path)) for text, path in said)
    assert (max(levels.values()) > 1) == (architecture != "lfm2"), (
        "trees where they can be verified"
    )


def test_it_catches_up_in_one_pass_after_steps_that_the_cache_drafted(said, monkeypatch):
    model, head = heads.target(), heads.head()
    plain = model.generate(**THREE, max_new_tokens=50)
    generator = HybridCandidateGenerator(head, policy="score", cost=tiny.FLAT)
    generator.history.warm(plain[:, 14:45].tolist())
    widths, project = [], head.project
    monkeypatch.setattr(head, "project", lambda x: widths.append(x.shape[1]) or project(x))
    tiny.assert_same(model, THREE, generator, max_new_tokens=50)
    assert generator.last_stats.accepted["suffix"] > 30
    assert max(widths[1:]) > 12, "more than the head's own deepest draft"
    texts = sorted({text for text, _ in said}, key=len)
    assert_recomputed(model, head, {k: v for k, v in said.items() if k[0] in texts[-6:]})


def test_rows_that_end_early_under_measured_costs(said):
    model, head = heads.target(), heads.head()
    plain = model.generate(**THREE, max_new_tokens=30)
    generator = tiny.primed(plain % heads.VOCAB, assistant_model=head, cost=None)
    stop = [lambda ids, _, **__: ids.shape[1] >= torch.tensor([18, 99, 25])]
    tiny.assert_same(model, THREE, generator, stopping_criteria=stop, eos_token_id=heads.VOCAB)
    for (text, path), scores in list(said.items())[-10:]:
        expected = heads.recomputed(model, head, text, path)
        torch.testing.assert_close(scores[scores.isfinite()], expected, atol=2e-4, rtol=0)
    assert generator.last_stats.drafter_passes > 0


@pytest.mark.usefixtures("own_forward")
def test_a_prefilled_cache_and_a_chunked_prefill(said):
    model, head = heads.target(), heads.head()
    generator = ModelCandidateGenerator(head, cost=tiny.FLAT)
    plain, _ = tiny.assert_same(model, ONE, generator, prefill_chunk_size=4)
    assert_recomputed(model, head, said)
    said.clear()
    cache = {tiny.CACHE: DynamicCache(config=model.config)}
    model(ONE["input_ids"][:, :5], **cache)
    ours = model.generate(**ONE, **cache, max_new_tokens=30, candidate_generator=generator)
    assert ours.equal(plain)
    tiny.assert_speculated(generator, 30)
    assert_recomputed(model, head, said, known=5)


def test_other_passes_of_the_target_are_not_mistaken_for_ours(said):
    """Guidance calls the target between our passes, and here the companion is the target too."""
    model, head = heads.target(), heads.head()
    generator = ModelCandidateGenerator(head, companion_model=model, cost=tiny.FLAT)
    tiny.assert_same(model, ONE, generator, guidance_scale=1.5)
    assert generator.last_stats.companion_passes > 1
    assert_recomputed(model, head, said)


@pytest.mark.usefixtures("own_forward")
def test_threads_share_a_head_and_leave_no_hooks(said):
    model, head = heads.target(), heads.head()
    generator = ModelCandidateGenerator(head, cost=tiny.FLAT)

    def call(seed):
        tiny.assert_same(model, tiny.prompts(5 + seed, seed=seed, vocab=heads.VOCAB), generator)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))
    tiny.assert_unpatched(model)
    assert_recomputed(model, head, said)


def test_a_sliding_window_hides_old_rows(said):
    layer = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 4}
    model, head = heads.target(), heads.head(layer=layer | {"max_window_layers": 0})
    tiny.assert_same(model, THREE, ModelCandidateGenerator(head, cost=tiny.FLAT))
    for (text, path), scores in said.items():
        if not path:
            expected = heads.recomputed(model, head, text, path, known=max(len(text) - 5, 0))
            torch.testing.assert_close(scores[scores.isfinite()], expected, atol=2e-4, rtol=0)


def test_the_papers_rule_keeps_the_likeliest_of_an_expanded_tree(said, monkeypatch):
    drafts, tree = [], Draft.tree
    monkeypatch.setattr(Draft, "tree", lambda *given: drafts.append(tree(*given)) or drafts[-1])
    generator = ModelCandidateGenerator(heads.head(), policy="threshold", cost=tiny.FLAT)
    tiny.assert_same(heads.target(), ONE, generator)
    first = next(draft for draft in drafts if "model" in draft.sources)
    text, chances = min((text for text, _ in said), key=len), {(): 1.0}
    for (prefix, path), scores in said.items():
        if prefix == text:
            shares, tokens = (tensor.tolist() for tensor in scores.softmax(0).topk(4))
            chances |= {(*path, t): chances[path] * p for t, p in zip(tokens, shares, strict=True)}
    assert len(chances) == 1 + 4 + 7 * 16
    assert set(first.paths()) == set(sorted(chances, key=chances.get)[-33:])
    assert first.parents.count(ROOT) > 1


def test_sampling_keeps_the_targets_distribution():
    head = heads.head(exact.VOCAB, layer_ids=[0, 1, 2])
    generator = ModelCandidateGenerator(head, cost=tiny.FLAT, max_draft_tokens=4)
    assert exact.p_value(exact.sample(generator, 30, 64)) > 0.01


def test_the_head_follows_the_targets_dtype_and_stays_as_it_was():
    head = heads.head().half()
    tiny.assert_same(heads.target(), THREE, ModelCandidateGenerator(head, cost=tiny.FLAT))
    assert head.fc.weight.dtype is torch.float16


@pytest.mark.usefixtures("own_forward")
def test_layers_that_skip_their_hooks_silence_the_head(monkeypatch):
    model = heads.target()
    plain = model.generate(**ONE, max_new_tokens=20)
    monkeypatch.setattr(
        type(model.model.layers[0]), "__call__", type(model.model.layers[0]).forward
    )
    generator = ModelCandidateGenerator(heads.head(), cost=tiny.FLAT)
    with pytest.warns(UserWarning, match="not drafting"):
        assert model.generate(**ONE, max_new_tokens=20, candidate_generator=generator).equal(plain)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_head_follows_the_target_to_a_gpu():
    inputs = {name: value.cuda() for name, value in THREE.items()}
    generator = ModelCandidateGenerator(heads.head(), cost=tiny.FLAT)
    tiny.assert_same(heads.target().cuda(), inputs, generator)
