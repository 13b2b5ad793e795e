"""Processors and containers that are not this one, simulated."""

import copy
import math
import time

import pytest
import torch

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cpu import routes
from hf_hybrid_spec.backends.cpu.bfloat16 import PROMPT_ADVICE, TOO_WIDE
from hf_hybrid_spec.backends.cpu.kernels import gemm, native
from hf_hybrid_spec.machine import cgroups
from tests import tiny
from tests.backends.cpu.families import build
from tests.backends.cpu.kernels.machine import threads
from tests.backends.cpu.kernels.test_gemm import operands
from tests.backends.cpu.test_fused_decoder import assert_close, chain, fuse, plain, text

ROUTES = ["widened", *["in_terms"] * (routes._mkl_gemm() is not None)]


@pytest.fixture
def processor(monkeypatch):
    """Sets the features, on which tiny models count as wide."""
    monkeypatch.setattr(routes, "MIN_WIDTH", 16)
    monkeypatch.setattr(routes, "_tuners", {})
    return lambda *names: monkeypatch.setattr(
        native, "cpu_features", lambda: dict.fromkeys(names, True)
    )


def race(monkeypatch, winner):
    """Every route but this one is slowed. Returns the routes' names, as they run."""
    ran = []
    for home, name in (gemm, "linear"), *((routes, route) for route in ROUTES):

        def timed(*operands, name=name, route=getattr(home, name)):  # noqa: B008
            ran.append(name)
            clock[0] += 0.001 if name == winner else 0.01
            return route(*operands)

        monkeypatch.setattr(home, name, timed)
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    return ran


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", [(70, 33, 100), (64, 2100, 1024)])
def test_each_route_has_the_accuracy_of_float32(route, shape):
    x, weight, bias = operands(*shape, torch.bfloat16)
    exact = torch.nn.functional.linear(x.double(), weight.double(), bias.double()).float()
    out = getattr(routes, route)(x, weight, bias)
    torch.testing.assert_close(out, exact, rtol=0, atol=4e-6 * shape[2] ** 0.5)


@pytest.mark.parametrize("winner", ["linear", *ROUTES])
@pytest.mark.parametrize("family", ["qwen2", "gemma4_text", "qwen3_next", "phi3"])
def test_a_prefill_settles_on_the_fastest_route(winner, family, processor, monkeypatch):
    model, tokens = build(family, torch.bfloat16), text(100)
    expected, decoder = plain(copy.deepcopy(model).float(), tokens).logits[0, 90:], fuse(model)
    decoder.picks_routes, ran = True, race(monkeypatch, winner)
    for _ in range(10):
        ran.clear()
        assert_close(decoder.forward([chain(decoder.new_cache(), tokens, 90)])[0], expected)
    assert set(ran) == {winner}
    ran.clear()
    decoder.forward([chain(decoder.new_cache(), tokens[:8])])
    assert not ran


@pytest.mark.parametrize(
    ("features", "cost", "races"),
    [((), None, False), (("amx_bf16",), None, True), (("amx_bf16",), tiny.FLAT, False)],
)
def test_routes_race_only_on_matrix_units_and_where_a_clock_may_count(
    features, cost, races, processor, model
):
    processor(*features)
    inputs = tiny.prompts(90)
    expected = model.generate(**inputs, max_new_tokens=30)
    tiny.assert_same(model, inputs, tiny.primed(expected, cost=cost))
    assert bool(routes._tuners) == races


@pytest.mark.parametrize(
    ("feature", "dtype", "lengths", "budget", "is_own"),
    [
        ("amx_bf16", torch.bfloat16, [200], 30, True),
        ("amx_bf16", torch.bfloat16, [120, 80], 30, True),
        ("amx_bf16", torch.bfloat16, [200], 40, False),
        ("avx512_bf16", torch.bfloat16, [200], 30, False),
        ("avx512_bf16", torch.bfloat16, [300], 30, True),
        ("amx_bf16", torch.float16, [200], 30, False),
        ("avx2", torch.bfloat16, [300], 8, False),
    ],
)
def test_the_model_runs_a_long_prompt_itself_where_ours_would_lose(
    feature, dtype, lengths, budget, is_own, processor
):
    processor(feature)
    model, inputs = tiny.build().to(dtype), tiny.prompts(*lengths) | {"max_new_tokens": budget}
    first = model.generate(**inputs, candidate_generator=HybridCandidateGenerator())
    generator = tiny.primed(first[:, -budget - 9 :])
    assert model.generate(**inputs, candidate_generator=generator).equal(first)
    stats = generator.last_stats
    assert (stats.runner, PROMPT_ADVICE in stats.advice) == ("fused", is_own)
    assert stats.target_passes < budget
    if is_own:  # the first token comes from the very pass that plain decoding runs
        assert first[:, -budget].equal(model.generate(**inputs)[:, -budget])
    else:
        assert first.equal(model.float().generate(**inputs))


