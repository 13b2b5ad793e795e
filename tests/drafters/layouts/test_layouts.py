"""Drafters in their authors' layouts, against what their authors' code made of them.

make_reference.py says what reference/ holds. Wrong wiring only lowers acceptance, so the scores
themselves are compared.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, GenerationConfig

from hf_hybrid_spec import Eagle3Head, HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.drafters.guesses import with_confidence
from hf_hybrid_spec.drafters.loading import kind_of, resolve_drafter
from hf_hybrid_spec.drafters.state_drafter import StateDrafter
from hf_hybrid_spec.policy.draft import ROOT, Draft
from tests import tiny
from tests.drafters import networks

REFERENCE = Path(__file__).with_name("reference")
Z_LAB = Path(__file__).parents[1] / "z_lab"
CASES = sorted(path.parent.name for path in REFERENCE.glob("*/expected.safetensors"))
ONE_OF_EACH = ["deepspec-dspark", "deepspec-eagle3-gemma4", "z-lab-dflash2", "speculators-peagle"]
FIRST_LENGTH = 10
both_runners = pytest.mark.parametrize("fast", [True, False])


@pytest.fixture(scope="module")
def target():
    return AutoModelForCausalLM.from_pretrained(REFERENCE / "target")


@pytest.fixture
def changed(tmp_path):
    """Copies a case with changes to its config, where a dot goes into a section, and its tensors.

    None removes a key or a tensor.
    """

    def copy(case, settings=None, tensors=None):
        shutil.copytree(REFERENCE / case, tmp_path, dirs_exist_ok=True)
        config = json.loads((tmp_path / "config.json").read_text())
        for path, value in (settings or {}).items():
            section, _, key = path.rpartition(".")
            home = config[section] if section else config
            home[key] = value
            if value is None:
                del home[key]
        (tmp_path / "config.json").write_text(json.dumps(config))
        saved = load_file(REFERENCE / case / "model.safetensors") | (tensors or {})
        kept = {name: tensor for name, tensor in saved.items() if tensor is not None}
        save_file(kept, tmp_path / "model.safetensors")
        return tmp_path

    return copy


def drafted_along_the_chain(target, folder, monkeypatch, fast=True):
    """The reference, and by the text's length, the drafter's scores and tops along its chain.

    Three rows of different lengths share the passes. The chain is asked for in a tree, after
    decoys of the same depths and last tokens whose scores it must not be given.
    """
    expected = load_file(folder / "expected.safetensors")
    depth, text = expected["logits"].shape[1], expected["text"].tolist()
    chain = tuple(expected["chain"].tolist())[: depth - 1]
    decoys = (3, *chain[1:]), (4,) * len(chain)
    paths = [path[:end] for path in (*decoys, chain) for end in range(1, depth)]
    nodes = [ROOT, *range(len(paths) - len(chain), len(paths))]
    evaluate, found = StateDrafter.evaluate, {}

    def watched(self, drafts):
        tops = evaluate(self, dict.fromkeys(drafts, Draft.tree(paths)))
        for id in drafts:
            scores = torch.stack([self.scores(id, chain[:end]) for end in range(depth)])
            found[len(self.sequences[id].request.tokens)] = scores, [tops[id][n] for n in nodes]
        return evaluate(self, drafts)

    monkeypatch.setattr(StateDrafter, "evaluate", watched)
    ids = torch.tensor([[0] * (13 - length) + text[:length] for length in (9, 13, 11)])
    mask = torch.tensor([[0] * (13 - length) + [1] * length for length in (9, 13, 11)])
    generator = ModelCandidateGenerator(folder, cost=tiny.FLAT, fast_linear=fast)
    target.generate(ids, attention_mask=mask, max_new_tokens=8, candidate_generator=generator)
    assert len(found) > 3 and generator.last_stats.runner == ("fused" if fast else "trees")
    return expected, found


def assert_authors_scores(expected, found):
    for length, (scores, _) in found.items():
        theirs = expected["logits"][length - FIRST_LENGTH].log_softmax(1)
        torch.testing.assert_close(scores.log_softmax(1), theirs, atol=1e-4, rtol=0)


@both_runners
@pytest.mark.parametrize("case", CASES)
def test_scores_are_those_of_the_authors_code(target, case, fast, monkeypatch):
    assert_authors_scores(*drafted_along_the_chain(target, REFERENCE / case, monkeypatch, fast))


@pytest.mark.parametrize("case", [case for case in CASES if "dspark" in case])
def test_the_scheduler_is_told_dsparks_confidence(target, case, monkeypatch):
    expected, found = drafted_along_the_chain(target, REFERENCE / case, monkeypatch)
    for length, (_, tops) in found.items():
        shares = expected["logits"][length - FIRST_LENGTH].softmax(1).amax(1)
        halfway = (shares + expected["confidence"][length - FIRST_LENGTH]) / 2
        assert [max(top.values()) for top in tops] == pytest.approx(halfway.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("top", "confidence", "expected"),
    [
        ({7: 0.6, 3: 0.4}, 0.0, {7: 0.3, 3: 0.2}),
        ({7: 0.6, 3: 0.4}, 1.0, {7: 0.8, 3: 0.2}),
        ({7: 1.0}, 1.0, {7: 1.0}),
        ({}, 0.5, {}),
    ],
)
def test_confidence_keeps_the_order_and_a_sum_of_at_most_one(top, confidence, expected):
    assert with_confidence(top, confidence) == pytest.approx(expected)


@both_runners
@pytest.mark.parametrize("case", CASES)
def test_the_output_is_that_of_plain_decoding(target, case, fast):
    generator = ModelCandidateGenerator(REFERENCE / case, cost=tiny.FLAT, fast_linear=fast)
    tiny.assert_same(target, networks.prompts(9, 1, 13), generator, max_new_tokens=12)
    assert generator.last_stats.accepted["model"]
    tiny.assert_unpatched(target)


@both_runners
@pytest.mark.parametrize("case", [*ONE_OF_EACH, "speculators-dspark"])
def test_sampling_keeps_the_targets_distribution(target, case, fast):
    """The third new token, whose chances are summed over every two that may come before it."""
    prompt, rows = networks.prompts(4), 120
    pairs = torch.cartesian_prod(*[torch.arange(networks.VOCAB)] * 2)
    texts = torch.cat([prompt["input_ids"].expand(len(pairs), -1), pairs], 1)
    chances = target(texts).logits[:, -3:].detach().double().softmax(2)
    third = chances[:, :2].gather(2, pairs[..., None]).prod(1).T @ chances[:, 2]
    options = {"cost": tiny.FLAT, "fast_linear": fast, "max_draft_tokens": 4}
    generator = ModelCandidateGenerator(REFERENCE / case, **options)
    sampling = {"do_sample": True, "num_return_sequences": rows, "max_new_tokens": 4}
    torch.manual_seed(0)
    drawn = target.generate(**prompt, **sampling, candidate_generator=generator)
    assert generator.last_stats.accepted["model"] > rows / 4
    counts = drawn[:, -2].bincount(minlength=networks.VOCAB)
    assert chisquare(counts, rows * third[0]).pvalue > 0.001


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_rows_join_and_leave(target, case):
    rows = [[2 + row] * (3 + row) for row in range(4)]
    config = GenerationConfig(max_new_tokens=10, eos_token_id=3)
    plain = [target.generate(torch.tensor([row]), config)[0, len(row) :].tolist() for row in rows]
    generator = HybridCandidateGenerator(REFERENCE / case, cost=tiny.FLAT, max_draft_tokens=12)
    two = type("Batching", (), {"max_requests_per_batch": 2})
    ours = target.generate_batch(rows, config, two, candidate_generator=generator)
    assert [output.generated_tokens for output in ours.values()] == plain
    assert generator.last_stats.drafter_passes and generator.last_stats.accepted.total()


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_weights_in_bfloat16_serve_a_target_in_float32(target, case, changed):
    saved = load_file(REFERENCE / case / "model.safetensors")
    narrow = {name: t.bfloat16() for name, t in saved.items() if t.is_floating_point()}
    generator = ModelCandidateGenerator(changed(case, tensors=narrow), cost=tiny.FLAT)
    tiny.assert_same(target, networks.prompts(9, 4), generator, max_new_tokens=12)


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_weights_in_float32_serve_a_target_in_bfloat16(case):
    narrow = AutoModelForCausalLM.from_pretrained(REFERENCE / "target", dtype=torch.bfloat16)
    generator = ModelCandidateGenerator(REFERENCE / case, cost=tiny.FLAT)
    tiny.assert_same_up_to_a_tie(narrow, networks.prompts(9), generator)


@pytest.mark.parametrize("case", ["z-lab-dflash2", "speculators-dspark", "deepspec-dspark"])
def test_tokens_beyond_the_drafters_vocabulary_are_read_but_not_drafted(case, monkeypatch):
    monkeypatch.setattr("hf_hybrid_spec.drafters.dflash.kind.is_same_vocabulary", lambda *_: True)
    padded = AutoModelForCausalLM.from_pretrained(REFERENCE / "target")
    torch.manual_seed(0)
    padded.resize_token_embeddings(14, mean_resizing=False)
    generator = HybridCandidateGenerator(REFERENCE / case, cost=tiny.FLAT)
    options = {"max_new_tokens": 20, "sequence_bias": [[[2, 13], 20.0]]}
    text, _ = tiny.assert_same(padded, networks.prompts(9), generator, **options)
    assert 13 in text and generator.last_stats.drafter_passes


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_a_long_prompt_is_read_in_pieces(target, case, monkeypatch):
    monkeypatch.setattr("hf_hybrid_spec.drafters.states.drafter._CHUNK", 4)
    monkeypatch.setattr("hf_hybrid_spec.drafters.states.drafter.MAX_NEW", 4)
    assert_authors_scores(*drafted_along_the_chain(target, REFERENCE / case, monkeypatch))


def test_other_forms_of_the_same_checkpoints(target, changed, monkeypatch):
    """Older releases of speculators save more, and Z Lab publishes its tables under other names."""
    tables = load_file(REFERENCE / "z-lab-dflash2" / "model.safetensors")
    renamed = {}
    for name in "predecessor", "successor":
        bare = f"candidate_selector.{name}_codebook"
        renamed |= {bare: tables[f"{bare}.weight"], f"{bare}.weight": None}
    copies = {"embed_tokens.weight": target.get_input_embeddings().weight.detach()}
    for case, settings, tensors in [
        ("z-lab-dflash2", {}, renamed),
        ("speculators-dflash", {"max_anchors": 3072}, copies | {"d2t": None}),
        ("speculators-dspark", {"sample_from_anchor": None}, {}),
        ("speculators-dspark-gated", {"sample_from_anchor": None}, {}),
    ]:
        with monkeypatch.context() as patch:
            folder = changed(case, settings, tensors)
            assert_authors_scores(*drafted_along_the_chain(target, folder, patch))


LAYER = "transformer_layer_config"


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("jetspec-causal", {"dflash_config.projector_type": "x"}, "`dflash_config.projector_type`"),
        ("jetspec-causal", {"draft_shift": False}, "`draft_shift`"),
        ("jetspec-causal", {"dflash_config.target_hidden_size": 32}, "`target_hidden_size` = 32"),
        ("jetspec-causal", {"dflash_config.mask_token_id": None}, "no `mask_token_id`"),
        ("jetspec-causal", {"block_size": 1}, "`block_size` must be .* at least 2"),
        ("jetspec-causal", {"model_type": "laguna"}, "`model_type` = 'laguna'"),
        ("z-lab-dflash2", {"dflash_config.selector_rank": None}, "no `selector_rank`"),
        ("z-lab-dflash2", {"dflash_config.conv_group_size": 5}, "`conv_group_size`"),
        ("z-lab-dflash2", {"dflash_config.selector_top_k": 13}, "`selector_top_k`"),
        (
            "deepspec-dspark",
            {"architectures": ["Qwen3ForCausalLM"]},
            "`target_layer_ids`.*Qwen3For",
        ),
        ("deepspec-dspark", {"markov_head_type": "lstm"}, "`markov_head_type` = 'lstm'"),
        ("deepspec-dspark", {"markov_rank": 0}, "`confidence_head_with_markov`"),
        ("deepspec-dspark", {"enable_confidence_head": False}, "`confidence_head.proj.*expected"),
        ("deepspec-dspark", {"target_layer_ids": [-2, 1, 4]}, "`target_layer_ids` must be"),
        ("deepspec-dspark-gemma4", {"enable_moe_block": True}, "`enable_moe_block` = True"),
        ("deepspec-eagle3", {"norm_output": True}, "`norm_output`"),
        ("deepspec-eagle3", {"architectures": ["NewEagle3Model"]}, "NewEagle3Model"),
        ("deepspec-eagle3", {"architectures": ["LlamaForCausalLMEagle4"]}, "Eagle4.*EAGLE-4"),
        ("deepspec-eagle3", {"efficient_lm_head_config": {"rank": 4}}, "`efficient_lm.*EAGLE-4"),
        ("speculators-dflash", {"speculators_model_type": "xpress"}, "_type` is 'xpress'"),
        ("speculators-dflash", {f"{LAYER}.hc_mult": 4}, f"`{LAYER}.hc_mult`"),
        ("speculators-dflash", {"markov_rank": 3}, "`markov_rank`"),
        ("speculators-dflash2", {"draft_vocab_size": 10}, "`draft_vocab_size` = 10"),
        ("speculators-peagle", {"speculators_model_type": "eagle3", "new": 1}, "`new`"),
        ("speculators-peagle", {"shift_targets": True}, "`shift_targets`"),
        ("speculators-peagle", {"mask_token_id": 12}, "`mask_token_id`, 12"),
    ],
)
def test_a_setting_that_we_do_not_understand_is_refused_by_name(changed, case, settings, message):
    with pytest.raises(ValueError, match=message):
        ModelCandidateGenerator(changed(case, settings))


@pytest.mark.parametrize(
    ("case", "tensors", "message"),
    [
        ("jetspec-causal", {"lm_head.weight": torch.ones(12, 16)}, "`lm_head.weight` is not exp"),
        ("deepspec-dspark", {"markov_head.markov_w2.weight": None}, "markov_w2.weight` is missing"),
        ("deepspec-dflash", {"fc.weight": torch.ones(16, 16)}, "`fc.weight` has the shape"),
        ("speculators-dflash", {"d2t": torch.full([10], 5)}, "`d2t` must hold"),
        ("speculators-peagle", {"mask_hidden": None}, "`mask_hidden` is missing"),
        ("speculators-peagle", {"layers.2.gate": torch.ones(1)}, "`layers.2.gate` is not expected"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(changed, case, tensors, message):
    with pytest.raises(ValueError, match=message):
        ModelCandidateGenerator(changed(case, tensors=tensors))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("deepspec-dspark", {"num_hidden_layers": 7}, "6 layers, not 7"),
        ("deepspec-eagle3", {"num_hidden_layers": 7}, "6 layers, not 7"),
        ("speculators-dflash", {"num_hidden_layers": 4}, "`aux_hidden_state_layer_ids`"),
        ("z-lab-dflash2", {"vocab_size": 40}, "vocabulary of 12, not 40"),
        ("speculators-peagle", {"hidden_size": 32}, "hidden size of 16, not 32"),
    ],
)
def test_a_drafter_for_another_target_is_refused(case, changes, message):
    other = networks.target("llama", **{"hidden_size": 16, "num_hidden_layers": 6} | changes)
    generator = ModelCandidateGenerator(REFERENCE / case)
    with pytest.raises(ValueError, match=f"another target.*{message}"):
        other.generate(**networks.prompts(4), max_new_tokens=3, candidate_generator=generator)


def test_deepspecs_head_can_be_saved_unless_its_layer_is_gemmas(target, tmp_path, monkeypatch):
    Eagle3Head.from_pretrained(REFERENCE / "deepspec-eagle3").save_pretrained(tmp_path / "qwen3")
    shutil.copy(REFERENCE / "deepspec-eagle3" / "expected.safetensors", tmp_path / "qwen3")
    assert_authors_scores(*drafted_along_the_chain(target, tmp_path / "qwen3", monkeypatch))
    with pytest.raises(ValueError, match="Gemma 4 layer cannot be saved"):
        Eagle3Head.from_pretrained(REFERENCE / "deepspec-eagle3-gemma4").save_pretrained(tmp_path)


def test_transformers_own_loop_is_offered_only_the_drafters_that_it_can_run():
    def stock(folder):
        drafter = resolve_drafter(folder, "assistant_model")
        return kind_of(drafter).stock(drafter, None)

    assert not any(stock(folder) for folder in [Z_LAB / "scaled", *map(REFERENCE.joinpath, CASES)])
    asking, expected = stock(Z_LAB / "full"), load_file(Z_LAB / "full" / "expected.safetensors")
    pair = networks.Pair(AutoModelForCausalLM.from_pretrained(Z_LAB / "target"), None, asking, None)
    _, logits = pair.drafted(expected["text"][:FIRST_LENGTH].tolist())
    torch.testing.assert_close(logits, expected["logits"][0], atol=1e-4, rtol=0)
