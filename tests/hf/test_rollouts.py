"""Many samples of a prompt, from a model that is being trained."""

import functools
from collections import Counter
from types import MethodType

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from peft import LoraConfig, get_peft_model
from scipy.stats import chi2_contingency
from transformers import GenerationConfig

from hf_hybrid_spec import HybridCandidateGenerator, attach
from hf_hybrid_spec.backends.cpu.copy_keeper import CopyKeeper
from hf_hybrid_spec.generator.generator import setup_of
from hf_hybrid_spec.hf.batch import run_batch
from hf_hybrid_spec.hf.jobs import JobMaker
from hf_hybrid_spec.policy.sources.siblings import Family, Sibling
from hf_hybrid_spec.target.knowledge import knowledge_of
from tests import exact, tiny
from tests.drafters.eagle3 import heads

GROUP = {name: value.repeat(3, 1) for name, value in tiny.prompts(40).items()}


def wrap_as_trl(model):
    """Under TRL's names, since only `make test-ecosystem` has TRL itself."""
    source = (
        "def patch(original_forward):\n"
        "    def _fused_forward(self, *args, **kwargs):\n"
        "        return original_forward(*args, **kwargs)\n"
        "    return _fused_forward"
    )
    exec(source, names := {"__name__": "trl.trainer.utils"})
    forward = functools.wraps(type(model).forward)(names["patch"](model.forward))
    model.forward = MethodType(forward, model)


def wrap_as_accelerate(model):
    casting = torch.autocast("cpu", torch.bfloat16)(model.forward.__func__)
    model.forward = MethodType(convert_outputs_to_fp32(casting), model)


def step(model):
    model(**GROUP, labels=GROUP["input_ids"], use_cache=False).loss.backward()
    torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 1.0).step()
    model.zero_grad()


@pytest.mark.parametrize("has_lora", [False, True])
def test_each_step_gets_the_decoder_a_shared_prompt_and_its_own_weights(has_lora):
    model = inner = tiny.build()
    wrap_as_trl(model)
    if has_lora:
        model = get_peft_model(inner, LoraConfig(target_modules=["q_proj", "up_proj"]))
    texts = set()
    for _ in range(3):
        model.train()
        inner.gradient_checkpointing_disable()
        plain, generator = tiny.assert_same(model, GROUP)
        assert generator.last_stats.runner == "fused", generator.last_stats.advice
        assert generator.last_stats.reused_tokens >= 2 * 37
        assert not setup_of(generator).prefixes.nbytes
        texts.add(tuple(plain[0].tolist()))
        inner.gradient_checkpointing_enable()
        inner.enable_input_require_grads()
        step(model)
    assert len(texts) > 1
    assert tiny.assert_same(model.eval(), GROUP)[1].last_stats.runner == "fused"


@pytest.mark.filterwarnings("ignore:.*training mode")
def test_with_checkpointing_left_on_the_text_is_still_that_of_plain_decoding(inputs):
    """Older releases of Transformers then drop the cache, which our decoder would not imitate."""
    model = tiny.build().train()
    model.gradient_checkpointing_enable()
    plain = model.generate(**inputs, max_new_tokens=20)
    generator = tiny.primed(plain)
    assert model.generate(**inputs, max_new_tokens=20, candidate_generator=generator).equal(plain)
    if plain.equal(model.eval().generate(**inputs, max_new_tokens=20)):
        assert generator.last_stats.runner == "fused"
        tiny.assert_speculated(generator, 20)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_under_autocast_the_decoder_gives_the_tokens_of_float32(batch, is_wrapped):
    model = tiny.build()
    expected = model.generate(**batch, max_new_tokens=30)
    generator = attach(model, tiny.primed(expected))
    if is_wrapped:
        wrap_as_trl(model)
        wrap_as_accelerate(model)
    with torch.autocast("cpu", torch.bfloat16, enabled=not is_wrapped):
        assert model.train().generate(**batch, max_new_tokens=30).equal(expected)
    assert generator.last_stats.runner == "fused"
    tiny.assert_speculated(generator, 30)


def test_the_other_runners_allow_for_accelerates_rounding(own_forward, inputs):
    wrap_as_accelerate(model := tiny.build())
    tiny.assert_same_up_to_a_tie(model, inputs)


def test_a_wrapper_of_the_users_inside_a_trainers_is_still_seen(inputs):
    model = tiny.build()
    stock = model.forward
    model.forward = functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs))
    wrap_as_trl(model)
    generator = attach(model)
    with pytest.warns(match="custom code"):
        model.generate(**inputs, max_new_tokens=3)
    assert generator.last_stats.fallback_reason


@pytest.mark.parametrize("setting", ["attention_dropout", "lora_dropout"])
def test_even_a_slight_dropout_keeps_the_models_own_forward(setting):
    model = inner = tiny.build(attention_dropout=1e-9 * (setting == "attention_dropout"))
    if setting == "lora_dropout":
        model = get_peft_model(inner, LoraConfig(target_modules=["q_proj"], lora_dropout=1e-9))
    generator = attach(model.train())
    model.generate(**GROUP, max_new_tokens=3)
    stats = generator.last_stats
    assert stats.runner != "fused" and not stats.reused_tokens
    assert "is random in training mode" in " ".join(stats.advice)


