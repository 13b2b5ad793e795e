"""A call's `prediction`, as token ids."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from hf_hybrid_spec.generator.generator import is_driven_directly, setup_of
from hf_hybrid_spec.target.notices import warn

Texts = Sequence[Sequence[int]]


def read_prediction(given: Any, model: Any, generator: Any, tokenizer: Any = None) -> Texts:
    """The token ids of each text that a call predicts.

    `given` is text, token ids, or a list of either. `tokenizer` is the call's.
    """
    if given is None:
        return ()
    if not is_driven_directly(generator):
        name = type(generator).__name__
        warn(f"`prediction` has no effect: {name} makes its own drafts.")
        return ()
    given = _listed(given)
    several = isinstance(given, list) and not _are_ids(given)
    texts = [_listed(text) for text in given] if several else [given]
    for text in texts:
        if not (isinstance(text, str) or _are_ids(text)):
            raise TypeError(
                f"`prediction` must be text, token ids, or a list of either, not {text!r:.40}."
            )
    if any(isinstance(text, str) for text in texts):
        tokenizer = setup_of(generator).with_tokenizer(tokenizer).tokenizer_for(model)
        if tokenizer is None:
            raise ValueError(
                "`prediction` is text, but no tokenizer is stored with this model. Give the "
                "generator a `tokenizer`, or pass token ids."
            )
        texts = encode(texts, tokenizer)
    return [text for text in texts if text]


def encode(texts: Sequence[Any], tokenizer: Any) -> list[list[int]]:
    """Tokenize predicted texts. Token ids stay as they are.

    Text with Windows line ends counts with plain ones too: a model mostly writes plain ones, but
    may copy the others from its prompt.
    """
    found = []
    for text in texts:
        if not isinstance(text, str):
            found.append(text)
            continue
        # Half a surrogate pair, which a tokenizer refuses, is only a wrong guess here.
        text = text.encode(errors="replace").decode().removeprefix("\ufeff")
        forms = list(dict.fromkeys([re.sub("\r\n?", "\n", text), text]))
        found += tokenizer(forms, add_special_tokens=False, verbose=False)["input_ids"]
    return found


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(token, Integral) and 0 <= int(token) < 2**31 for token in value
    )