@pytest.mark.parametrize("feature", ["amx_bf16", "avx512_bf16"])
def test_a_prompt_that_rows_share_counts_once_and_stays_in_float32(feature, processor):
    processor(feature)
    model, generator = tiny.build().bfloat16(), HybridCandidateGenerator()
    inputs = {name: rows.repeat_interleave(8, 0) for name, rows in tiny.prompts(100, 90).items()}
    output = model.generate(**inputs, max_new_tokens=8, candidate_generator=generator)
    assert PROMPT_ADVICE not in generator.last_stats.advice
    assert generator.last_stats.reused_tokens > 7 * (100 + 90) * 0.9
    unshared = HybridCandidateGenerator(prefix_cache=False)
    model.generate(**inputs, max_new_tokens=8, candidate_generator=unshared)
    assert PROMPT_ADVICE in unshared.last_stats.advice
    assert output.equal(model.float().generate(**inputs, max_new_tokens=8))


@pytest.mark.parametrize(
    ("feature", "family", "dtype", "lengths", "runner"),
    [
        ("amx_bf16", "llama", torch.bfloat16, [2] * 64, "trees"),
        ("avx512_bf16", "llama", torch.bfloat16, [1] * 128, "trees"),
        ("amx_bf16", "llama", torch.bfloat16, [2] * 16, "fused"),
        ("amx_bf16", "llama", torch.bfloat16, [40] * 64, "fused"),  # plain's attention is slow
        ("amx_bf16", "llama", torch.float32, [2] * 64, "fused"),
        ("amx_bf16", "mixtral", torch.bfloat16, [2] * 64, "fused"),
        ("amx_bf16", "lfm2", torch.bfloat16, [2] * 64, "fused"),
        ("avx2", "llama", torch.bfloat16, [2] * 64, "fused"),
    ],
)
def test_the_model_runs_a_wide_batch_itself_where_ours_would_lose(
    feature, family, dtype, lengths, runner, processor
):
    processor(feature)
    generator = HybridCandidateGenerator()
    inputs = tiny.prompts(*lengths) | {"max_new_tokens": 6}
    tiny.build(family).to(dtype).generate(**inputs, candidate_generator=generator)
    assert generator.last_stats.runner == runner
    assert any(TOO_WIDE in line for line in generator.last_stats.advice) == (runner == "trees")


def test_keys_from_the_models_own_prefill_never_serve_a_float32_call(processor):
    processor("amx_bf16")
    model, inputs = tiny.build().bfloat16(), tiny.prompts(200)
    generator, reused = HybridCandidateGenerator(), []
    for budget in 8, 8, 60:
        model.generate(**inputs, max_new_tokens=budget, candidate_generator=generator)
        reused.append(generator.last_stats.reused_tokens)
    assert reused == [0, 199, 0]


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2.5),
        ("0::/", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/a", {}, math.inf),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "3", "cpu/cpu.cfs_period_us": "1"}, 3),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, math.inf),
    ],
)
def test_a_call_keeps_within_the_cpu_quota(
    membership, files, quota, model, inputs, tmp_path, monkeypatch
):
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(cgroups, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "cgroup")
    assert cgroups.cpu_quota() == quota
    seen, generator = set(), HybridCandidateGenerator()

    def note(ids, scores):
        seen.add(torch.get_num_threads())
        return scores

    with threads(4):
        options = {"max_new_tokens": 3, "logits_processor": [note]}
        model.generate(**inputs, **options, candidate_generator=generator)
        assert (seen, torch.get_num_threads()) == ({max(int(min(quota, 4)), 1)}, 4)
