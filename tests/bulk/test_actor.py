import numpy as np
import pytest

from hf_hybrid_spec import GenerateActor, History
from tests import tiny


def plain(model, text, budget):
    tokenizer = tiny.tokenizer()
    ids = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=budget)
    return tokenizer.decode(ids[0, len(text) :], True)


def test_columns_are_added_and_the_history_is_kept(model, model_folder, tmp_path):
    History().save(tmp_path / "history.safetensors")
    actor = GenerateActor(
        model_folder, max_new_tokens=20, history=tmp_path / "history.safetensors", cost=tiny.FLAT
    )
    batch = {
        "text": np.array(["one", None, "three"], object),
        "max_new_tokens": np.array([np.nan, 5, 7]),
        "picture": np.array([b"\xff"] * 3, object),
    }
    first, second = actor(batch), actor(batch)
    assert all(first[name] is column for name, column in batch.items())
    expected = [plain(model, "one", 20), "", plain(model, "three", 7)]
    assert first["generated_text"].tolist() == second["generated_text"].tolist() == expected
    assert first["finish_reason"].tolist() == ["length", "error", "length"]
    assert second["drafted_tokens"][0] > max(first["drafted_tokens"][0], 10)


def test_mistakes_in_the_set_up_raise(model_folder):
    for name, value in {"max_new_tokens": 0, "temperature": -1, "assistant_model": "./no"}.items():
        with pytest.raises(ValueError, match=f"`{name}`"):
            GenerateActor(model_folder, **{name: value})
    with pytest.raises(ValueError, match="`field`"):
        GenerateActor(model_folder)({"question": ["one"]})


def test_an_instruction_keeps_its_input(model, model_folder):
    batch = {"instruction": ["Sort"], "input": ["9 2"], "max_tokens": np.array([4])}
    answers = GenerateActor(model_folder)(batch)["generated_text"]
    assert answers.tolist() == [plain(model, "Sort\n\n9 2", 4)]
