"""A target's MTP layers as a kind of drafter."""

import copy
import os
from typing import Any

import transformers

from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.kind import DrafterKind, Pairing
from hf_hybrid_spec.drafters.layouts import FULL, TAKE_MASKS
from hf_hybrid_spec.drafters.mtp.network import MtpNetwork, keeps_only_keys
from hf_hybrid_spec.drafters.mtp.stateful import StatefulMtpDrafter
from hf_hybrid_spec.drafters.mtp.stored import UNDECLARED, local_folder
from hf_hybrid_spec.drafters.states.opening import drafter_for
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.loading import loading

MTP = "mtp"  # as `assistant_model`
_RELEASES = "5.20 to 5.27"


def missing_release() -> str | None:
    """Why this Transformers cannot lend its MTP layers, if it cannot."""
    if compat.lends_mtp_layers():
        return None
    return (
        f"Drafting with MTP layers needs Transformers {_RELEASES}, not {transformers.__version__}"
    )


def _check(_: str, pairing: Pairing) -> None:
    if reason := missing_release():
        raise ValueError(f"{reason}; upgrade it.")
    config = pairing.target.config
    if not getattr(config, "num_mtp_layers", None) and config.model_type not in UNDECLARED:
        raise ValueError(
            f"{type(pairing.target.module).__name__} has no MTP layers (`num_mtp_layers` in its "
            f'config). Leave out `use_mtp`, or the assistant "{MTP}".'
        )


def _declaring(module: Any) -> Any:
    """A view of the model that says what Transformers must know to load its MTP layers.

    Given the model's Hub id, Transformers would download a newer revision if there is one.
    """
    view = copy.copy(module)
    view.config = copy.deepcopy(module.config)
    if (folder := local_folder(module)) is not None:
        view.config.name_or_path = str(folder)
    if not getattr(module.config.get_text_config(), "num_mtp_layers", None):
        view.config.get_text_config().update({"num_mtp_layers": 1, "mtp_layer_types": [FULL]})
    return view


def _open(_: str, pairing: Pairing) -> BaseDrafter:
    """The layers are read once, from the target's checkpoint, to where its last layer is."""
    target, module = pairing.target, pairing.target.module
    device = next(module.get_decoder().layers[-1].parameters()).device
    device = target.device if device.type == "meta" else device
    networks = knowledge_of(module).once(MTP, dict[Any, Any])
    key = device, target.dtype
    if key not in networks:
        with loading("the MTP layers of", module.name_or_path):
            network = compat.MtpModel.from_pretrained(_declaring(module), device_map={"": device})
        for part in network.layers, getattr(network, "shared_post_norm", None):
            if part is not None:  # the other parts are the target's own
                part.eval()
                if module.config.dtype != target.dtype:  # it was converted after loading
                    part.to(target.dtype)
        if compat.attention(network.config) not in TAKE_MASKS:
            compat.use_sdpa(network.config)
        networks.clear()
        networks[key] = network
    if keeps_only_keys(networks[key]):
        return drafter_for(MtpNetwork(networks[key], pairing), pairing)
    return StatefulMtpDrafter(networks[key], pairing)


KIND = DrafterKind(
    "the target's MTP layers",
    lambda value: isinstance(value, str) and value == MTP,
    _check,
    _open,
    lambda name, *_: MTP if name == MTP and not os.path.isdir(name) else None,
    stock=lambda *_: {"use_mtp": True},
)
