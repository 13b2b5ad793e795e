"""Calls to run on an accelerator. Each must give there the tokens that it gives on the CPU."""

import os
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import GenerationConfig

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.generator.generator import begin_call, setup_of
from hf_hybrid_spec.hf import constraint
from hf_hybrid_spec.hf.arguments import Arguments
from hf_hybrid_spec.hf.jobs import JobMaker
from hf_hybrid_spec.machine.interpreting import SWITCH
from hf_hybrid_spec.session.batcher import Batcher
from tests import tiny
from tests.drafters.eagle3 import heads

TOKENS = 12
SAMPLED = {"do_sample": True, "temperature": 0.3, "top_k": 20, "top_p": 0.9, "min_p": 0.02}
PROCESSED = {"repetition_penalty": 1.3, "min_new_tokens": 7, "suppress_tokens": [5]}
PROCESSED |= {"eos_token_id": [7, 8, 9], "forced_eos_token_id": 7}
ONE, THREE = (9,), (9, 4, 13)


class Case(NamedTuple):
    lengths: tuple[int, ...]
    options: dict[str, Any]
    drafter: str | None = None
    architecture: str = "llama"


CASES = {
    "greedy": Case(ONE, {}),
    "a batch with a window": Case(THREE, {}, architecture="gemma3_text"),
    "processors": Case(THREE, PROCESSED),
    "a sampled batch": Case(tuple(range(3, 11)), SAMPLED | PROCESSED),
    "chains": Case(ONE, {}, architecture="lfm2"),
    "a head": Case(ONE, {}, "head"),
    "a sampled draft model and a companion": Case(THREE, SAMPLED | PROCESSED, "judged"),
    "a sampled head": Case(THREE, SAMPLED, "head"),
}


def check(case, device, place):
    """`place` moves a model to `device`. Returns the statistics of the call there."""
    if case.drafter == "head":
        model, small = heads.target(num_hidden_layers=2), [heads.head(layer_ids=[0, 1, 2])]
    else:
        model = tiny.build(case.architecture, num_hidden_layers=1 + (case.architecture != "llama"))
        noises = {None: [], "judged": [0.02, 0.01]}[case.drafter]
        small = [tiny.imitator(model, noise) for noise in noises]
    inputs = tiny.prompts(*case.lengths, vocab=model.config.vocab_size)
    options = {"max_new_tokens": TOKENS, **case.options}
    settings = dict(zip(["assistant_model", "companion_model"], small, strict=False))
    # Sampling draws keyed noise, so its oracle is the CPU's draw for one token at a time.
    stepwise = HybridCandidateGenerator(**settings, max_draft_tokens=0, fast_linear=False)
    torch.manual_seed(0)
    with mock.patch.dict(os.environ, {SWITCH: ""}):
        oracle = stepwise if "do_sample" in options else None
        expected = model.generate(**inputs, **options, candidate_generator=oracle)
    for module in model, *small:
        place(module)
    settings |= {"prefix_cache": False, "max_draft_tokens": 12, "cost": tiny.FLAT}
    settings["fast_linear"] = device.type != "cpu"  # the default, where it does nothing
    if small:
        generator = HybridCandidateGenerator(**settings, sources=["model"])
    else:
        generator = tiny.primed(expected, **settings)
    inputs = {name: value.to(device) for name, value in inputs.items()}
    torch.manual_seed(0)
    ours = model.generate(**inputs, **options, candidate_generator=generator)
    assert ours.tolist() == expected.tolist()
    assert generator.last_stats.fallback_reason is None and generator.last_stats.accepted.total()
    return generator.last_stats


def check_seeded_row(device, place):
    """One row without a drafter gets plain sampling's tokens, and its stream afterwards."""
    model, options = place(tiny.build()), {"max_new_tokens": 30, **SAMPLED}
    inputs = {name: value.to(device) for name, value in tiny.prompts(9).items()}

    def run(generator):
        torch.manual_seed(0)
        ids = model.generate(**inputs, **options, candidate_generator=generator)
        return ids.tolist(), torch.rand(3, device=device).tolist()

    plain = run(None)
    generator = tiny.primed(torch.tensor(plain[0]), prefix_cache=False, max_draft_tokens=12)
    assert run(generator) == plain
    tiny.assert_speculated(generator, 30)
    return generator.last_stats


def mixed_jobs(model, generator):
    """Greedy and sampled rows, with and without OpenAI's penalties and a grammar."""
    tokenizer, jobs = tiny.tokenizer(), []
    make = JobMaker(model, generator, GenerationConfig(eos_token_id=1), tokenizer)
    vocabulary = constraint.read_vocabulary(tokenizer, tiny.VOCAB, [1])
    matcher = constraint.new_matcher(vocabulary, "start: /(ab|c[a-f]){4,9}x/")
    for seed, (samples, is_penalized, is_held) in enumerate(product([False, True], repeat=3)):
        arguments = Arguments(dict(SAMPLED) if samples else {})
        if is_penalized:
            arguments.add_penalties(0.5, 0.7)
        if is_held:
            arguments.processors.append(constraint.Constraint(matcher))
        tokens = tiny.prompts(3 + seed, seed=seed)["input_ids"][0].tolist()
        jobs.append(make(tokens, 2 * TOKENS, arguments, seed=seed))
    return jobs


def run_jobs(model, generator, jobs):
    outputs = {job: [] for job in jobs}
    with Batcher(model, setup_of(generator), begin_call(generator)) as batcher:
        for job in jobs:
            batcher.submit(job)
        while not batcher.is_idle:
            for update in batcher.step():
                assert update.error is None
                outputs[update.job] += update.tokens
    return list(outputs.values())


def check_mixed_jobs(device, place):
    """The oracle is the CPU, where the processors themselves choose each token."""
    model, stepwise = tiny.build(), HybridCandidateGenerator(max_draft_tokens=0, fast_linear=False)
    with mock.patch.dict(os.environ, {SWITCH: ""}):
        jobs = mixed_jobs(model, stepwise)
        expected = run_jobs(model, stepwise, jobs)
    place(model)
    generator = HybridCandidateGenerator(cost=tiny.FLAT, prefix_cache=False, max_draft_tokens=12)
    generator.history.warm([job.tokens + text for job, text in zip(jobs, expected, strict=True)])
    assert run_jobs(model, generator, mixed_jobs(model, generator)) == expected
    assert generator.last_stats.accepted.total() > 50
    return generator.last_stats
