import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_hybrid_spec import Eagle3Head, ModelCandidateGenerator
from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.training.eagle3 import fit
from hf_hybrid_spec.training.eagle3.texts import draft_vocabulary, texts_of
from tests import tiny
from tests.drafters.eagle3 import heads


def trace(prompt, output):
    return Trace("1", "mine", "", len(output), prompt, output, [], [])


@pytest.fixture
def target():
    return heads.target(vocab_size=tiny.VOCAB, initializer_range=0.05)


@pytest.fixture
def train(run, target):
    target.save_pretrained("target")
    tiny.tokenizer().save_pretrained("target")
    rows = target.generate(**tiny.prompts(*[6] * 24), max_new_tokens=30).tolist()
    Path("traces.jsonl").write_text("".join(trace(row[:6], row[6:]).to_line() for row in rows))
    flags = "train-eagle3", "--model", "target", "--traces", "traces.jsonl", "--output"
    return lambda *arguments, **options: run(*flags, *arguments, **options)


def test_a_trained_head_drafts_better_than_an_untrained_one(train, target, run):
    train("idle", "--epochs", 1, "--learning-rate", 1e-9, "--draft-vocab-size", 80)
    result = train("head", "--epochs", 12, "--learning-rate", 0.01, "--draft-vocab-size", 80)
    assert "Epoch 12: agreement" in result.err
    assert {path.name for path in Path("head").iterdir()} == {
        *("config.json", "model.safetensors", "README.md")
    }
    assert "An EAGLE-3 head for target" in Path("head/README.md").read_text()
    assert json.loads(Path("head/config.json").read_text())["speculators_model_type"] == "eagle3"
    accepted = {}
    for name in "idle", "head":
        head = Eagle3Head.from_pretrained(name)
        generator = ModelCandidateGenerator(head, cost=tiny.FLAT, max_draft_tokens=8)
        inputs = tiny.prompts(6, 6, 6, 6, seed=5)
        ours = target.generate(**inputs, max_new_tokens=30, candidate_generator=generator)
        assert ours.equal(target.generate(**inputs, max_new_tokens=30))
        accepted[name] = generator.last_stats.accepted["model"]
    assert accepted["head"] > 2 * accepted["idle"]
    assert "model " in run("generate", "--model", "target", "--assistant", "head", "hello").err
    sizes = "--limit", "1", "--max-new-tokens", "4"
    timed = run("bench", "--model", "target", "--assistant", "head", *sizes).out
    assert " model " in timed and " assistant " not in timed, "Transformers cannot run a head"
    assert "already holds" in train("head", status=1).err


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(train, monkeypatch):
    train("whole", "--epochs", 2)
    monkeypatch.setattr(fit, "CHECKPOINT_SECONDS", 0)
    step, steps = fit.Training._step, []

    def interrupted(self):
        steps.append(self.done)
        if len(steps) == 6:
            raise KeyboardInterrupt
        return step(self)

    monkeypatch.setattr(fit.Training, "_step", interrupted)
    train("broken", "--epochs", 2, status=130)
    assert "epochs = 2, not 3" in train("broken", "--epochs", 3, status=1).err
    train("broken", "--epochs", 2)
    assert steps == [*range(6), *range(5, 24)]
    weights = [load_file(f"{name}/model.safetensors") for name in ("whole", "broken")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_shared_opening_is_learned_once_and_long_traces_keep_their_end():
    traces = [trace([5, 6, 7, 8, 9], [3]), trace([5, 6, 7, 8, 4], [3]), trace([9] * 9, [1, 2])]
    texts = texts_of(traces, 10, context=7)
    assert [text.start for text in texts] == [4, 2, 2]
    assert texts[2].ids.tolist() == [9, 9, 9, 9, 9, 1, 2]
    assert draft_vocabulary(texts, 10, 3).tolist() == [1, 3, 9]
    with pytest.raises(ValueError, match="token 9, which --model lacks"):
        texts_of(traces, 9, 7)
