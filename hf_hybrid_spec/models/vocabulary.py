"""Finding a model's tokenizer, and checking that a drafter shares the target's."""

import functools
import logging
from typing import Any

from transformers import AutoTokenizer

from hf_hybrid_spec.policy.estimation.shapes import TokenShapes

MAX_PADDING = 1024  # rows by which embeddings for one tokenizer are known to differ
_logger = logging.getLogger(__name__)


@functools.lru_cache(maxsize=8)
def find_tokenizer(name_or_path: str) -> Any:
    """The tokenizer stored with a model, if it is on this machine. Nothing is downloaded."""
    if not name_or_path:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name_or_path, local_files_only=True, trust_remote_code=False
        )
    except Exception:  # whatever the cause, a tokenizer only refines the estimates
        _logger.debug("No tokenizer found for %s.", name_or_path, exc_info=True)
        return None
    return tokenizer if has_vocabulary(tokenizer) else None


def has_vocabulary(tokenizer: Any) -> bool:
    """With no tokenizer files, Transformers may build one that has only special tokens."""
    return len(tokenizer) > len(tokenizer.all_special_ids) + 1


def shapes_of(tokenizer: Any) -> TokenShapes:
    if tokenizer is None:
        return TokenShapes()
    size = len(tokenizer)

    def decode(token: int) -> str:
        if token >= size:
            return ""
        text = tokenizer.decode([token])
        # SentencePiece drops the space that starts a text.
        starts_word = (tokenizer.convert_ids_to_tokens(token) or "").startswith("\u2581")
        return f" {text}" if starts_word and not text.startswith(" ") else text

    return TokenShapes(decode)


def check_same_vocabulary(target: Any, tokenizer: Any, small: Any, argument: str) -> None:
    """Compare the tokenizers where both are found, and otherwise the vocabularies' sizes."""
    if tokenizer is not None and find_tokenizer(small.name_or_path) is not None:
        return check_same_tokens(tokenizer, small, argument)
    sizes = [model.config.get_text_config(decoder=True).vocab_size for model in (target, small)]
    if abs(sizes[0] - sizes[1]) > MAX_PADDING:
        raise _mismatch(small, argument)


def check_same_tokens(tokenizer: Any, small: Any, argument: str) -> None:
    if (theirs := find_tokenizer(small.name_or_path)) is None:
        return
    shared = min(tokenizer.vocab_size, theirs.vocab_size)
    sample = list(range(0, shared, max(shared // 500, 1)))
    ours, others = tokenizer.convert_ids_to_tokens(sample), theirs.convert_ids_to_tokens(sample)
    # A base model and its chat model may name a few special tokens differently.
    if sum(a != b for a, b in zip(ours, others, strict=True)) > len(sample) // 50:
        raise _mismatch(small, argument)


def _mismatch(small: Any, argument: str) -> ValueError:
    return ValueError(
        f"`{argument}` ({small.name_or_path or type(small).__name__}) has another tokenizer than "
        f"the target. Choose a model from the target's family, or leave `{argument}` out."
    )
