"""A small language model as a kind of drafter, with the target's tokenizer or with another."""

from contextlib import suppress
from typing import Any

from transformers import GenerationMixin

from hf_hybrid_spec.backends.cpu.loading import load_for_decoding
from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.draft_model import ModelDrafter
from hf_hybrid_spec.drafters.kind import ASSISTANT, DrafterKind, Pairing, placed
from hf_hybrid_spec.drafters.other_tokenizer import TranslatingDrafter, translation
from hf_hybrid_spec.target.loading import LoadError, load_tokenizer
from hf_hybrid_spec.target.vocabulary import MAX_PADDING, find_tokenizer, mismatch, same_tokens


def _recognises(model: Any) -> bool:
    return isinstance(model, GenerationMixin)


def _tokenizers(model: Any, pairing: Pairing) -> tuple[Any, Any] | None:
    """The tokenizers of the target and of the draft model, if both are known."""
    if pairing.tokenizer is None:
        return None
    draft_tokenizer = pairing.draft_tokenizer
    if draft_tokenizer is None:
        draft_tokenizer = find_tokenizer(model.name_or_path)
    return None if draft_tokenizer is None else (pairing.tokenizer, draft_tokenizer)


def _check(model: Any, pairing: Pairing) -> None:
    argument = pairing.argument
    tokenizers = _tokenizers(model, pairing)
    if tokenizers and argument != ASSISTANT and not same_tokens(*tokenizers):
        raise mismatch(model, argument)
    if not tokenizers and pairing.target is not None:
        size = model.config.get_text_config(decoder=True).vocab_size
        if abs(size - pairing.target.vocab_size) > MAX_PADDING:
            advice = "Give generate() both, as `tokenizer` and `assistant_tokenizer`."
            raise mismatch(model, argument, advice if argument == ASSISTANT else None)


def _open(model: Any, pairing: Pairing) -> BaseDrafter:
    target = pairing.target
    tokenizers = _tokenizers(model, pairing)
    if not tokenizers or same_tokens(*tokenizers):
        return ModelDrafter(placed(model, target), pairing)
    words = translation(*tokenizers, target.vocab_size if target else len(pairing.tokenizer))
    inner = ModelDrafter(placed(model, target), pairing, words.draft_vocab_size)
    return TranslatingDrafter(inner, words)


def _load(name: str, argument: str, dtype: str | None, device: str | None) -> Any:
    model = load_for_decoding(name, argument, dtype, device)
    with suppress(LoadError):  # this downloads it, to be found later; a model need have none
        load_tokenizer(name, argument)
    return model


def _stock(model: Any, tokenizer: Any) -> dict[str, Any] | None:
    """With two tokenizers, Transformers' loop may cut down the model's output layer for good."""
    draft_tokenizer = find_tokenizer(model.name_or_path)
    is_same = (
        tokenizer is None or draft_tokenizer is None or same_tokens(tokenizer, draft_tokenizer)
    )
    return {ASSISTANT: model} if is_same else None


KIND = DrafterKind(
    "a language model",
    _recognises,
    _check,
    _open,
    _load,
    _stock,
    needs_target=False,
    follows_layers=False,
)
