"""Drafters under the tensor names and configs that their authors publish.

z_lab/ has random weights, and the logits that Z Lab's own implementation (their package `dflash`
0.1.0) gave for them: one block after each of a text's first 10 to 20 tokens.
"""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_hybrid_spec import ModelCandidateGenerator
from hf_hybrid_spec.drafters.mtp.kind import missing_release
from hf_hybrid_spec.drafters.state_drafter import StateDrafter
from hf_hybrid_spec.policy.draft import Draft
from tests import tiny
from tests.backends.cpu.families import build
from tests.drafters import networks

Z_LAB = Path(__file__).with_name("z_lab")
both_runners = pytest.mark.parametrize("fast", [True, False])


def scores_along(monkeypatch, chain):
    """By each text that the drafter is asked about, its scores after each start of `chain`."""
    evaluate, seen = StateDrafter.evaluate, {}

    def watched(self, drafts):
        evaluate(self, {id: Draft.chain(chain) for id in drafts})
        for id in drafts:
            rows = [self.scores(id, chain[:count]) for count in range(len(chain) + 1)]
            seen[tuple(self.sequences[id].request.tokens)] = torch.stack(rows)
        return evaluate(self, drafts)

    monkeypatch.setattr(StateDrafter, "evaluate", watched)
    return seen


@both_runners
@pytest.mark.parametrize("case", ["full", "windows", "scaled"])
def test_z_labs_dflash_gives_the_logits_of_their_own_code(case, fast, monkeypatch):
    expected = load_file(Z_LAB / case / "expected.safetensors")
    model, text = AutoModelForCausalLM.from_pretrained(Z_LAB / "target"), expected["text"][None]
    seen = scores_along(monkeypatch, (2,) * (expected["logits"].shape[1] - 1))
    generator = ModelCandidateGenerator(Z_LAB / case, cost=tiny.FLAT, fast_linear=fast)
    assert model.generate(text[:, :9], max_new_tokens=12, candidate_generator=generator).equal(text)
    assert len(seen) > 2 and generator.last_stats.runner == ("fused" if fast else "trees")
    for tokens, scores in seen.items():
        torch.testing.assert_close(scores, expected["logits"][len(tokens) - 10], atol=1e-4, rtol=0)


class QwenMtp(torch.nn.Module):
    """With the tensor names of Qwen's checkpoints, as vLLM's qwen3_5_mtp.py reads them."""

    def __init__(self, model):
        super().__init__()
        decoder, width = model.get_decoder(), model.config.get_text_config().hidden_size
        last = decoder.layers[-1]
        self.layers = torch.nn.ModuleList([type(last)(decoder.config, len(decoder.layers) - 1)])
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
            setattr(self, name, type(decoder.norm)(width, decoder.config.rms_norm_eps))
        for weight in self.requires_grad_(False).parameters():
            weight.normal_(0, 0.2)

    @torch.no_grad()
    def logits(self, model, text):
        decoder, ids = model.get_decoder(), torch.tensor([text])
        states = self.pre_fc_norm_hidden(decoder(ids[:, :-1]).last_hidden_state)
        embedded = self.pre_fc_norm_embedding(decoder.embed_tokens(ids[:, 1:]))
        states = self.fc(torch.cat([embedded, states], 2))
        positions = torch.arange(len(text) - 1)[None]
        is_3d = "qwen3_5" in decoder.config.model_type
        angles = decoder.rotary_emb(states, positions.expand(3, 1, -1) if is_3d else positions)
        return model.lm_head(self.norm(self.layers[0](states, position_embeddings=angles)))[0, -1]

    def tensors(self, splits_experts):
        """Some checkpoints have each expert's matrices apart."""
        for name, tensor in self.state_dict().items():
            home, _, kind = f"mtp.{name}".rpartition(".")
            if not (splits_experts and home.endswith("experts")):
                yield f"mtp.{name}", tensor
                continue
            parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            for index, expert in enumerate(tensor):
                for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                    yield f"{home}.{index}.{part}.weight", weight.clone()


def with_vision(text):
    """The class that published checkpoints are saved from."""
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision["out_hidden_size"] = text.config.hidden_size
    kind = text.config.model_type.removesuffix("_text")
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.config.to_dict(), vision_config=vision
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


@both_runners
@pytest.mark.parametrize(
    ("family", "splits_experts", "auto"),
    [
        ("qwen3_next", True, "AutoModelForCausalLM"),
        ("qwen3_5_text", False, "AutoModelForCausalLM"),
        ("qwen3_5_text", False, "AutoModelForImageTextToText"),
        ("qwen3_5_moe_text", True, "AutoModelForCausalLM"),
        ("qwen3_5_moe_text", False, "AutoModelForImageTextToText"),
    ],
)
def test_qwens_mtp_layer(family, splits_experts, auto, fast, tmp_path, monkeypatch):
    if reason := missing_release():
        pytest.skip(reason)
    kinds = ["linear_attention", "full_attention"]
    text = build(family, num_hidden_layers=2, layer_types=kinds, eos_token_id=None)
    (text if family == "qwen3_next" else with_vision(text)).save_pretrained(tmp_path)
    layer, path = QwenMtp(text), tmp_path / "model.safetensors"
    save_file(load_file(path) | dict(layer.tensors(splits_experts)), path, {"format": "pt"})
    model, inputs = getattr(transformers, auto).from_pretrained(tmp_path), networks.prompts(9)
    before, seen = model.config.to_dict(), scores_along(monkeypatch, ())
    generator = ModelCandidateGenerator("mtp", cost=tiny.FLAT, fast_linear=fast)
    ours = model.generate(**inputs, max_new_tokens=8, candidate_generator=generator)
    assert ours.equal(model.generate(**inputs, max_new_tokens=8))
    assert len(seen) > 1 and model.config.to_dict() == before
    assert (generator.last_stats.runner == "fused") == fast
    for tokens, (scores,) in seen.items():
        torch.testing.assert_close(scores, layer.logits(model, tokens), atol=2e-4, rtol=0)
