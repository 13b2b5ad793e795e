import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from hf_hybrid_spec import Eagle3Head, HybridCandidateGenerator
from hf_hybrid_spec.target.rotary import rotated
from hf_hybrid_spec.training.eagle3.unroll import unrolled
from tests import tiny
from tests.drafters.eagle3 import heads

CASES = ["flags-off", "flags-on", "qwen3-fc-norm"]
IDS = "eagle_aux_hidden_state_layer_ids"


def error_from_reference(head, case):
    expected = load_file(heads.REFERENCE / case / "expected.safetensors")
    steps = list(unrolled(head, expected["features"], head.embed_tokens(expected["ids"]), 4))
    assert [len(step) for step in steps] == [9, 8, 7, 6]
    pairs = zip(steps, expected["logits"], strict=True)
    return max(float((ours - theirs[: len(ours)]).abs().max()) for ours, theirs in pairs)


@pytest.fixture
def flat(tmp_path):
    """Writes the reference without flags in the flat layout, with changes. None removes."""
    source = heads.REFERENCE / "flags-off"

    def write(config=None, tensors=None, pickled=False):
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()
        layer = json.loads((source / "config.json").read_text())["transformer_layer_config"]
        layer["rope_theta"] = layer.pop("rope_parameters")["rope_theta"]
        layer |= {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
        layer |= {"draft_vocab_size": 24, **(config or {})}
        (tmp_path / "config.json").write_text(json.dumps(layer))
        saved = load_file(source / "model.safetensors").items()
        saved = {k.replace("layers.0", "midlayer"): v for k, v in saved} | (tensors or {})
        saved = {name: tensor for name, tensor in saved.items() if tensor is not None}
        if pickled:
            torch.save(saved, tmp_path / "pytorch_model.bin")
        else:
            save_file(saved, tmp_path / "model.safetensors")
        return tmp_path

    return write


@pytest.mark.parametrize("case", CASES)
def test_logits_match_those_of_speculators_before_and_after_a_save(case, tmp_path):
    head = Eagle3Head.from_pretrained(heads.REFERENCE / case)
    assert error_from_reference(head, case) < 1e-4
    head.save_pretrained(tmp_path)
    assert error_from_reference(Eagle3Head.from_pretrained(tmp_path), case) < 1e-4
    ours, theirs = (load_file(f / "model.safetensors") for f in (tmp_path, heads.REFERENCE / case))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("pickled", [False, True])
def test_the_flat_layout_gives_the_same_logits(flat, pickled):
    head = Eagle3Head.from_pretrained(flat(pickled=pickled))
    assert error_from_reference(head, "flags-off") < 1e-4


def test_a_declared_rope_theta_counts_unless_it_is_overridden(flat):
    folder = flat({"rope_theta": 50.0})
    assert error_from_reference(Eagle3Head.from_pretrained(folder), "flags-off") > 1e-2
    mended = Eagle3Head.from_pretrained(folder, rope_theta=10000)
    assert error_from_reference(mended, "flags-off") < 1e-4


def test_a_narrow_dtype_leaves_the_rotary_frequencies_whole():
    far = torch.tensor([[5000]]), torch.ones(1)
    assert heads.head().bfloat16().rotary.at(*far)[0].equal(heads.head().rotary.at(*far)[0])


@pytest.mark.parametrize("absent", ["d2t", "t2d"])
def test_either_vocabulary_map_is_enough(flat, absent):
    members = load_file(heads.REFERENCE / "flags-off" / "model.safetensors")["t2d"]
    head = Eagle3Head.from_pretrained(flat(tensors={absent: None}))
    scores = head.over_target(torch.arange(24.0)[None], 40)[0]
    assert scores[members].tolist() == list(range(24))
    assert (scores[~members] == -torch.inf).all()


def test_a_whole_vocabulary_needs_no_map_and_embeddings_are_optional(flat):
    changes = {"d2t": None, "t2d": None, "embed_tokens.weight": None}
    changes["lm_head.weight"] = torch.ones(40, 16)
    head = Eagle3Head.from_pretrained(flat({"draft_vocab_size": 40}, changes))
    assert head.embed_tokens is None
    assert head.over_target(torch.arange(40.0)[None], 40)[0].tolist() == list(range(40))


def test_both_conventions_for_layer_ids(flat, tmp_path):
    def read(folder, **options):
        return Eagle3Head.from_pretrained(folder, **options).config.state_ids(32)

    assert read(flat()) == [2, 16, 29]
    assert read(flat({"eagle_config": {IDS: [1, 9, 20]}})) == [2, 10, 21]
    assert read(flat({IDS: [2, 10, 21]})) == [2, 10, 21]
    assert read(tmp_path, layer_ids=[0, 5, 32]) == [0, 5, 32]
    heads.head(layer_ids=[1, 9, 20]).save_pretrained(tmp_path / "speculators")
    assert read(tmp_path / "speculators") == [1, 9, 20]


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {"midlayer.hidden_norm.weight": None}, "`midlayer.hidden_norm.weight` is missing"),
        ({}, {"d2t": None, "t2d": None}, "`d2t` is missing"),
        ({"norm_before_fc": True}, {}, "`input_norm.weight` is missing"),
        ({}, {"fc.bias": torch.ones(16)}, "`fc.bias` is not expected"),
        ({}, {"fc.weight": torch.ones(16, 32)}, r"`fc.weight` .* \[16, 32\], not \[16, 48\]"),
        ({}, {"norm.weight": torch.full([16], torch.nan)}, "`norm.weight` .* not finite"),
        ({}, {"d2t": torch.full([24], 17)}, "`d2t` must hold"),
        (
            {"num_hidden_layers": 2},
            {"layers.1.mlp.up_proj.weight": torch.ones(1)},
            "several layers",
        ),
        ({}, {"lm_head.weight": None}, "`lm_head.weight` is missing"),
        ({"speculators_model_type": "dflash"}, {}, "'dflash'"),
        ({"hf_hybrid_spec": {"format_version": 2}}, {}, "upgrade"),
    ],
)
def test_loading_is_strict(flat, config, tensors, message):
    with pytest.raises(ValueError, match=message):
        Eagle3Head.from_pretrained(flat(config, tensors))


