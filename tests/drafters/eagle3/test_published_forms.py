"""Each form must draft just as the same weights do in the form that we write."""

import json

import pytest
from safetensors.torch import load_file, save_file

from hf_hybrid_spec import Eagle3Head, ModelCandidateGenerator
from hf_hybrid_spec.drafters.state_drafter import StateDrafter
from tests import tiny
from tests.drafters import networks
from tests.drafters.eagle3 import heads

ONE = tiny.prompts(9, vocab=heads.VOCAB)


def flat(**extra):
    def edit(config, tensors):
        layer = config["transformer_layer_config"]
        config.clear()
        config.update(layer, draft_vocab_size=heads.VOCAB, **extra)
        for name in list(tensors):
            tensors[name.replace("layers.0.", "midlayer.")] = tensors.pop(name)

    return edit


def says_llama(config, _):
    config["speculators_config"]["verifier"]["architectures"] = ["LlamaForCausalLM"]


def no_lm_head(config, tensors):
    config["draft_vocab_size"] = None
    del tensors["lm_head.weight"]


def assert_drafts_as(head, model, given, monkeypatch):
    evaluate, errors = StateDrafter.evaluate, []

    def compared(self, drafts):
        tops, path = evaluate(self, drafts), drafts[0].paths()[-1]
        expected = heads.recomputed(model, head, self.sequences[0].request.tokens, path)
        errors.append(float((self.scores(0, path) - expected).abs().max()))
        return tops

    monkeypatch.setattr(StateDrafter, "evaluate", compared)
    generator = ModelCandidateGenerator(given, cost=tiny.FLAT)
    model.generate(**ONE, max_new_tokens=4, candidate_generator=generator)
    assert max(errors) < 2e-4


@pytest.mark.parametrize(
    ("edit", "flags"),
    [
        (flat(num_hidden_layers=40), {}),
        (flat(eagle_config={"norm_before_fc": True}), {"norm_before_fc": True}),
        (says_llama, {}),
        (no_lm_head, {}),
    ],
)
def test_a_published_form(edit, flags, tmp_path, monkeypatch):
    model, head = heads.target("qwen3"), heads.head(draft_vocab_size=heads.VOCAB, **flags)
    head.d2t.zero_()
    head.lm_head.weight.copy_(model.lm_head.weight.detach())
    head.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    tensors = load_file(tmp_path / "model.safetensors")
    edit(config, tensors)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors")
    loaded = Eagle3Head.from_pretrained(tmp_path)
    assert_drafts_as(head, model, loaded, monkeypatch)
    loaded.save_pretrained(tmp_path / "again")
    assert len(load_file(tmp_path / "again" / "model.safetensors")) == len(tensors)


def test_a_head_that_we_trained_for_llama_is_still_refused_elsewhere(tmp_path):
    head = heads.head(target_architectures=["LlamaForCausalLM"], target_layers=heads.LAYERS)
    head.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="the architecture LlamaForCausalLM"):
        heads.target("qwen3").generate(
            **ONE, max_new_tokens=3, candidate_generator=ModelCandidateGenerator(tmp_path)
        )


def test_a_target_that_skips_tokens_in_its_last_layers_gives_all_states(monkeypatch):
    head = heads.head(draft_vocab_size=heads.VOCAB, layer_ids=[1, 2, 3])
    head.d2t.zero_()
    assert_drafts_as(head, networks.target("gemma4_text"), head, monkeypatch)
