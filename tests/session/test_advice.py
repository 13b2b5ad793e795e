import pytest
from peft import LoraConfig, get_peft_model

from hf_hybrid_spec import HybridCandidateGenerator
from tests import tiny


def advice_for(model, inputs, **options):
    _, generator = tiny.assert_same(model, inputs, **options)
    return " ".join(generator.last_stats.advice)


def test_a_call_that_nothing_held_back_gets_no_advice(model, inputs):
    assert advice_for(model, inputs) == ""


def test_adapters_are_named_with_their_remedy(inputs):
    model = get_peft_model(
        tiny.build(), LoraConfig(target_modules=["q_proj"], use_dora=True)
    ).eval()
    assert "merge_and_unload" in advice_for(model, inputs)


@pytest.mark.parametrize(
    ("architecture", "words"), [("gpt2", "unknown architecture"), ("bloom", "one chain")]
)
def test_a_slower_runner_is_explained(inputs, architecture, words):
    assert words in advice_for(tiny.shared(architecture), inputs)


def test_lockstep_is_explained(model, batch):
    advice = advice_for(model, batch, logits_processor=[lambda _, scores: scores])
    assert "custom logits processor" in advice


def test_advice_is_printed_and_summed_without_repeats(model, inputs):
    generator = HybridCandidateGenerator(fast_linear=False, max_draft_tokens=0)
    for _ in range(2):
        model.generate(**inputs, max_new_tokens=40, candidate_generator=generator)
    printed = " ".join(str(generator.last_stats).split())
    assert "`fast_linear` is off" in printed
    assert "Few tokens came from drafts" in printed
    assert generator.total_stats.advice == generator.last_stats.advice
