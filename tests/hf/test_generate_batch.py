import functools
from contextlib import nullcontext

import pytest
import torch
from transformers import (
    ContinuousBatchingConfig,
    GenerationConfig,
    T5Config,
    T5ForConditionalGeneration,
)
from transformers.generation.continuous_batching.requests import GenerationOutput

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator
from hf_hybrid_spec.bulk.answering import Answerer
from hf_hybrid_spec.data.prompts import Prompt
from tests import tiny

PROMPTS = [tiny.prompts(2 + 3 * seed % 11, seed=seed)["input_ids"][0].tolist() for seed in range(9)]
THREE_ROWS = ContinuousBatchingConfig(max_requests_per_batch=3)


def alone(model, config, **given):
    rows = (model.generate(torch.tensor([ids]), config, **given)[0] for ids in PROMPTS)
    starts = (1 if model.config.is_encoder_decoder else len(ids) for ids in PROMPTS)
    return [row[start:].tolist() for row, start in zip(rows, starts, strict=True)]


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
    assert [output.generated_tokens for output in outputs.values()] == expected
    for output, ids in zip(outputs.values(), PROMPTS, strict=True):
        assert type(output) is GenerationOutput and output.is_finished() and output.error is None
        assert output.prompt_ids == ids and len(output.timestamps) == len(output.generated_tokens)
    assert list(map(len, generator.last_stats.token_sources)) == list(map(len, expected))
    tiny.assert_speculated(generator, sum(map(len, expected)) / 2)


def test_free_rows_are_refilled_and_no_prefill_is_padded(model):
    config = GenerationConfig(max_new_tokens=40, eos_token_id=[7, 8, 9])
    generator = HybridCandidateGenerator(max_draft_tokens=0)
    with tiny.counting(model) as shapes:
        outputs = model.generate_batch(PROMPTS, config, THREE_ROWS, candidate_generator=generator)
    lengths = [len(output.generated_tokens) for output in outputs.values()]
    assert sum(rows * width for rows, width in shapes) == sum(map(len, PROMPTS)) + sum(lengths) - 9
    waves = sum(max(lengths[start : start + 3]) - 1 for start in (0, 3, 6))
    assert len(generator.last_stats.pass_widths) < waves


def test_several_samples_of_each_prompt_follow_the_seed(model):
    config = GenerationConfig(max_new_tokens=12, do_sample=True, num_return_sequences=2)

    def sample(generator):
        torch.manual_seed(0)
        outputs = model.generate_batch(PROMPTS[:2], config, candidate_generator=generator)
        return {name: tuple(output.generated_tokens) for name, output in outputs.items()}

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
    assert [output.generated_tokens for output in others] == alone(model, config)


OPTIONS = [
    {"max_new_tokens": 9},
    {"max_new_tokens": 12, "eos_token_id": [7, 8, 9], "pad_token_id": 7, "min_length": 8},
    {"max_new_tokens": 12, "repetition_penalty": 1.5, "no_repeat_ngram_size": 1},
    {"max_length": 16, "forced_eos_token_id": 5},
    {"max_new_tokens": 20, "stop_strings": list("aeiou")},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: [*options][-1])
@pytest.mark.parametrize("name", ["llama", "mamba", "t5"])
def test_each_prompt_gets_what_it_gets_alone_on_either_path(name, options):
    model, config = t5() if name == "t5" else tiny.shared(name), GenerationConfig(**options)
    generator, given = HybridCandidateGenerator(), {"tokenizer": tiny.tokenizer()}
    with nullcontext() if name == "llama" else pytest.warns(FallbackWarning, match="Mamba|encoder"):
        outputs = model.generate_batch(PROMPTS, config, candidate_generator=generator, **given)
    expected = alone(model, config, **given)
    assert [output.generated_tokens for output in outputs.values()] == expected
    assert generator.last_stats.new_tokens == sum(map(len, expected))


@functools.cache
def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": tiny.VOCAB, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1}
    config = T5Config(**sizes, num_heads=4, decoder_start_token_id=0, initializer_factor=5.0)
    return T5ForConditionalGeneration(config).eval()


def test_it_decodes_in_eval_mode():
    model, config = tiny.build(attention_dropout=0.5), GenerationConfig(max_new_tokens=16)
    expected, generator = alone(model, config), HybridCandidateGenerator(cost=tiny.FLAT)
    generator.history.warm(expected)
    outputs = model.train().generate_batch(PROMPTS, config, candidate_generator=generator)
    assert [output.generated_tokens for output in outputs.values()] == expected
    tiny.assert_speculated(generator, 16 * len(PROMPTS) / 4)


def test_an_endless_job_keeps_no_list_of_its_passes(model):
    answerer = Answerer(model, tiny.tokenizer(), generator := HybridCandidateGenerator(), 9, 0.0)
    assert len([pair for pairs in answerer([Prompt.from_text("hi")] * 20) for pair in pairs]) == 20
    stats = generator.last_stats
    assert (stats.new_tokens, stats.pass_widths, stats.token_sources) == (180, [], [])


def test_bad_arguments_are_named(model):
    given = {"candidate_generator": HybridCandidateGenerator()}
    assert model.generate_batch([], **given) == {}
    with pytest.raises(ValueError, match="req_1"):
        model.generate_batch([[5], []], **given)
    with pytest.raises(TypeError, match="`max_tokens`"):
        model.generate_batch([[5]], max_tokens=3, **given)
