import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from hf_hybrid_spec.backends import autotune
from hf_hybrid_spec.backends.cpu.kernels import gemm as kernel
from hf_hybrid_spec.backends.eager import linear as fast_linear
from tests import tiny

pytestmark = pytest.mark.usefixtures("own_forward")
needs_kernel = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU-compatible OpenMP")


@pytest.fixture
def wide():
    """Large enough for the tuned path to take its layers."""
    return tiny.build(hidden_size=128, intermediate_size=256, initializer_range=0.1)


@pytest.fixture
def products(monkeypatch):
    """The weights that our kernel is run on."""
    seen, linear = [], kernel.linear
    monkeypatch.setattr(fast_linear, "_tuners", {})
    monkeypatch.setattr(kernel, "linear", lambda x, w, b: seen.append(w) or linear(x, w, b))
    return seen


@needs_kernel
@pytest.mark.parametrize("product", [kernel.linear, fast_linear.swapped])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(4, 32), (36, 96), (20, 2080)])
@pytest.mark.parametrize("threads", [1, 3])
def test_products_equal_the_exact_one(product, dtype, shape, threads, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    weight, bias = torch.randn(shape).to(dtype) / shape[1] ** 0.5, torch.randn(shape[0]).to(dtype)
    assert kernel.supports(weight)
    for tokens in (1, 2, 3, 4, 5, 7, 13, 24, 25, 50):
        x = torch.randn(tokens, 2, shape[1]).to(dtype).transpose(0, 1)[: 1 + tokens % 2]
        exact = nn.functional.linear(x.double(), weight.double(), bias.double())
        error = 2e-5 if dtype is torch.float32 else 4e-2
        torch.testing.assert_close(product(x, weight, bias), exact.to(dtype), atol=error, rtol=0)


def test_another_thread_may_replace_a_weight_during_a_call():
    code = """
import threading, time
from hf_hybrid_spec import HybridCandidateGenerator
from tests import tiny

model, inputs = tiny.build("gpt2", hidden_size=256, vocab_size=49152), tiny.prompts(12)
plain = model.generate(**inputs, max_new_tokens=30)

def swap():
    while not done:
        model.lm_head.weight.data = model.lm_head.weight.data.clone()
        time.sleep(0.01)

done, thread = False, threading.Thread(target=swap)
thread.start()
try:
    generator = HybridCandidateGenerator()
    assert model.generate(**inputs, max_new_tokens=30, assistant_model=generator).equal(plain)
    assert generator.last_stats.runner == "trees"
finally:
    done = True
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])


def test_a_contest_settles_on_the_fastest(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(autotune.time, "perf_counter", lambda: clock[0])

    def taking(seconds):
        def product(x, weight, bias):
            clock[0] += seconds
            return seconds

        return product

    contest = fast_linear.Autotuner([taking(0.003), taking(0.001), taking(0.002)])
    used = [contest(torch.ones(1, 4), None, None) for _ in range(20)]
    assert len(set(used)) == 3
    assert used[10:] == [0.001] * 10


@needs_kernel
@pytest.mark.parametrize("cost", [None, tiny.FLAT])
def test_it_is_on_by_default_and_leaves_the_model_as_it_was(wide, inputs, products, cost):
    before = copy.deepcopy(wide.state_dict())
    places = {weight.data_ptr() for weight in wide.parameters()}
    plain = wide.generate(**inputs, max_new_tokens=30)
    tiny.assert_same(wide, inputs, tiny.primed(plain, cost=cost))
    assert products
    assert {weight.data_ptr() for weight in products} <= places  # read in place, never copied
    assert {weight.data_ptr() for weight in wide.parameters()} == places
    torch.testing.assert_close(wide.state_dict(), before, atol=0, rtol=0)
    tiny.assert_unpatched(wide)
    products.clear()
    assert pickle.loads(pickle.dumps(wide)).generate(**inputs, max_new_tokens=30).equal(plain)
    assert not products


def test_it_can_be_switched_off(wide, inputs, products):
    plain = wide.generate(**inputs, max_new_tokens=30)
    tiny.assert_same(wide, inputs, tiny.primed(plain, fast_linear=False))
    assert not products


def test_bfloat16_differs_at_most_at_a_tie(wide, inputs):
    tiny.assert_same_up_to_a_tie(wide.bfloat16(), inputs)


@needs_kernel
def test_only_the_thread_that_asked_gets_it(products):
    layer, x = nn.Linear(128, 128), torch.ones(2, 128)
    with torch.no_grad(), fast_linear.attached(layer), fast_linear.active(measured=False):
        with ThreadPoolExecutor() as pool:
            assert pool.submit(layer, x).result().requires_grad
        assert not products
        layer(x)
    assert len(products) == 1


def test_threads_share_a_model(wide):
    def run(seed):
        inputs = tiny.prompts(9, seed=seed)
        plain = wide.generate(**inputs, max_new_tokens=30)
        return tiny.assert_same(wide, inputs, tiny.primed(plain, cost=None))

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(run, range(8)))) == 8
    tiny.assert_unpatched(wide)


def test_it_steps_aside_for_layers_that_are_not_plain():
    class Quantized(nn.Linear):
        pass

    hooked = nn.Linear(128, 128)
    hooked.forward = users_forward = lambda x: x
    others = [Quantized(128, 128), nn.Linear(128, 128, device="meta"), nn.Linear(128, 128).double()]
    with fast_linear.attached(nn.Sequential(hooked, *others)):
        assert hooked.forward is users_forward
        tiny.assert_unpatched(nn.Sequential(*others))
    assert hooked.forward is users_forward


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text", "mixtral"])
def test_a_batch_is_packed_and_gives_the_same_tokens(name, batch, monkeypatch):
    model, sizes = tiny.build(name, hidden_size=128, intermediate_size=256), set()
    product = fast_linear._matmul
    monkeypatch.setattr(
        fast_linear, "_matmul", lambda x, *rest: sizes.add(x.shape[:-1]) or product(x, *rest)
    )
    plain = model.generate(**batch, max_new_tokens=30)
    for cost in tiny.FLAT, None:
        generator = tiny.primed(plain[:1], cost=cost)
        assert model.generate(**batch, max_new_tokens=30, candidate_generator=generator).equal(
            plain
        )
        assert generator.last_stats.accepted.total() > 0
    assert any(len(size) == 1 for size in sizes)


def test_packing_skips_only_the_padding():
    layer, x = nn.Linear(128, 128), torch.randn(2, 3, 128)
    with torch.no_grad():
        expected = layer(torch.stack([x[0, [0, 0, 0]], x[1]]))
        with fast_linear.attached(layer), fast_linear.active(), fast_linear.packed([1, 3]):
            torch.testing.assert_close(layer(x), expected)


def test_the_last_tokens_of_many_rows_take_one_matmul_and_no_copies_of_the_weight(monkeypatch):
    monkeypatch.setattr(fast_linear, "_tuners", {})
    layer, last_tokens = nn.Linear(128, 256, bias=False), torch.randn(8, 5, 128)[:, -1:]
    expected = layer(last_tokens)
    profile = torch.autograd.profiler.profile()
    with torch.no_grad(), fast_linear.attached(layer), fast_linear.active(), profile:
        for _ in range(3):  # each matmul has its trial
            torch.testing.assert_close(layer(last_tokens), expected)
    operations = {event.name for event in profile.function_events}
    assert "aten::linear" in operations and "aten::bmm" not in operations
