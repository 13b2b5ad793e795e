"""Our kernels in the place of a model's modules, and what happens where they cannot be."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers

from tests import tiny
from tests.backends import bits
from tests.backends.cpu import families
from tests.backends.cuda.harness import DEVICE, build, pool_of, prompts

pytest.importorskip("triton")
from hf_hybrid_spec.backends.cuda import triton_attention
from hf_hybrid_spec.backends.cuda.kernels import interpreter, sums
from hf_hybrid_spec.backends.cuda.stand_ins import norms

pytestmark = pytest.mark.kernels
slow = pytest.mark.slow
interpreted = pytest.mark.skipif(DEVICE.type == "cuda", reason="it looks into the imitation")
one_layer = partial(build, num_hidden_layers=1)


def error(logits, exact):
    return float((logits - exact).norm() / exact.norm())


def same_bits(model, **options):
    with bits.backend_of(model, "graphs") as backend:
        logits = bits.assert_same_in_any_pass(backend, **options)
        assert not backend.use.advice
    return logits


@interpreted
def test_a_llama_layer_takes_twelve_launches():
    def launches(layers):
        model = build(num_hidden_layers=layers).half()
        with bits.backend_of(model, "graphs") as backend:
            (graph,) = pool_of(model).graphs._graphs.values()  # that of the probe's tree
            assert not backend.use.advice
        return sum("empty" not in str(step.function) for step in graph._trace.steps)

    assert launches(2) - launches(1) == 12


@slow
def test_the_error_is_no_larger_than_plain_decodings():
    """Over several models, since each gives one draw of the rounding errors."""
    ours, plain = [], []
    for seed in range(4):
        model = build(seed=seed).half()
        exact = bits.plain_logits(copy.deepcopy(model).float())
        ours.append(error(same_bits(model), exact))
        plain.append(error(bits.plain_logits(model), exact))
    assert sum(ours) <= sum(plain)


def break_the_matmuls(monkeypatch):
    """A tile of many rows sums backwards."""
    dot = interpreter._dot

    def backwards(original, left, right, *rest):
        if len(left.data) > 16:
            left = type(left)(left.data[:, ::-1], left.dtype)
            right = type(right)(right.data[::-1], right.dtype)
        return dot(original, left, right, *rest)

    monkeypatch.setattr(interpreter, "_dot", backwards)


def break_the_splits(monkeypatch):
    """A narrow pass splits its keys more finely."""
    divide = triton_attention.TritonAttention.divide

    def by_width(self, pieces, tokens):
        monkeypatch.setattr(triton_attention, "KEYS_OF_A_SPLIT", 64 if tokens == 1 else 256)
        return divide(self, pieces, tokens)

    monkeypatch.setattr(triton_attention.TritonAttention, "divide", by_width)


def break_the_norms(monkeypatch):
    """A wide pass sums a token's squares from the other end."""
    normalized = sums.normalized

    def by_width(inputs, gains, *rest):
        if inputs.shape[1] == 1:
            return normalized(inputs, gains, *rest)
        return normalized(inputs.roll(3, -1), gains.roll(3), *rest).roll(-3, -1)

    monkeypatch.setattr(sums, "normalized", by_width)


@slow
@interpreted
@pytest.mark.parametrize("breaks", [None, break_the_matmuls, break_the_splits, break_the_norms])
def test_the_bits_differ_just_when_a_rule_is_broken(breaks, monkeypatch):
    monkeypatch.setattr(triton_attention, "KEYS_OF_A_SPLIT", 64)
    with bits.backend_of(one_layer(), "graphs") as backend:
        if breaks is not None:
            breaks(monkeypatch)
        ways = bits.logits_in_each_way(backend, length=125, nodes=12)  # into a third split
    assert bool(bits.differing_ways(ways)) == (breaks is not None)
    assert all(error(logits[-1], ways["single steps"][-1]) < 1e-5 for logits in ways.values())


