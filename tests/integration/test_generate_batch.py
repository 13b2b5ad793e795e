import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator
from tests import tiny

PROMPTS = [tiny.prompts(2 + 3 * seed % 11, seed=seed)["input_ids"][0].tolist() for seed in range(9)]
THREE_ROWS = ContinuousBatchingConfig(max_requests_per_batch=3)


def alone(model, config):
    rows = (model.generate(torch.tensor([ids]), config)[0] for ids in PROMPTS)
    return [row[len(ids) :].tolist() for row, ids in zip(rows, PROMPTS, strict=True)]


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text", "lfm2"])
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3, "min_new_tokens": 4}])
@pytest.mark.usefixtures("either_runner")
def test_each_prompt_gets_its_plain_output_in_transformers_own_form(name, options):
    model = tiny.shared(name)
    config = GenerationConfig(max_new_tokens=25, eos_token_id=[7, 8, 9], **options)
    expected, generator = alone(model, config), HybridCandidateGenerator(cost=tiny.FLAT)
    generator.history.warm(expected)
    outputs = model.generate_batch(PROMPTS, config, THREE_ROWS, True, candidate_generator=generator)
    assert list(outputs) == [f"req_{index}" for index in range(9)]
    assert [own.generated_tokens for own in outputs.values()] == expected
    for own, ids in zip(outputs.values(), PROMPTS, strict=True):
        assert type(own) is GenerationOutput and own.is_finished() and own.error is None
        assert own.prompt_ids == ids and len(own.timestamps) == len(own.generated_tokens)
    assert list(map(len, generator.last_stats.token_sources)) == list(map(len, expected))
    tiny.assert_speculated(generator, sum(map(len, expected)) / 2)


def test_free_rows_are_refilled_and_no_prefill_is_padded(model):
    config = GenerationConfig(max_new_tokens=40, eos_token_id=[7, 8, 9])
    generator = HybridCandidateGenerator(max_draft_tokens=0)
    with tiny.counting(model) as shapes:
        outputs = model.generate_batch(PROMPTS, config, THREE_ROWS, candidate_generator=generator)
    lengths = [len(own.generated_tokens) for own in outputs.values()]
    assert sum(rows * width for rows, width in shapes) == sum(map(len, PROMPTS)) + sum(lengths) - 9
    waves = sum(max(lengths[start : start + 3]) - 1 for start in (0, 3, 6))
    assert len(generator.last_stats.pass_widths) < waves


def test_several_samples_of_each_prompt_follow_the_seed(model):
    config = GenerationConfig(max_new_tokens=12, do_sample=True, num_return_sequences=2)

    def sample(generator):
        torch.manual_seed(0)
        outputs = model.generate_batch(PROMPTS[:2], config, candidate_generator=generator)
        return {name: tuple(own.generated_tokens) for name, own in outputs.items()}

    first = sample(generator := HybridCandidateGenerator(model, cost=tiny.FLAT))
    tiny.assert_speculated(generator, 12)
    assert list(first) == ["req_0__child#0", "req_0", "req_1__child#0", "req_1"]
    assert len(set(first.values())) == 4
    assert sample(HybridCandidateGenerator(max_draft_tokens=0)) == first


def test_a_prompt_that_fails_takes_no_other_with_it(model):
    config, generator = GenerationConfig(max_new_tokens=9), HybridCandidateGenerator()
    outputs = model.generate_batch([[tiny.VOCAB], *PROMPTS], config, candidate_generator=generator)
    failed, *others = outputs.values()
    assert failed.error and not failed.generated_tokens
    assert [own.generated_tokens for own in others] == alone(model, config)


def test_a_model_that_cannot_speculate_still_answers():
    model, config = tiny.shared("mamba"), GenerationConfig(max_new_tokens=9)
    with pytest.warns(FallbackWarning, match="Mamba"):
        outputs = model.generate_batch(
            PROMPTS, config, candidate_generator=HybridCandidateGenerator()
        )
    assert [own.generated_tokens for own in outputs.values()] == alone(model, config)


def test_bad_arguments_are_named(model):
    given = {"candidate_generator": HybridCandidateGenerator()}
    assert model.generate_batch([], **given) == {}
    with pytest.raises(ValueError, match="req_1"):
        model.generate_batch([[5], []], **given)
    with pytest.raises(TypeError, match="`max_tokens`"):
        model.generate_batch([[5]], max_tokens=3, **given)
