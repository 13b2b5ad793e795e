"""Sequences that join and leave, with each prompt's plain output alone as the oracle."""

import functools
import random
from contextlib import ExitStack

import pytest
import torch

from hf_hybrid_spec.backends.table import choose_backend
from hf_hybrid_spec.engine.engine import Engine
from hf_hybrid_spec.engine.sampler import Sampler, SamplingConfig
from hf_hybrid_spec.engine.sequence import Sequence, Stopping
from hf_hybrid_spec.engine.stats import Recorder
from hf_hybrid_spec.generator.generator import setup_of
from hf_hybrid_spec.policy.context import TargetInfo
from hf_hybrid_spec.runners.model_runner import ModelRunner
from tests import tiny
from tests.drafters.eagle3 import heads

EOS = [7, 8]


@functools.cache
def alone(model, seed):
    ids = tiny.prompts(1 + seed % 17, seed=seed, vocab=model.config.vocab_size)["input_ids"]
    plain = model.generate(ids, max_new_tokens=24, eos_token_id=EOS)
    return ids, plain[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        *((name, None) for name in ("llama", "gpt2", "gemma3_text", "lfm2", "qwen3_next")),
        *(("mistral", "model"), ("llama", "chains"), ("llama", "head")),
    ],
)
def test_under_random_joins_leaves_and_cancellations(name, drafter, fast, seed):
    rng, model = random.Random(seed), heads.target() if drafter == "head" else tiny.shared(name)
    kinds = {
        "model": lambda: tiny.imitator(model),
        "chains": lambda: tiny.shared("lfm2"),
        "head": heads.head,
    }
    cases = [alone(model, rng.randrange(40)) for _ in range(14)]
    options = {"assistant_model": drafter and kinds[drafter](), "fast_linear": fast}
    generator = tiny.primed(torch.zeros(0, 0), max_draft_tokens=12, **options)
    generator.history.warm([[*ids[0].tolist(), *out[: rng.randrange(30)]] for ids, out in cases])
    setup, recorder, waiting, running = setup_of(generator), Recorder(), list(enumerate(cases)), []
    with torch.no_grad(), ExitStack() as stack:
        backend = choose_backend(model, setup.needs(batch=True, pads=bool(seed % 2)), stack)
        target = backend.use.model
        drafters = setup.open_drafters(target, stack, advice=[], batch=True)
        target.tap = drafters[0].tap if drafters else None
        lockstep = not (backend.takes_trees and all(drafter.trees for drafter in drafters))
        info = TargetInfo(backend.cost, target.vocab_size, backend.takes_trees, lockstep)
        policy = setup.new_policy(info, setup.new_state(model), drafters, sample=False)
        runner = ModelRunner(backend)
        engine = Engine(runner, policy, recorder, drafters, lockstep)
        while waiting or running:
            while waiting and len(running) < 5 and rng.random() < 0.6:
                id, (ids, _) = waiting.pop()
                request = setup.speculator.request(id, ids[0].tolist(), rng.randint(1, 24))
                sampler = Sampler(request, ids, SamplingConfig())
                running.append(Sequence(request, sampler, Stopping(frozenset(EOS))))
                engine.add(running[-1])
            if rng.random() < 0.9:
                engine.step()
            for sequence in running[:]:
                if rng.random() < (0.7 if sequence.finished else 0.04):
                    running.remove(sequence)
                    engine.remove(sequence)
                    length = sequence.request.budget if sequence.finished else len(sequence.output)
                    assert sequence.output == cases[sequence.id][1][:length]
                    recorder.add_row(sequence.sources[: sequence.end])
    assert recorder.stats.accepted.total() > 5