def test_the_4_bit_copy_is_not_held_through_a_training_step(inputs):
    model, generator = tiny.build(), HybridCandidateGenerator(sources=["self"], cost=tiny.FLAT)
    for is_training in False, True:
        tiny.assert_same(model.train(is_training), inputs, generator)
        assert (knowledge_of(model).made[CopyKeeper].copy is None) == is_training


def test_a_row_drafts_from_a_sibling_that_is_ahead(model, inputs):
    plain = model.generate(**inputs, max_new_tokens=40)[0].tolist()
    speculator = setup_of(HybridCandidateGenerator()).speculator
    ahead, behind = (speculator.request(id, plain[:9], 40) for id in (0, 1))
    stranger = speculator.request(2, plain[:9], 40, salt="other")
    ahead.tokens += plain[9:]
    ahead.hints_of_siblings(8)
    (hint,) = behind.hints_of_siblings(2)
    assert hint.tokens == plain[9:11] and not stranger.hints_of_siblings(2)
    ahead.finish()
    assert not behind.hints_of_siblings(2)


def test_siblings_that_part_ways_are_trusted_less():
    family = Family()
    texts = [1, 2, 3] * 3, [1, 2, 3] * 3
    ahead, behind = (Sibling(family, text) for text in texts)
    before = family.chance(9)
    texts[0].extend([4, 5])
    ahead.hints(4)
    assert behind.hints(4)[0].tokens == [4, 5]
    texts[1].append(9)
    assert not behind.hints(4) and family.chance(9) < before


def test_a_row_that_starts_late_copies_its_running_sibling(model, inputs, monkeypatch):
    prompt = inputs["input_ids"][0].tolist()
    plain = model.generate(**inputs, max_new_tokens=60)[0, 9:].tolist()

    def drafted_tokens():
        generator = HybridCandidateGenerator(sources=["suffix"], cost=tiny.FLAT)
        maker = JobMaker(model, generator, GenerationConfig())
        rows = (prompt, 60), ([5, 6], 20), (prompt, 15)  # the last waits for the second
        ended = run_batch(maker, rows, lambda row: maker(*row), rows=2)
        first, _, late = (output for outputs in ended for output in outputs)
        assert (first.tokens, late.tokens) == (plain, plain[:15])
        return sum(source != "target" for source in late.sources)

    together = drafted_tokens()
    monkeypatch.setattr(Sibling, "hints", lambda *_: [])
    assert together >= 10 and drafted_tokens() < 5


def test_a_later_epoch_drafts_from_the_last_ones_answers(batch):
    model, generator = tiny.build().train(), HybridCandidateGenerator(cost=tiny.FLAT)
    model.generate(**batch, max_new_tokens=30, candidate_generator=generator)
    first = generator.last_stats.target_passes
    with torch.no_grad():
        model.lm_head.weight *= 1.01
    tiny.assert_same(model, batch, generator)
    assert generator.last_stats.target_passes < first / 2


def test_the_samples_of_a_group_follow_the_model_and_not_each_other():
    generator = HybridCandidateGenerator(cost=tiny.FLAT, max_draft_tokens=4)
    drawn = exact.sample(generator, 150, 16)
    assert exact.p_value(drawn) > 0.01
    groups = drawn.view(150, 16, -1)
    for one, other in (0, 0), (1, 1), (3, 3), (1, 3), (3, 1):  # places in two neighbours' answers
        pairs = groups[:, ::2, one].flatten().tolist(), groups[:, 1::2, other].flatten().tolist()
        counts = Counter(zip(*pairs, strict=True))
        table = [[counts[a, b] for b in range(exact.VOCAB)] for a in range(exact.VOCAB)]
        assert chi2_contingency(table).pvalue > 0.002


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3, "min_new_tokens": 2}], ids=str)
@pytest.mark.parametrize("drafter", [None, tiny.imitator, lambda _: heads.head(tiny.VOCAB)])
def test_returned_scores_let_each_row_go_at_its_own_pace(either_runner, batch, options, drafter):
    model = heads.target(vocab_size=tiny.VOCAB)
    options = {**batch, **options, "max_new_tokens": 50}
    options["eos_token_id"] = int(model.generate(**options)[0, 17])
    first = model.generate(**options)
    options |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    plain = model.generate(**options)
    generator = tiny.primed(first[1:2], assistant_model=drafter and drafter(model))
    ours = model.generate(**options, candidate_generator=generator)
    assert ours.sequences.equal(plain.sequences) and (plain.sequences[0, 20:] == 0).all()
    torch.testing.assert_close(ours.scores, plain.scores, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.logits, plain.logits, atol=1e-4, rtol=1e-4)
    stats = generator.last_stats
    assert stats.accepted.total() and "advanced together" not in " ".join(stats.advice)
