"""DFlash's family as a kind of drafter: our network, or Transformers' own model."""

from typing import Any

from transformers import AutoModel

from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.dflash import checkpoint, muse
from hf_hybrid_spec.drafters.dflash.drafter import PairedDFlash
from hf_hybrid_spec.drafters.dflash.network import DFlashNetwork
from hf_hybrid_spec.drafters.kind import ASSISTANT, DrafterKind, Pairing, for_another_target, placed
from hf_hybrid_spec.drafters.states.opening import drafter_for
from hf_hybrid_spec.drafters.vocabulary import is_same_vocabulary
from hf_hybrid_spec.target.loading import (
    load_model,
    loading,
    pick_device,
    pick_dtype,
    stored_config,
)
from hf_hybrid_spec.target.taps import layer_stack


def _recognises(model: Any) -> bool:
    return isinstance(model, DFlashNetwork) or muse.is_muse(model)


def _network(model: Any) -> DFlashNetwork:
    return muse.as_network(model) if muse.is_muse(model) else model


def _check(model: Any, pairing: Pairing) -> None:
    config, target = _network(model).config, pairing.target.config
    sizes, ids, layers = config.layer, config.state_ids, target.num_hidden_layers
    if sizes.hidden_size != target.hidden_size:
        fault = f"a hidden size of {sizes.hidden_size}, not {target.hidden_size}"
    elif config.target_layers not in (None, layers):
        fault = f"{config.target_layers} layers, not {layers}"
    elif layer_stack(pairing.target.module) is None or not 0 <= min(ids) <= max(ids) <= layers:
        fault = (
            f"the hidden states {list(ids)} (from `{config.states_key}`), "
            f"which these {layers} layers do not give"
        )
    elif config.has_vocabulary and not is_same_vocabulary(sizes.vocab_size, target.vocab_size):
        fault = f"a vocabulary of {sizes.vocab_size}, not {target.vocab_size}"
    elif config.mask_token_id >= target.vocab_size:
        fault = f"the mask token {config.mask_token_id}, beyond these {target.vocab_size} tokens"
    else:
        return
    raise for_another_target(KIND.name, fault)


def _open(model: Any, pairing: Pairing) -> BaseDrafter:
    module = _network(placed(model, pairing.target))
    return drafter_for(PairedDFlash(module, pairing.target), pairing)


def _load(name: str, argument: str, dtype: str | None, device: str | None) -> Any:
    saved = stored_config(name)
    if saved.get("model_type") == muse.MODEL_TYPE:
        return load_model(name, argument, dtype, device, AutoModel)
    read = checkpoint.reader_for(saved)
    if read is None:
        return None
    place = pick_device(device)
    with loading(argument, name):
        return checkpoint.load(name, read(saved), pick_dtype(dtype, str(place))).to(place)


def _stock(model: Any, _: Any) -> dict[str, Any] | None:
    assistant = model if muse.is_muse(model) else muse.as_model(model)
    return None if assistant is None else {ASSISTANT: assistant, "speculation_type": "dflash"}


KIND = DrafterKind("a DFlash drafter", _recognises, _check, _open, _load, _stock)
