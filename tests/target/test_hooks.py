"""Hooks and forward functions of the user's get plain decoding, unless the user trusts them."""

import copy
import functools
import pickle

import peft
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator, attach
from tests import tiny

DIRECTION = 3 * torch.randn(32, generator=torch.Generator().manual_seed(0))
CUSTOM = "is custom code.*`trust_custom_code=True`"


@pytest.fixture
def model(inputs):
    """One of its own, which has been probed."""
    model = tiny.build()
    tiny.assert_same(model, inputs)
    return model


def assert_plain(model, inputs, reason, prepare=lambda: None, trusted=False, **options):
    options = {**inputs, "max_new_tokens": 20, **options}
    prepare()
    plain = model.generate(**options)
    generator = tiny.primed(plain, trust_custom_code=trusted)
    prepare()
    with pytest.warns(FallbackWarning, match=reason):
        assert model.generate(**options, candidate_generator=generator).equal(plain)
    assert generator.last_stats.new_tokens and not generator.last_stats.accepted
    return plain


def assert_chains(model, inputs):
    """With trust, drafts are verified in the model's own forward and on its own cache."""
    plain = model.generate(**inputs, max_new_tokens=30)
    _, generator = tiny.assert_same(model, inputs, tiny.primed(plain, trust_custom_code=True))
    assert generator.last_stats.runner == "chains"


def in_place(module, args, output):
    output[:, -1] += DIRECTION


def through_data(module, args, output):
    output.data[:, -1] += DIRECTION


def while_decoding(module, args, output):
    return output + DIRECTION if output.shape[1] == 1 else output


@pytest.mark.parametrize("lengths", [(9,), (9, 4, 13)])
@pytest.mark.parametrize("hook", [in_place, through_data, while_decoding])
def test_a_steering_hook_comes_and_goes(model, hook, lengths):
    inputs = tiny.prompts(*lengths)
    unsteered = model.generate(**inputs, max_new_tokens=20)
    with model.model.layers[0].register_forward_hook(hook):
        reason = f"the hook `{hook.__name__}` on `model.layers.0` {CUSTOM}"
        assert not assert_plain(model, inputs, reason).equal(unsteered)
        assert_plain(model, inputs, "gives other logits.*it runs the hook", trusted=True)
    tiny.assert_same(model, inputs)
    tiny.assert_unpatched(model)


def as_a_hook(embeddings, steer):
    embeddings.register_forward_hook(lambda _, args, output: steer(args[0], output))


def as_a_disguised_hook(embeddings, steer):
    hook = functools.wraps(torch.nn.Module.forward)(lambda _, args, out: steer(args[0], out))
    embeddings.register_forward_hook(hook)


def as_a_forward(embeddings, steer):
    stock = embeddings.forward
    embeddings.forward = lambda ids: steer(ids, stock(ids))


def as_a_subclass(embeddings, steer):
    class Steered(torch.nn.Embedding):
        def forward(self, ids):
            return steer(ids, super().forward(ids))

    embeddings.__class__ = Steered


def behind_a_hook_of_accelerate(embeddings, steer):
    class Steering(ModelHook):
        def pre_forward(self, module, *args, **kwargs):
            self.ids = args[0]
            return args, kwargs

        def post_forward(self, module, output):
            return steer(self.ids, output)

    add_hook_to_module(embeddings, AlignDevicesHook("cpu"))
    add_hook_to_module(embeddings, Steering(), append=True)


@pytest.mark.parametrize(
    "install",
    [as_a_hook, as_a_disguised_hook, as_a_forward, as_a_subclass, behind_a_hook_of_accelerate],
)
def test_code_that_waits_for_a_token_is_not_missed_inside_a_draft(model, inputs, install):
    unsteered = model.generate(**inputs, max_new_tokens=20)

    def steer(ids, states):
        if ids[0, -1] != unsteered[0, 14]:
            return states
        return torch.cat([states[:, :-1], -states[:, -1:]], 1)

    install(model.get_input_embeddings(), steer)
    steered = model.generate(**inputs, max_new_tokens=20)
    generator = tiny.primed(unsteered)
    with pytest.warns(FallbackWarning, match=CUSTOM):
        ours = model.generate(**inputs, max_new_tokens=20, candidate_generator=generator)
    assert ours.equal(steered) and not ours.equal(unsteered)


def test_an_untrusted_hook_sees_just_the_passes_of_plain_decoding(inputs):
    model, widths = tiny.build(), []
    model.model.norm.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    assert_plain(model, inputs, CUSTOM, widths.clear)
    assert widths == [9] + [1] * 19


def test_a_global_hook(model, inputs):
    def steer(module, args, output):
        return in_place(module, args, output) if module is model.model.norm else None

    with torch.nn.modules.module.register_module_forward_hook(steer):
        assert_plain(model, inputs, "the hook `steer` on all modules")


