"""Transformers' own arguments beside our generator, and the target's outputs for other ones."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.generation.candidate_generator import CandidateGenerator
from transformers.modeling_layers import MtpModel

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator
from hf_hybrid_spec.bench.methods import make_method
from tests import tiny
from tests.drafters import networks
from tests.drafters.networks import with_dflash, with_gemma, with_mtp

ONE = networks.prompts(9)


def test_a_calls_assistant_takes_the_place_of_the_generators_for_that_call(model, batch):
    generator = HybridCandidateGenerator(tiny.build(seed=1), sources=["model"], cost=tiny.FLAT)
    options = {**batch, "max_new_tokens": 12, "candidate_generator": generator}
    plain = model.generate(**batch, max_new_tokens=12)
    assert model.generate(**options, assistant_model=model).equal(plain)
    helped = generator.last_stats
    assert model.generate(**options).equal(plain)
    assert helped.accepted["model"] > 2 * generator.last_stats.accepted["model"]


def test_a_name_or_a_lossy_setting_in_a_call_is_not_taken(model, inputs, model_folder):
    options = {**inputs, "max_new_tokens": 4, "candidate_generator": HybridCandidateGenerator()}
    with pytest.raises(TypeError, match="takes a loaded `assistant_model`"):
        model.generate(**options, assistant_model=model_folder)
    with pytest.warns(FallbackWarning, match="own assisted generation"):
        model.generate(**options, assistant_model=model, assistant_ensemble_weight=0.5)


@pytest.mark.parametrize("make", [with_dflash, with_gemma, with_mtp])
def test_bench_asks_transformers_own_loop_as_its_users_do(make):
    pair = make()
    assert make_method("assistant", pair.assistant, []).arguments == pair.asking


def test_mtp_layers_are_read_once_from_the_targets_checkpoint(tmp_path, monkeypatch):
    pair = with_mtp("mellum")
    pair.target.save_pretrained(tmp_path)
    names = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    names |= {"post_norm": "norm", "mtp_block": "layers.0"}
    tensors = load_file(tmp_path / "model.safetensors")
    for key, tensor in pair.network.layers[0].state_dict().items():
        part, _, rest = key.partition(".")
        tensors[f"mtp.{names[part]}.{rest}"] = tensor
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    generator = HybridCandidateGenerator(history=False, cost=tiny.FLAT)
    plain = model.generate(**ONE, max_new_tokens=8)
    ours = model.generate(**ONE, max_new_tokens=8, use_mtp=True, candidate_generator=generator)
    assert ours.equal(plain) and generator.last_stats.drafter_passes
    monkeypatch.delattr(MtpModel, "get_weight_conversions")
    config = GenerationConfig(max_new_tokens=8, use_mtp=True)
    rows = model.generate_batch(ONE["input_ids"].tolist(), config, candidate_generator=generator)
    assert rows["req_0"].generated_tokens == plain[0, 9:].tolist()
    assert generator.last_stats.drafter_passes and config.use_mtp


def test_a_target_without_mtp_layers_is_refused(model, inputs, tmp_path):
    with_mtp().target.save_pretrained(tmp_path)
    stripped = AutoModelForCausalLM.from_pretrained(tmp_path)
    for target, message in (model, "has no MTP layers"), (stripped, "Cannot load the MTP layers"):
        with pytest.raises(ValueError, match=message):
            target.generate(
                **ONE,
                max_new_tokens=3,
                use_mtp=True,
                candidate_generator=HybridCandidateGenerator(),
            )


def test_an_old_transformers_is_told_the_release_that_mtp_needs(model, inputs, monkeypatch):
    monkeypatch.delattr(MtpModel, "forward_layer", raising=False)
    with pytest.raises(ValueError, match=r"needs Transformers 5\.20"):
        model.generate(
            **inputs, max_new_tokens=3, candidate_generator=HybridCandidateGenerator("mtp")
        )
    options = {
        "use_mtp": True,
        "max_new_tokens": 3,
        "candidate_generator": HybridCandidateGenerator(),
    }
    with (
        pytest.warns(UserWarning, match=r"needs Transformers 5\.20"),
        pytest.warns(FallbackWarning),
        pytest.raises(ValueError, match="Could not find `num_mtp_layers`"),  # its own loop
    ):
        model.generate(**inputs, **options)


@pytest.mark.parametrize(
    ("make", "changes", "target", "message"),
    [
        (with_dflash, {"hidden_size": 16}, "llama", "hidden size of 16, not 32"),
        (with_dflash, {"target_layer_ids": [0, 4]}, "llama", "`target_layer_ids`"),
        (with_dflash, {"mask_token_id": 12}, "llama", "mask token 12"),
        (with_gemma, {"backbone_hidden_size": 16}, "gemma4_text", "hidden size of 16, not 32"),
        (with_gemma, {}, "llama", "LlamaForCausalLM does not give"),
    ],
)
def test_a_drafter_for_another_target_is_refused(make, changes, target, message):
    generator = HybridCandidateGenerator(make(**changes).network)
    with pytest.raises(ValueError, match=f"another target.*{message}"):
        networks.target(target).generate(**ONE, max_new_tokens=3, candidate_generator=generator)


@pytest.mark.parametrize("make", [with_dflash, with_gemma, with_mtp])
def test_they_are_no_companions_and_need_the_target(make, model):
    assistant = make().assistant
    with pytest.raises((TypeError, ValueError), match="`companion_model`"):
        HybridCandidateGenerator(model, companion_model=assistant)
    with pytest.raises(ValueError, match="cannot copy"):
        HybridCandidateGenerator(assistant, companion_model="quantized")
    with pytest.raises(ValueError, match="needs the target"):
        HybridCandidateGenerator(assistant).get_candidates(ONE["input_ids"])


class Listening(CandidateGenerator):
    """Notes what it is given, and what the generator that it stands for makes of that.

    It then offers the true text, spoilt at every fourth place, so that some drafts are accepted.
    """

    requires_model_outputs = True

    def __init__(self, inner, text):
        self.inner, self.calls = inner, []
        self.text = (text + (torch.arange(text.shape[1]) % 4 == 0)) % networks.VOCAB
        self.model_kwargs_overrides = inner.model_kwargs_overrides
        self.num_drafting_tokens = getattr(inner, "num_drafting_tokens", None)

    def get_candidates(self, input_ids, **given):
        candidates, logits = self.inner.get_candidates(input_ids, **given)
        positions = given["model_kwargs"]["position_ids"].tolist()
        self.calls.append((positions, int(given["n_last_matches"]), logits))
        draft = self.text[:, input_ids.shape[1] : candidates.shape[1]]
        return torch.cat([input_ids, draft], 1), logits

    def update_candidate_strategy(self, *_):
        pass


@pytest.mark.parametrize(
    ("make", "options"),
    [(with_dflash, {"prefill_chunk_size": 4}), (with_gemma, {}), (with_mtp, {})],
)
def test_another_generator_gets_what_transformers_own_loop_gives_it(make, options, monkeypatch):
    pair = make()
    text = pair.target.generate(**ONE, max_new_tokens=50)
    with networks.lending():
        ours, theirs = (Listening(pair.transformers_generator(), text) for _ in range(2))
    got = pair.target.generate(**ONE, **options, max_new_tokens=30, candidate_generator=ours)
    monkeypatch.setattr(pair.target, "_get_candidate_generator", lambda **_: theirs)
    assert got.equal(pair.target.generate(**ONE, **pair.asking, max_new_tokens=30))
    assert got.equal(text[:, :39]) and any(matches for _, matches, _ in ours.calls)
    # Near the end we cut the drafts short.
    torch.testing.assert_close(ours.calls[:-4], theirs.calls[: len(ours.calls) - 4])
    tiny.assert_unpatched(pair.target)
