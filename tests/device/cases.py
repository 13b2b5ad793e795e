"""Calls to run on an accelerator. Each must give there the tokens that it gives on the CPU."""

from typing import Any, NamedTuple

import torch

from hf_hybrid_spec import HybridCandidateGenerator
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


def check(case, device, place, **asked):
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
    expected = model.generate(
        **inputs, **options, candidate_generator=stepwise if "do_sample" in options else None
    )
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
    ours = model.generate(**inputs, **options, **asked, candidate_generator=generator)
    assert ours.tolist() == expected.tolist()
    assert generator.last_stats.fallback_reason is None and generator.last_stats.accepted.total()
    return generator.last_stats