@slow
@pytest.mark.parametrize("kind", ["gpt2", "cohere", "glm4", "olmo2", "diffllama", "deepseek_v3"])
def test_modules_that_we_do_not_know_still_get_our_sums(kind):
    """These have other layers, norms, rotations and routers than Llama's."""
    sizes = families.SIZES | {"num_hidden_layers": 1, "tie_word_embeddings": False}
    if kind == "deepseek_v3":
        sizes |= {"first_k_dense_replace": 0, "n_routed_experts": 8, "moe_intermediate_size": 16}
        sizes |= {"n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "num_key_value_heads": 6}
        sizes |= {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "v_head_dim": 8}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    assert error(same_bits(model), bits.plain_logits(model)) < 1e-4


@slow
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj", "up_proj", "lm_head"]])
def test_lora_gets_the_same_bits(targets):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_alpha=4)
    adapted = peft.get_peft_model(one_layer().half(), config).eval()
    logits = same_bits(adapted.get_base_model())
    assert error(logits, bits.plain_logits(copy.deepcopy(adapted).float())) < 5e-3
    with adapted.disable_adapter():
        assert error(logits, bits.plain_logits(adapted)) > 0.1


def in_four_bits(folder):
    """On a CPU with units for bfloat16, bitsandbytes would repack the weights for those."""
    pytest.importorskip("bitsandbytes")
    tiny.build(hidden_size=64, intermediate_size=128, num_hidden_layers=1).save_pretrained(folder)
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, device_map=str(DEVICE)
    )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def test_nf4_with_lora_on_top_gets_the_same_bits(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj", "gate_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(in_four_bits(tmp_path), config).eval()
    assert error(same_bits(adapted.get_base_model()), bits.plain_logits(adapted)) < 1e-4


@slow
def test_autocast_gets_the_same_bits():
    model = one_layer()
    with torch.autocast(DEVICE.type, torch.float16):
        logits = same_bits(model)
    assert 1e-5 < error(logits, bits.plain_logits(model)) < 5e-3


@slow
def test_a_seeded_answer_does_not_depend_on_the_drafts():
    model, options = one_layer().half(), {"do_sample": True, "max_new_tokens": 12, **prompts(9, 5)}
    answers = [prompts(20)["input_ids"]]
    for most in 1, 7:
        torch.manual_seed(0)
        generator = tiny.primed(answers[-1], max_draft_tokens=most)
        answers.append(model.generate(**options, candidate_generator=generator))
    assert answers[1].equal(answers[2])
    tiny.assert_speculated(generator, 12)


def test_a_norm_that_only_looks_like_one_of_ours_keeps_its_code():
    class ShiftedRMSNorm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.eps = torch.nn.Parameter(torch.ones(8)), 1e-6

        def forward(self, inputs):
            return self.weight * (inputs + 1) * torch.rsqrt(inputs.pow(2).mean(-1, True) + self.eps)

    norm, inputs = ShiftedRMSNorm().to(DEVICE), torch.rand(3, 8, device=DEVICE)
    ((_, stand_in),) = norms.interceptors(norm)
    assert stand_in(norm, inputs).equal(norm(inputs))


@slow
def test_advice_names_a_module_that_sums_in_its_own_order():
    model = one_layer().half()
    gate = torch.nn.GroupNorm(1, 32, dtype=torch.float16, device=DEVICE)
    flat = torch.nn.Flatten(0, 1)
    model.lm_head = torch.nn.Sequential(flat, gate, model.lm_head, torch.nn.Unflatten(0, (1, -1)))
    model.lm_head.weight = model.lm_head[2].weight
    with bits.backend_of(model.eval(), "graphs") as backend:
        assert backend.use.advice == [
            "A near tie may flip with the drafts or the batch: `lm_head.1`, a GroupNorm, sums in "
            "an order of its own."
        ]
        assert "does not depend" not in backend.precision_notice()


@slow
def test_another_thread_runs_the_models_own_code_meanwhile():
    model, ids = one_layer().half(), prompts(9)["input_ids"]
    with bits.backend_of(model, "graphs") as backend, ThreadPoolExecutor(1) as other:
        expected, seen, normalized = model(ids).logits, [], sums.normalized

        def in_mid_pass(*args):
            seen.append(other.submit(lambda: model(ids).logits).result())
            return normalized(*args)

        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(sums, "normalized", in_mid_pass)
            backend.new_runner().prefill({0: [5]})
    assert len(seen) == 3 and all(map(expected.equal, seen))
    tiny.assert_unpatched(model)