def test_a_batch_of_prompts_runs_plainly_under_a_hook(model, batch):
    model.model.layers[0].register_forward_hook(in_place)
    prompt = batch["input_ids"][2:]
    plain = model.generate(prompt, max_new_tokens=12)
    attach(model, tiny.primed(plain))
    with pytest.warns(FallbackWarning, match=CUSTOM):
        (answer,) = model.generate_batch(prompt.tolist(), max_new_tokens=12).values()
    assert answer.generated_tokens == plain[0, 13:].tolist()


@pytest.mark.parametrize("lengths", [(9,), (9, 4, 13)])
def test_a_trusted_hook_that_treats_all_tokens_alike_gets_chains(model, lengths):
    inputs = tiny.prompts(*lengths)
    unsteered = model.generate(**inputs, max_new_tokens=30)
    model.model.layers[0].register_forward_hook(lambda _, __, output: output + DIRECTION)
    assert not model.generate(**inputs, max_new_tokens=30).equal(unsteered)
    assert_chains(model, inputs)


def test_a_trusted_hook_is_probed_again_when_it_is_switched_on(model, inputs):
    switch = {"strength": 0.0}

    def steer(module, args, output):
        output[:, -1] += switch["strength"] * DIRECTION

    model.model.norm.register_forward_hook(steer)
    assert_chains(model, inputs)
    switch["strength"] = 1.0
    assert_plain(model, inputs, "several tokens in one pass than one by one", trusted=True)


def test_a_trusted_forward_is_probed_again_when_its_state_changes(model, inputs):
    norm, stock = model.model.norm, model.model.norm.forward
    norm.strength = 0.0

    def steered(state):
        state = stock(state)
        state[:, -1] += norm.strength * DIRECTION
        return state

    norm.forward = steered
    assert_chains(model, inputs)
    norm.strength = 1.0
    assert_plain(model, inputs, "several tokens in one pass than one by one", trusted=True)


def test_trust_is_a_switch_and_is_not_saved(model, inputs, tmp_path):
    with pytest.raises(TypeError, match="`trust_custom_code` must be True or False"):
        HybridCandidateGenerator(trust_custom_code="no")
    HybridCandidateGenerator(trust_custom_code=True).save_pretrained(tmp_path)
    loaded = HybridCandidateGenerator.from_pretrained(tmp_path)
    model.model.norm.register_forward_hook(observer)
    with pytest.warns(FallbackWarning, match=CUSTOM):
        model.generate(**inputs, max_new_tokens=3, candidate_generator=loaded)


@pytest.mark.parametrize(
    ("install", "runner"),
    [
        (lambda model: model(torch.tensor([[3]]), output_hidden_states=True), "fused"),
        (lambda model: model.enable_input_require_grads(), "fused"),
        (lambda model: add_hook_to_module(model.model.norm, AlignDevicesHook("cpu")), "trees"),
    ],
)
def test_the_hooks_of_stock_libraries_need_no_trust(model, inputs, install, runner):
    install(model)
    assert tiny.assert_same(model, inputs)[1].last_stats.runner == runner


def test_an_adapter_for_each_row(batch):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(tiny.build(), config, "one")
    model.add_adapter("two", config)
    tiny.assert_same(model.eval(), batch)
    options = {"adapter_names": ["one", "two", "__base__"]}
    eos = int(model.generate(**batch, **options, max_new_tokens=3)[0, -1])
    assert_plain(model, batch, "`_adapter_names_pre_forward_hook`", **options, eos_token_id=eos)
    tiny.assert_same(model, batch)


def test_a_fault_that_passes_is_not_held_against_the_model(inputs, monkeypatch):
    model = tiny.build("gpt2")
    kind = type(model.transformer.h[0].mlp)
    stock, failing = kind.forward, [True]

    def flaky(self, state):
        if failing and state.shape[1] == 5 and model.generating:
            raise RuntimeError("passing")
        model.generating = True
        return stock(self, state)

    model.generating = False
    monkeypatch.setattr(kind, "forward", flaky)
    generator = HybridCandidateGenerator(trust_custom_code=True)
    with pytest.warns(FallbackWarning):
        model.generate(**inputs, max_new_tokens=3, candidate_generator=generator)
    failing.clear()
    assert_chains(model, inputs)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_made_during_a_call_is_a_plain_model(inputs, duplicate):
    model, copies = tiny.build("mixtral", hidden_size=128), []
    model.model.norm.register_forward_hook(observer)
    plain = model.generate(**inputs, max_new_tokens=30)
    copying = [lambda ids, scores: copies.append(copies or duplicate(model)) or scores]
    generator = tiny.primed(plain, trust_custom_code=True)
    model.generate(**inputs, max_new_tokens=30, logits_processor=copying, assistant_model=generator)
    tiny.assert_speculated(generator, 30)
    tiny.assert_unpatched(copies[0])
    assert list(copies[0].model.norm._forward_hooks.values()) == [observer]
    assert copies[0].generate(**inputs, max_new_tokens=30).equal(plain)


def observer(module, args, output):
    assert output.ndim == 3
