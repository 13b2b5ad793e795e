import random
import threading
import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from hf_hybrid_spec.backends.cpu.kernels import gemm, native
from hf_hybrid_spec.machine.memory import pin
from tests.backends.cpu.kernels.machine import each_width, misaligned, threads  # noqa: F401


def operands(tokens, rows, columns, dtype=torch.float32):
    generator = torch.Generator().manual_seed(tokens * rows + columns)
    x, weight, bias = (
        torch.randn(shape, generator=generator)
        for shape in ((tokens, columns), (rows, columns), (rows,))
    )
    return x, weight.to(dtype), bias.to(dtype)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", native.DTYPES)
def test_random_shapes_agree_with_float64(dtype):
    pick = random.Random(0)
    shapes = [
        (1, 1, 1),
        (200, 70, 2200),
        (97, 8, 4096),
        (5, 260, 1025),
        (9, 1001, 64),
        (20, 777, 1056),
    ]
    for _ in range(40):
        columns = pick.choice([pick.randint(1, 200), 32 * pick.randint(1, 70)])
        shapes.append((pick.randint(1, 30), pick.randint(1, 150), columns))
    for index, shape in enumerate(shapes):
        x, weight, bias = operands(*shape, dtype)
        weight = misaligned(weight, pick.randrange(32))
        assert gemm.supports(weight)
        with threads(1 + index % 3):
            out = gemm.linear(x, weight, bias)
        expected = functional.linear(x.double(), weight.double(), bias.double())
        torch.testing.assert_close(out, expected.float(), rtol=0, atol=4e-6 * shape[2] ** 0.5)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_widens_exactly(dtype):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    out = gemm.linear(torch.ones(1, 1), weight, None)
    torch.testing.assert_close(out, weight.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("each_width")
def test_a_token_gets_the_same_bits_in_any_batch_and_on_any_threads():
    x, weight, _ = operands(110, 70, 2144, torch.bfloat16)
    weight = misaligned(weight, 4)
    alone = torch.cat([gemm.linear(token[None], weight, None) for token in x])
    for count in (2, 5, 8, 13, 110):
        with threads(1 + count % 3):
            assert torch.equal(gemm.linear(x[:count], weight, None), alone[:count])


def test_inputs_keep_their_dtype_and_leading_shape():
    x, weight, bias = operands(12, 8, 64, torch.bfloat16)
    x = x.bfloat16().view(3, 4, 64).transpose(0, 1)
    expected = functional.linear(x.float(), weight.float(), bias.float()).bfloat16()
    torch.testing.assert_close(gemm.linear(x, weight, bias), expected)
    assert gemm.linear(x[:0], weight, bias).shape == (0, 3, 8)


def test_other_weights_go_to_pytorch():
    x, weight, _ = operands(3, 8, 8)
    for other in (weight.T, weight.double(), weight[0]):
        inputs = x.to(other.dtype)
        assert not gemm.supports(other)
        assert torch.equal(gemm.linear(inputs, other, None), functional.linear(inputs, other))
    assert not gemm.supports(weight.to("meta"))
    assert not gemm.supports(weight.to_sparse())
    with pytest.raises(RuntimeError, match="shapes"):
        gemm.linear(x[:, :5], weight, None)


class Wrapper(torch.Tensor):
    """Has no storage of its own, like a DTensor."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(cls, lambda wrapper: wrapper.inner, args), **(kwargs or {}))


def test_tensors_without_storage_never_reach_the_kernel():
    x, weight, _ = operands(3, 8, 32)
    assert torch.equal(gemm.linear(Wrapper(x), weight, None), functional.linear(x, weight))
    assert not gemm.supports(Wrapper(weight))
    for size in (weight.nbytes - 4, 0):
        weight.untyped_storage().resize_(size)
        assert not gemm.supports(weight)
    with pytest.raises(RuntimeError):
        gemm.linear(x, weight, None)


def test_a_pinned_weight_outlives_its_replacement():
    weight = torch.nn.Parameter(torch.ones(4, 4))
    storage, alias = weakref.ref(weight.untyped_storage()), pin(weight)
    weight.data = torch.zeros(4, 4)
    assert storage() is not None
    assert alias.sum() == 16


def test_another_thread_may_replace_the_weight():
    x, weight, _ = operands(6, 36000, 256)  # large enough to be unmapped when it is freed
    expected = gemm.linear(x, weight, None)

    def replace():
        for _ in range(6):
            weight.data = weight.data.clone()

    thread = threading.Thread(target=replace)
    thread.start()
    results = [gemm.linear(x, weight, None)]
    while thread.is_alive():
        results.append(gemm.linear(x, weight, None))
    assert all(torch.equal(result, expected) for result in results)


def test_without_openmp_pytorch_does_the_work(monkeypatch):
    monkeypatch.setattr(native, "openmp", lambda: None)
    x, weight, bias = operands(3, 8, 32)
    assert not gemm.supports(weight)
    assert torch.equal(gemm.linear(x, weight, bias), functional.linear(x, weight, bias))
