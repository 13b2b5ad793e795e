"""The graph runner between a trainer's steps, and returned scores in it."""

import pytest
import torch

from hf_hybrid_spec.machine import memory
from tests import tiny
from tests.backends.cuda import harness
from tests.hf.test_rollouts import wrap_as_trl


@pytest.mark.parametrize("has_room", [True, False])
def test_the_graphs_outlive_a_step_unless_that_needs_their_memory(monkeypatch, has_room):
    monkeypatch.setattr(memory, "has_ample_room", lambda _: has_room)
    model, inputs, held, recordings = harness.build().train(), harness.prompts(9), [], []
    wrap_as_trl(model)
    for _ in range(4):
        model.enable_input_require_grads()
        harness.assert_same(model, inputs, most=3, max_new_tokens=12)
        held.append(harness.pool_of(model).nbytes > 0)
        recordings.append(harness.pool_of(model).graphs.recordings)
        with torch.no_grad():
            model.lm_head.weight *= 1.01
    assert held == [False, has_room, has_room, has_room]
    assert (recordings[-1] == recordings[-2]) == has_room


def test_returned_scores_are_those_of_plain_decoding_after_a_row_has_ended():
    model = harness.build()
    options = {**harness.prompts(9, 4), "max_new_tokens": 12, "repetition_penalty": 1.3}
    options["eos_token_id"] = int(model.generate(**options)[0, 12])
    options |= {"return_dict_in_generate": True, "output_scores": True}
    plain = model.generate(**options)
    generator = tiny.primed(plain.sequences, max_draft_tokens=3)
    ours = model.generate(**options, candidate_generator=generator)
    assert ours.sequences.equal(plain.sequences) and not plain.sequences[0, -1]
    torch.testing.assert_close(ours.scores, plain.scores, atol=1e-4, rtol=1e-4)
    assert generator.last_stats.runner == "graphs" and generator.last_stats.accepted.total()
