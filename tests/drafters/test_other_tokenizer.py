from unittest import mock

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from hf_hybrid_spec import HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.bench.methods import make_method
from hf_hybrid_spec.drafters import language_model
from hf_hybrid_spec.drafters.other_tokenizer import TranslatingDrafter, Translation
from tests import tiny

TEXT = "the cat sat on the mat, and then the other cats sat there too: 猫 and 猫猫猫猫猫 as well"


def trained(style, size):
    core = Tokenizer(models.BPE())
    if style == "bytes":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=["</s>"], show_progress=False)
    core.train_from_iterator([TEXT.replace("猫猫", ""), "a"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.fixture
def reversed_pair(model):
    """The target itself, with its vocabulary in the opposite order."""
    drafter, order = tiny.imitator(model, noise=0), [0, 1, *range(tiny.VOCAB - 1, 1, -1)]
    for layer in drafter.get_input_embeddings(), drafter.lm_head:
        layer.weight.data = layer.weight.data[order]
    letters = tiny.tokenizer().convert_ids_to_tokens(order[2:])
    return drafter, {"tokenizer": tiny.tokenizer(), "assistant_tokenizer": tiny.tokenizer(letters)}


@pytest.mark.parametrize("sample", [False, True])
def test_a_twin_with_other_ids_drafts_as_well_as_the_target(model, reversed_pair, sample):
    (drafter, tokenizers), results, batch = reversed_pair, [], tiny.prompts(12, 10, 15)
    options = {**batch, "max_new_tokens": 24, "do_sample": sample, "suppress_tokens": [0, 1]}
    for asking in {}, {"assistant_model": drafter, **tokenizers}:
        generator = ModelCandidateGenerator(model, cost=tiny.FLAT)
        torch.manual_seed(0)
        tokens = model.generate(**options, **asking, candidate_generator=generator)
        results.append((tokens.tolist(), generator.last_stats.target_passes))
    assert results[0] == results[1] and results[1][1] < 12


def test_tokenizers_are_found_beside_the_models(model_folder, inputs, reversed_pair, tmp_path):
    reversed_pair[0].save_pretrained(tmp_path)
    reversed_pair[1]["assistant_tokenizer"].save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    generator = ModelCandidateGenerator(tmp_path, cost=tiny.FLAT)
    tiny.assert_same(model, inputs, generator, suppress_tokens=[0, 1])
    assert generator.last_stats.target_passes < 12
    with pytest.raises(ValueError, match="cannot run this --assistant"):
        drafter = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        make_method("assistant", drafter, [], tokenizer=tiny.tokenizer())
    with pytest.raises(TypeError, match="`assistant_tokenizer`"):
        model.generate(**inputs, assistant_tokenizer="gpt2", candidate_generator=generator)
    generator = HybridCandidateGenerator(model, companion_model=tmp_path)
    with pytest.raises(ValueError, match=r"`companion_model`.*another tokenizer"):
        model.generate(**inputs, max_new_tokens=3, candidate_generator=generator)


@pytest.mark.parametrize("styles", [("bytes", "words"), ("words", "bytes")])
def test_the_drafter_reads_the_text_as_its_draft_tokenizer_spells_it(styles, monkeypatch):
    ours, theirs = trained(styles[0], 32), trained(styles[1], 48)
    model, ids = tiny.build(vocab_size=len(ours)), ours.encode(TEXT)
    drafter, run, read = tiny.build(vocab_size=len(theirs), seed=1), TranslatingDrafter.run, {}

    def watched(self, drafts):
        run(self, drafts)
        tokens = self._inner.sequences[0].request.tokens + list(self._open[0])
        read[ours.decode(self.sequences[0].request.tokens)] = tokens

    monkeypatch.setattr(TranslatingDrafter, "run", watched)
    model.generate(
        torch.tensor([ids[:6]]),
        max_new_tokens=len(ids) - 6,
        prefix_allowed_tokens_fn=lambda _, so_far: [ids[len(so_far)]],
        tokenizer=ours,
        assistant_tokenizer=theirs,
        candidate_generator=ModelCandidateGenerator(drafter, cost=tiny.FLAT, max_draft_tokens=1),
    )
    whole = {text: tokens for text, tokens in read.items() if "\ufffd" not in text}
    assert len(whole) > 10 and any("猫猫猫猫猫 a" in text for text in whole)
    for text, tokens in whole.items():
        assert theirs.decode(tokens).strip() == text.strip()
        expected = theirs.encode(text)
        if "猫猫" not in text:  # a word of many tokens is cut before it has ended
            assert tokens[-len(expected) // 2 :] == expected[-len(expected) // 2 :]


def test_the_middle_of_a_word_gets_no_space_from_a_tokenizer_that_adds_one():
    vocabulary = ["▁", "a", "t", "\n", "▁a", "▁at"]
    merges = [("▁", "a"), ("▁a", "t")]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(vocabulary)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    ours = tiny.tokenizer(["a", "t"])
    assert Translation(ours, theirs, 4).spell((3,)) == (2,)


def test_it_drafts_for_a_loop_of_ones_own_in_a_larger_vocabulary():
    """The drafter knows only the last third of the letters, under other ids."""
    letters = tiny.tokenizer().convert_ids_to_tokens(range(66, tiny.VOCAB))
    drafter = tiny.build(vocab_size=32)
    generator = ModelCandidateGenerator(drafter, tokenizer=tiny.tokenizer(), cost=tiny.FLAT)
    with mock.patch.object(language_model, "find_tokenizer", lambda _: tiny.tokenizer(letters)):
        candidates, _ = generator.get_candidates(torch.arange(70, 85)[None])
    assert candidates[0, 15] == 64 + drafter(torch.arange(6, 21)[None]).logits[0, -1].argmax()


def test_a_token_counts_for_the_longest_of_the_targets_that_it_begins_with():
    ours, theirs = tiny.tokenizer(["a", "ab", "c", "b"]), tiny.tokenizer(["abc", "ab", "a", "x"])
    shares = torch.tensor([[0.0, 0.0, 0.1, 0.2, 0.3, 0.4]])
    scores = Translation(ours, theirs, 7).over_target(shares.log())
    torch.testing.assert_close(scores.exp(), torch.tensor([[0, 0, 0.3, 0.3, 0, 0, 0]]))


@pytest.mark.parametrize(("architecture", "rows"), [("gpt2", 3), ("lfm2", 1), ("lfm2", 3)])
def test_a_short_context_or_a_model_that_takes_chains(model, reversed_pair, architecture, rows):
    drafter = tiny.build(architecture, max_position_embeddings=20)
    options = {**tiny.prompts(*[9, 4, 13][:rows]), "max_new_tokens": 24}
    generator = HybridCandidateGenerator(drafter, cost=tiny.FLAT, fast_linear=False)
    ours = model.generate(**options, **reversed_pair[1], candidate_generator=generator)
    assert ours.equal(model.generate(**options))
    assert bool(generator.last_stats.drafter_passes) == ((architecture, rows) != ("lfm2", 3))


@pytest.mark.real
def test_distilgpt2_drafts_for_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    generator = ModelCandidateGenerator("distilbert/distilgpt2", cost={1: 1.0, 8: 1.5})
    inputs = tokenizer("The capital of France is Paris, and the", return_tensors="pt")
    tiny.assert_same(model, inputs, generator, max_new_tokens=16)
    assert generator.last_stats.accepted["model"] >= 4
