"""Putting a PEFT adapter into a model, so that every one of its weights finds its place."""

import copy
from collections.abc import Collection
from typing import Any

from torch import nn

from hf_hybrid_spec.storage.extras import import_extra

_NAME = "default"
_PREFIX = "base_model.model."  # of each key in an adapter's file
_SECOND_COPIES = (".modules_to_save.", ".original_module.")  # PEFT may save an embedding twice
# Other ways to start a LoRA, such as PiSSA, OLoRA and LoftQ, rewrite the matrices that it adapts.
_HARMLESS_STARTS = (True, False, "gaussian", "orthogonal", "eva")


def add_adapter(model: Any, name: str) -> None:
    """Loads the adapter `name` into the model, where its layers stay unmerged."""
    peft = import_extra("peft", "peft")
    config = peft.PeftConfig.from_pretrained(name)
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError("this adapter rewrites the inputs, which only PEFT's own loop does")
    weights = peft.load_peft_weights(name, device="cpu")
    trained = _text_part(model) if _was_trained_on_text_part(model, weights) else model
    # An adapter that was trained with added tokens has the larger embeddings among its weights.
    table = model.get_input_embeddings()
    path = next(path for path, module in trained.named_modules() if module is table)
    for key, saved in weights.items():
        if key.endswith((f"{path}.weight", f"{path}.base_layer.weight")):
            model.resize_token_embeddings(len(saved), mean_resizing=False)
    if trained is not model:
        trained = _text_part(model)  # resizing may have replaced the output layer
    config.inference_mode = True
    renames = getattr(trained, "_checkpoint_conversion_mapping", None)
    result = peft.PeftModel(trained, config, _NAME).load_adapter(name, _NAME, key_mapping=renames)
    check_keys(result.unexpected_keys, result.missing_keys)
    if trained is not model:
        model.set_output_embeddings(trained.lm_head)
    model.eval()


def adapted_twin(model: Any, name: str) -> Any:
    """A copy of the model with this adapter. It shares the matrices that stay as they are."""
    replaced = _replaced_weights(name)
    named = list(model.named_parameters(remove_duplicate=False))
    private = {id(weight) for key, weight in named if weight.ndim < 2 or key.endswith(replaced)}
    shared = {id(weight): _alias(weight) for _, weight in named if id(weight) not in private}
    twin = copy.deepcopy(model, shared)
    add_adapter(twin, name)
    return twin


def _replaced_weights(name: str) -> tuple[str, ...]:
    """The last two parts of the names of the model's weights that this adapter may change.

    An adapter that was trained on the text part alone has shorter keys, so only those parts tell.
    """
    peft = import_extra("peft", "peft")
    keys = [key.replace(".base_layer", "") for key in peft.load_peft_weights(name, device="cpu")]
    start = getattr(peft.PeftConfig.from_pretrained(name), "init_lora_weights", True)
    if start not in _HARMLESS_STARTS:
        keys += [f"{key.partition('.lora_')[0]}.weight" for key in keys if ".lora_" in key]
    return tuple(".".join(key.split(".")[-2:]) for key in keys)


def _alias(weight: Any) -> Any:
    """Should an adapter give a shared weight new data, the model's own keeps the old."""
    return nn.Parameter(weight.data, False) if type(weight) is nn.Parameter else weight


def check_keys(unexpected: Collection[str], missing: Collection[str]) -> None:
    """Raises if an adapter's weights do not match the layers that its config names.

    PEFT would go on, and the answers would be the base model's, or those of random weights.
    """
    unexpected = [key for key in unexpected if not any(part in key for part in _SECOND_COPIES)]
    if unexpected:
        raise ValueError(
            f"{len(unexpected)} of its weights have no place in the model that it adapts, such as "
            f"{min(unexpected)}. Was it trained on another model?"
        )
    if missing:
        raise ValueError(
            f"its config names layers that it has no weights for, such as {min(missing)}"
        )


def _was_trained_on_text_part(model: Any, keys: Collection[str]) -> bool:
    """Whether an adapter with these keys was trained on the model without its vision tower.

    A checkpoint with a vision tower also loads as a class without it, which has shorter keys.
    """
    decoder = model.get_decoder()
    if model.config.get_text_config(decoder=True) is model.config or decoder is model.base_model:
        return False
    starts = tuple(f"{_PREFIX}model.{child}." for child, _ in decoder.named_children())
    return any(key.startswith(starts) for key in keys)


def _text_part(model: Any) -> Any:
    """The model's own decoder and output layer, under the names that a causal class gives them."""
    part = copy.copy(model)
    part._modules = {"model": model.get_decoder(), "lm_head": model.get_output_embeddings()}
    part._checkpoint_conversion_mapping = {}
    return part
