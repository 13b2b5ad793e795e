"""`prediction=`, in each form and by each way in."""

import numpy as np
import pytest
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

from hf_hybrid_spec import HybridCandidateGenerator
from tests import tiny

FORMS = {
    "ids": lambda ids: ids.tolist(),
    "tensor": lambda ids: ids,
    "rows": lambda ids: ids[None],
    "array": np.asarray,
    "text": lambda ids: tiny.tokenizer().decode(ids),
    "mixed": lambda ids: ("other \ud800 text", [], ids.tolist()),
}


def cold(**options):
    return HybridCandidateGenerator(**{"cost": tiny.FLAT, "tokenizer": tiny.tokenizer(), **options})


@pytest.mark.parametrize("form", FORMS)
def test_an_answer_as_its_own_prediction(model, inputs, form):
    plain, generator = model.generate(**inputs, max_new_tokens=60), cold()
    options = {"prediction": FORMS[form](plain[0, 9:]), "candidate_generator": generator}
    assert model.generate(**inputs, max_new_tokens=60, **options).equal(plain)
    assert generator.last_stats.target_passes <= 6
    assert generator.last_stats.accepted["prediction"] > 45


def test_it_serves_one_call_and_stays_out_of_the_history(model, inputs):
    plain, generator = model.generate(**inputs, max_new_tokens=60), cold(sources=["suffix"])
    options = {**inputs, "candidate_generator": generator}
    model.generate(**options, max_new_tokens=3, prediction=plain[0, 9:])
    assert len(generator.history) == 3 + 1
    model.generate(**options, max_new_tokens=60)
    assert "prediction" not in generator.last_stats.drafted
    assert generator.last_stats.target_passes > 30


def test_every_row_may_copy_every_text(model, batch):
    plain, generator = model.generate(**batch, max_new_tokens=40), cold()
    options = {"max_new_tokens": 40, "prediction": plain[:, 13:], "candidate_generator": generator}
    assert model.generate(**batch, **options).equal(plain)
    assert generator.last_stats.target_passes < 10
    prompts = [ids[ids > 0].tolist() for ids in batch["input_ids"]]
    outputs = model.generate_batch(prompts, **options | {"candidate_generator": (other := cold())})
    assert [output.generated_tokens for output in outputs.values()] == plain[:, 13:].tolist()
    assert other.last_stats.accepted["prediction"] > 90


@pytest.mark.parametrize("prediction", [3, b"bytes", [0.5], [-100], [[[5]]], {"content": "a"}])
def test_what_is_neither_text_nor_ids_is_refused(model, inputs, prediction):
    with pytest.raises(TypeError, match="`prediction` must be text, token ids"):
        model.generate(**inputs, prediction=prediction, candidate_generator=cold())


def test_text_needs_a_tokenizer(model, inputs):
    options = {**inputs, "max_new_tokens": 9, "candidate_generator": cold(tokenizer=None)}
    with pytest.raises(ValueError, match="no tokenizer is stored with this model"):
        model.generate(**options, prediction="some text")
    model.generate(**options, prediction="some text", tokenizer=tiny.tokenizer())
    assert options["candidate_generator"].last_stats.drafted["prediction"]


def test_another_kind_of_generator_says_that_it_cannot_use_one(model, inputs):
    lookup = PromptLookupCandidateGenerator(max_length=20)
    with pytest.warns(UserWarning, match="`prediction` has no effect"):
        model.generate(**inputs, max_new_tokens=3, prediction=[5], candidate_generator=lookup)