def test_a_pickle_cannot_run_code_and_a_cut_file_is_named(flat, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(ValueError, match=r"pytorch_model\.bin"):
        Eagle3Head.from_pretrained(flat(tensors={"fc.weight": Touches()}, pickled=True))
    assert not (tmp_path / "ran").exists()
    path = flat() / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        Eagle3Head.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_hidden_size": 48}, "hidden size of 48, not 32"),
        ({"vocab": 40}, "vocabulary of 40, not 12"),
        ({"target_layers": 9, "target_name": "team/big"}, r"\(team/big\), with 9 layers, not 8"),
        ({"target_architectures": ["Qwen3ForCausalLM"]}, "Qwen3ForCausalLM, not Llama"),
        ({"layer_ids": [1, 2, 9]}, "`layer_ids`"),
    ],
)
def test_a_head_for_another_target_is_refused(changes, message):
    generator = HybridCandidateGenerator(heads.head(**changes))
    with pytest.raises(ValueError, match=f"another target.*{message}"):
        heads.target().generate(
            torch.tensor([[2]]), max_new_tokens=3, candidate_generator=generator
        )


def test_what_a_head_cannot_do_is_refused(model_folder):
    with pytest.raises(ValueError, match="needs the target"):
        HybridCandidateGenerator(heads.head()).get_candidates(torch.tensor([[2, 3]]))
    with pytest.raises(ValueError, match="cannot copy an EAGLE-3 head"):
        HybridCandidateGenerator(heads.head(), companion_model="quantized")
    with pytest.raises(TypeError, match="`companion_model`"):
        HybridCandidateGenerator(heads.target(), companion_model=heads.head())
    with pytest.raises(ValueError, match="not a head"):
        heads.head().save_pretrained(model_folder)
    with pytest.raises(ValueError, match="as an EAGLE-3 head"):
        Eagle3Head.from_pretrained(model_folder)


def test_a_folder_is_known_for_a_head(tmp_path):
    heads.head().save_pretrained(tmp_path)
    generator = HybridCandidateGenerator(tmp_path, sources=["model"], cost=tiny.FLAT)
    tiny.assert_same(heads.target(), tiny.prompts(9, vocab=heads.VOCAB), generator)


@pytest.mark.parametrize("axes", [{}, {"mrope_section": [1, 1, 0], "mrope_interleaved": True}])
def test_a_partial_rotary_turns_what_qwen3_5s_own_turns(axes, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    heads.head(layer={"head_dim": 16, "rope_parameters": rope | axes}).save_pretrained(tmp_path)
    head, keys = Eagle3Head.from_pretrained(tmp_path), torch.randn(1, 2, 7, 16)
    config = Qwen3_5TextConfig(head_dim=16, rope_parameters=rope | {"mrope_section": [1, 1, 0]})
    positions = torch.arange(3, 10)[None]
    angles = qwen.Qwen3_5TextRotaryEmbedding(config)(keys, positions.expand(3, 1, 7))
    expected = qwen.apply_rotary_pos_emb(keys, keys, *angles)[0]
    torch.testing.assert_close(rotated(keys, head.rotary.at(positions, keys)), expected)
