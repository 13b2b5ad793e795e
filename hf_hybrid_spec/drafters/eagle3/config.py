"""A head's configuration, from any layout of config.json and to the speculators one."""

import copy
from dataclasses import dataclass, field
from typing import Any

from transformers import LlamaConfig, Qwen3Config

from hf_hybrid_spec.drafters import layouts
from hf_hybrid_spec.drafters.layouts import SPECULATOR_TYPE
from hf_hybrid_spec.storage.files import check_version

FORMAT_VERSION = 1
OURS = "hf_hybrid_spec"  # the key of what only this library writes
FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_LAYERS = {"llama": LlamaConfig, "qwen3": Qwen3Config}
_SPECULATORS_SETTINGS = (
    *layouts.SPECULATORS_KEYS,
    *(*FLAGS, LAYER_IDS, OURS, "eagle_config", "embed_requires_grad"),
)
_DEEPSPEC_ARCHITECTURES = ("Qwen3Eagle3Model", "Gemma4Eagle3Model")
_DEEPSPEC_SETTINGS = (
    *("ttt_length", "step_loss_decay", "draft_num_hidden_layers"),
    "target_model_name_or_path",
)
_EAGLE4_ARCHITECTURE, _EAGLE4_HEAD = "LlamaForCausalLMEagle4", "efficient_lm_head_config"


