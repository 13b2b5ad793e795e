"""An answer's text, token by token. The oracle is the tokenizer on the whole text."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from hf_hybrid_spec.hf.text import Detokenizer
from tests.serving import models as served_models


def byte_fallback():
    """As Llama 2, Mistral and Gemma spell: rare characters as bytes, and a mark for a space."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    core = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


TOKENIZERS = {
    "byte fallback": byte_fallback(),
    "byte level": served_models.tokenizer(),
    "in Python": transformers.ByT5Tokenizer(),
}
TEXT = st.text("ab 鱻龘é🙂\n\ufffd", max_size=8)


def streamed(tokenizer, before, tokens):
    detokenizer = Detokenizer(tokenizer, before)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(prompt=TEXT, answer=TEXT)
def test_an_answer_goes_on_from_any_prompt(name, prompt, answer):
    tokenizer = TOKENIZERS[name]
    before, tokens = (tokenizer.encode(t, add_special_tokens=False) for t in ("a" + prompt, answer))
    assert streamed(tokenizer, before, tokens) == answer


@pytest.mark.parametrize("name", ["byte fallback", "byte level"])
def test_broken_characters_spoil_nothing_else(name):
    tokenizer = TOKENIZERS[name]
    whole, text = tokenizer.encode("龘"), tokenizer.encode("a b")
    assert streamed(tokenizer, [], text + whole[:1]) == "a b\ufffd"
    assert streamed(tokenizer, [], whole + whole[:1] + text + whole) == "龘\ufffda b龘"
