"""A processor, criterion or streamer that changes the model gets the tokens of plain decoding."""

import copy
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from transformers.models.llama import modeling_llama

from hf_hybrid_spec import FallbackWarning
from tests import tiny


def steer(model):
    first_layer = model.model.layers[0]
    return first_layer.register_forward_hook(lambda _, __, output: output + 3)


def head(model):
    return model.lm_head.weight


def without_rope(model):
    patch = mock.patch.object(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    model.undo.enter_context(patch)


def load_other_weights(model):
    model.load_state_dict(tiny.shared(model.config.model_type, seed=1).state_dict())


CHANGES = {
    "a hook": steer,
    "other data": lambda model: setattr(head(model), "data", head(model).data.flip(0)),
    "a write to data": lambda model: head(model).data.copy_(head(model).data.flip(0)),
    "another parameter": lambda model: setattr(
        model.lm_head, "weight", torch.nn.Parameter(head(model).flip(0))
    ),
    "load_state_dict": load_other_weights,
    "a setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 3.0),
    "a function": without_rope,
}


@contextmanager
def changing(model, who, change):
    """A copy of the model, and the arguments that change it at the 8th call of the user's code."""
    model, calls = copy.deepcopy(model), []

    def tick(*_):
        calls.append(None)
        if len(calls) == 8:
            change(model)
        return torch.zeros(1, dtype=torch.bool)

    class Streamer:
        put = end = tick

    arguments = {
        "logits_processor": [lambda ids, scores: (tick(), scores)[1]],
        "stopping_criteria": [tick],
        "streamer": Streamer(),
    }
    with ExitStack() as model.undo:
        yield model, {who: arguments[who], "max_new_tokens": 25}


def both_ways(model, inputs, generator, who, change, **more):
    """What plain decoding returns, and what we do. Each leaves the model as the change made it."""
    with changing(model, who, change) as (plain_twin, options):
        torch.manual_seed(0)
        plain = plain_twin.generate(**inputs, **options, **more)
    with (
        changing(model, who, change) as (twin, options),
        pytest.warns(FallbackWarning, match="changed the model"),
    ):
        torch.manual_seed(0)
        ours = twin.generate(**inputs, **options, **more, candidate_generator=generator)
    assert generator.last_stats.accepted.total() > 0
    torch.testing.assert_close(twin.state_dict(), plain_twin.state_dict(), atol=0, rtol=0)
    return plain, ours


@pytest.mark.parametrize("who", ["logits_processor", "stopping_criteria", "streamer"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.usefixtures("either_runner")
def test_a_change_in_the_middle_of_an_accepted_draft_counts_from_the_next_token(
    model, inputs, who, change
):
    unchanged, generator = tiny.assert_same(model, inputs, max_new_tokens=25)
    plain, ours = both_ways(model, inputs, generator, who, CHANGES[change])
    assert ours.equal(plain) and not ours.equal(unchanged)
    assert generator.last_stats.new_tokens == 25


@pytest.mark.parametrize("name", ["llama", "mistral", "lfm2", "qwen3_next"])
@pytest.mark.parametrize("change", ["a hook", "load_state_dict"])
@pytest.mark.usefixtures("either_runner")
def test_rows_that_ran_ahead_or_have_ended_go_on_as_in_plain_decoding(name, batch, change):
    """Of three rows, one ends before the change. Another has run ahead, to its end or past it."""
    model = tiny.shared(name)
    free = model.generate(**batch, max_new_tokens=25)
    ends = [int(free[0, 13 + 2]), int(free[2, 13 + 12])]
    unchanged = model.generate(**batch, max_new_tokens=25, eos_token_id=ends)
    generator = tiny.primed(free[:, :20])
    generator.history.warm([free[2].tolist()] * 3)
    options = {"eos_token_id": ends}
    plain, ours = both_ways(
        model, batch, generator, "stopping_criteria", CHANGES[change], **options
    )
    assert ours.tolist() == plain.tolist() != unchanged.tolist()


@pytest.mark.usefixtures("either_runner")
def test_scores_draws_and_the_cache_go_on_after_a_change(model, inputs):
    _, generator = tiny.assert_same(model, inputs, max_new_tokens=25, do_sample=True)
    options = {"do_sample": True, "return_dict_in_generate": True, "output_logits": True}
    plain, ours = both_ways(model, inputs, generator, "logits_processor", steer, **options)
    assert ours.sequences.equal(plain.sequences)
    torch.testing.assert_close(ours.logits, plain.logits, atol=3e-4, rtol=0)
    ours_last, plain_last = (output[tiny.CACHE].layers[-1] for output in (ours, plain))
    torch.testing.assert_close(ours_last.keys, plain_last.keys, atol=3e-4, rtol=0)


def test_a_compiled_processor_is_no_change(model, inputs):
    halve = torch.compile(lambda scores: scores.mul_(0.5), backend="eager", fullgraph=True)
    tiny.assert_same(model, inputs, logits_processor=[lambda ids, scores: halve(scores)])
