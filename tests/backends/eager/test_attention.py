import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.sdpa_attention import repeat_kv

from hf_hybrid_spec.backends.eager.attention import grouped_attention
from hf_hybrid_spec.target import cudnn
from tests import tiny


@pytest.mark.parametrize("mask_shape", [None, (2, 1, 5, 9), (2, 6, 5, 9), (2, 1, 1, 9)])
def test_folded_queries_give_what_repeated_keys_would(mask_shape):
    query = torch.randn(2, 6, 5, 4)
    mask = torch.randn(mask_shape) if mask_shape else None
    states = torch.randn(2, 2, 2, 12, 4)[:, :, :, :9]
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(query, *(repeat_kv(heads, 3) for heads in states), mask, scale=0.3)
    torch.testing.assert_close(grouped_attention(query, *states, mask, scale=0.3), expected)


@pytest.mark.parametrize("before", [True, False])
def test_cudnn_is_off_until_the_last_of_two_overlapping_passes_has_ended(before, request):
    switch, is_on = torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled
    request.addfinalizer(lambda: switch(True))
    switch(before)
    first, second = (cudnn.avoided(torch.device("cuda")) for _ in range(2))
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not is_on()
    second.__exit__(None, None, None)
    assert is_on() == before


class Copies(TorchDispatchMode):
    """The largest new tensor that ends in the size of a head."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_new = not any(returned.alias_info for returned in function._schema.returns)
        if is_new and isinstance(result, torch.Tensor) and result.shape[-1:] == (8,):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text", "mixtral"])
def test_no_pass_copies_the_cache(name):
    model, inputs = tiny.shared(name), tiny.prompts(300)
    generator = tiny.primed(
        model.generate(**inputs, max_new_tokens=30),
        max_draft_tokens=8,
        fast_linear=False,
        prefix_cache=False,
    )

    def after_the_prefill(ids, scores):
        copies.largest *= ids.shape[1] > 300
        return scores

    with Copies() as copies:
        options = {"max_new_tokens": 30, "logits_processor": [after_the_prefill]}
        model.generate(**inputs, **options, candidate_generator=generator)
    tiny.assert_speculated(generator, 30)
    assert 0 < copies.largest < 2 * 300 * 8
