"""All places at once, against one at a time; and the noise, against its distribution."""

import numpy as np
import pytest
import torch
from scipy import stats

from hf_hybrid_spec.engine.sampler import KeyedNoise, Sampler
from hf_hybrid_spec.engine.scoring import Scorer
from hf_hybrid_spec.hf.prepare import jobs_of
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.session.job import Job
from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.target.prompts import Prompts
from tests import tiny

OPTIONS = [
    {"temperature": 0.7, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "renormalize_logits": True},
    {"typical_p": 0.8, "top_h": 0.9, "epsilon_cutoff": 0.002, "eta_cutoff": 0.002},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "remove_invalid_values": True},
    {"bad_words_ids": [[3], [4, 5]], "sequence_bias": [[[5, 6], 2.0]], "suppress_tokens": [8]},
    {"min_new_tokens": 2, "begin_suppress_tokens": [9], "forced_eos_token_id": 7},
    {"min_length": 14, "exponential_decay_length_penalty": (1, 1.5)},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
def test_each_place_gets_what_the_processors_give_it_alone(model, batch, options):
    def capture(_, input_ids, logits_processor, stopping_criteria, generation_config, **inputs):
        target = CausalLM(model)
        prompts = Prompts(input_ids, generation_config, inputs, target.names)
        return jobs_of(prompts, logits_processor, target, None, Job([], 5))

    options = {"do_sample": True, "max_new_tokens": 5, "eos_token_id": 7, "top_k": 0} | options
    jobs, places = model.generate(**batch, **options, custom_generate=capture), []
    for row, job in enumerate(jobs):
        request = Request(row, job.tokens, 5, None)
        request.tokens += [4, 5][:row]
        sampler = Sampler(request, job.ids, job.sampling, KeyedNoise(1, row))
        assert sampler.config.all_stages is not None
        places += [(sampler, path) for path in [(), (4,), (5,), (4, 4), (5, job.tokens[0])]]
    logits = 2 * torch.randn(len(places), tiny.VOCAB, generator=torch.Generator().manual_seed(0))
    expected = [
        sampler.preview(scores, path)
        for (sampler, path), scores in zip(places, logits, strict=True)
    ]
    torch.testing.assert_close(Scorer(places)(logits.clone()), torch.stack(expected))


def test_the_noise_is_gumbel_and_independent_across_tokens_and_positions():
    noise = KeyedNoise(0, 0)
    drawn = torch.stack([noise.at(place, torch.zeros(4096)) for place in range(128)]).numpy()
    uniform = stats.gumbel_r.cdf(drawn)
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-3
    assert stats.kstest(drawn.max(1) - np.log(4096), "gumbel_r").pvalue > 1e-3
    for axis, shift in (0, 1), (1, 1), (1, 2), (1, 256), (1, 1024):
        pairs = np.histogram2d(uniform.ravel(), np.roll(uniform, shift, axis).ravel(), 16)[0]
        assert stats.chisquare(pairs.ravel()).pvalue > 1e-3