@dataclass
class HeadConfig:
    layer: Any  # a one-layer LlamaConfig or Qwen3Config, whose vocabulary is the target's
    draft_vocab_size: int
    target_hidden_size: int
    layer_ids: list[int] | None = None  # indices of `hidden_states`; None for the usual three
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    logit_cap: float | None = None
    # What the checkpoint says of its target, if anything.
    target_name: str | None = None
    target_architectures: list[str] = field(default_factory=list)
    target_layers: int | None = None

    def __post_init__(self) -> None:
        ids = self.layer_ids
        if ids is not None and not (ids and all(type(i) is int and i >= 0 for i in ids)):
            raise ValueError(f"`layer_ids` must be indices of `hidden_states`, not {ids!r}")
        if self.layer.num_hidden_layers != 1:
            raise ValueError(f"it has {self.layer.num_hidden_layers} layers, and a head has one")

    @property
    def rotary(self) -> Any:
        """A config whose heads are the part of ours that turns.

        Positions with several axes count as ordinary ones, as all their axes agree in text.
        """
        config = copy.deepcopy(self.layer)
        rope = self.layer.rope_parameters
        if rope.get("rope_type") == "proportional":  # it gives the rest a frequency of zero
            return config
        config.head_dim = int(config.head_dim * rope.get("partial_rotary_factor", 1))
        config.rope_parameters["partial_rotary_factor"] = config.partial_rotary_factor = 1.0
        return config

    @property
    def states(self) -> int:
        return len(self.layer_ids) if self.layer_ids else 3

    @property
    def window(self) -> int | None:
        slides = "sliding_attention" in (getattr(self.layer, "layer_types", None) or ())
        return self.layer.sliding_window if slides else None

    def state_ids(self, layers: int) -> list[int]:
        """Which `hidden_states` the head reads, of a target with this many layers."""
        return self.layer_ids or usual_layer_ids(layers)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "HeadConfig":
        ours = saved.get(OURS, {})
        check_version(ours.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
        if saved.get(SPECULATOR_TYPE, "eagle3") != "eagle3":
            raise ValueError(f"its `{SPECULATOR_TYPE}` is {saved[SPECULATOR_TYPE]!r}, not 'eagle3'")
        _refuse_eagle4(saved)
        if layouts.architecture(saved) in _DEEPSPEC_ARCHITECTURES:
            return cls._from_deepspec(saved)
        nested = saved.get("eagle_config") or {}
        ids = saved.get(LAYER_IDS) or nested.get(LAYER_IDS)
        if SPECULATOR_TYPE in saved:
            layouts.refuse_unknown(saved, _SPECULATORS_SETTINGS)
            values = saved["transformer_layer_config"]
            kind = values.get("model_type", "qwen3")
            if kind not in _LAYERS:
                raise ValueError(f"its layer is of the type {kind!r}, not llama or qwen3")
        else:
            values = saved
            kind = "qwen3" if saved.get("model_type") == "qwen3" else "llama"
            # The flat layout's trainers count from the first layer's output, so their lowest
            # state is 1. One that starts at 2 has already been renumbered for vLLM.
            ids = [i + 1 for i in ids] if ids and ids[0] != 2 else ids
        # Some declare their target's depth. The tensors tell whether there is only one layer.
        values = {k: v for k, v in values.items() if k != "model_type"} | {"num_hidden_layers": 1}
        if values.get("layer_types"):
            values["layer_types"] = values["layer_types"][:1]
        layer = _LAYERS[kind](**values)
        target = (saved.get("speculators_config") or {}).get("verifier") or {}
        architectures = target.get("architectures") or []
        if architectures == ["LlamaForCausalLM"] and ours.get("target_layers") is None:
            architectures = []  # speculators has written this whatever the target was
        return cls(
            layer,
            saved.get("draft_vocab_size") or layer.vocab_size,
            saved.get("target_hidden_size") or layer.hidden_size,
            ids or None,
            **{flag: bool(nested.get(flag, saved.get(flag))) for flag in FLAGS},
            target_name=target.get("name_or_path"),
            target_architectures=architectures,
            target_layers=ours.get("target_layers"),
        )

    @classmethod
    def _from_deepspec(cls, saved: dict[str, Any]) -> "HeadConfig":
        layer = layouts.deepspec_layer(saved, _DEEPSPEC_SETTINGS)
        return cls(
            layer,
            draft_vocab_size=layer.vocab_size,
            target_hidden_size=layer.hidden_size,
            layer_ids=[i + 1 for i in layouts.whole_numbers(saved, "target_layer_ids", 0)],
            logit_cap=saved.get("final_logit_softcapping"),
            target_name=saved.get("target_model_name_or_path"),
            target_layers=saved.get("num_target_layers"),
        )

    def to_dict(self) -> dict[str, Any]:
        proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
        target = {"name_or_path": self.target_name, "architectures": self.target_architectures}
        return {
            "architectures": ["Eagle3DraftModel"],
            SPECULATOR_TYPE: "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "proposal_methods": [proposal],
                "default_proposal_method": "greedy",
                "verifier": target,
            },
            "transformer_layer_config": self.layer.to_diff_dict(),
            "draft_vocab_size": self.draft_vocab_size,
            "target_hidden_size": self.target_hidden_size,
            LAYER_IDS: self.layer_ids,
            **{flag: getattr(self, flag) for flag in FLAGS},
            OURS: {"format_version": FORMAT_VERSION, "target_layers": self.target_layers},
        }


def _refuse_eagle4(saved: dict[str, Any]) -> None:
    """Its tensors can pass for those of EAGLE-3, but its window and its output layer differ."""
    if layouts.architecture(saved) == _EAGLE4_ARCHITECTURE:
        mark = f"`architectures` = {_EAGLE4_ARCHITECTURE!r}"
    elif saved.get(_EAGLE4_HEAD):
        mark = f"`{_EAGLE4_HEAD}`"
    else:
        return
    raise ValueError(f"its config.json has {mark}, and we do not implement EAGLE-4")


def usual_layer_ids(layers: int) -> list[int]:
    return [2, layers // 2, layers - 3]


def describes_head(saved: layouts.Saved) -> bool:
    """Whether a config.json is a head's. Mostly its keys tell, because `architectures` varies."""
    if layouts.architecture(saved) in (*_DEEPSPEC_ARCHITECTURES, _EAGLE4_ARCHITECTURE):
        return True
    return not {SPECULATOR_TYPE, "draft_vocab_size", "eagle_config"}.isdisjoint(saved)
