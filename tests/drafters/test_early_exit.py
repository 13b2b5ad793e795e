import copy
import gc
import weakref

import pytest
import torch

from hf_hybrid_spec import HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.drafters.early_exit import first_layers
from tests import tiny

LAYERS = {
    "llama": {},
    "gpt2": {},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}


def deep(name):
    """Its last layer changes little, as in a model that was trained to exit early."""
    model = tiny.build(name, num_hidden_layers=4, **LAYERS[name])
    for key, weight in model.named_parameters():
        if ".3." in key:
            weight.data *= 0.3
    return model


@pytest.mark.parametrize("name", LAYERS)
def test_the_first_layers_draft_for_a_batch(name, batch):
    model = deep(name)
    config = copy.deepcopy(model.config.to_dict())
    generator = ModelCandidateGenerator(assistant_early_exit=3, cost=tiny.FLAT)
    tiny.assert_same(model, batch, generator)
    assert model.config.to_dict() == config


def test_the_exit_is_the_head_on_that_layers_state_and_shares_the_weights(inputs):
    model = deep("llama")
    early = first_layers(model, 2)
    state = model(**inputs, output_hidden_states=True).hidden_states[2]
    torch.testing.assert_close(early(**inputs).logits, model.lm_head(model.model.norm(state)))
    assert set(early.parameters()) < set(model.parameters())
    assert len(model.model.layers) == 4


def test_transformers_own_argument_works_with_any_of_our_generators(batch):
    model, generator = deep("llama"), HybridCandidateGenerator(cost=tiny.FLAT)
    options = {**batch, "max_new_tokens": 30}
    ours = model.generate(**options, assistant_early_exit=3, candidate_generator=generator)
    assert ours.equal(model.generate(**options))
    assert generator.last_stats.accepted["model"] > 10
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_bad_exit_is_refused(model, inputs):
    for options in (
        {"assistant_early_exit": 0},
        {"assistant_early_exit": 1, "assistant_model": model},
    ):
        with pytest.raises(ValueError, match="`assistant_early_exit`"):
            HybridCandidateGenerator(**options)
    generator = HybridCandidateGenerator(assistant_early_exit=2)
    with pytest.raises(ValueError, match="from 1 to 1"):
        model.generate(**inputs, max_new_tokens=5, candidate_generator=generator)
