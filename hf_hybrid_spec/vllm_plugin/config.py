"""What vLLM asks about the method before it starts its workers."""

from typing import Any

from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.spec_decode.eagle.config import Eagle3SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.standalone_ar.config import StandaloneARSpeculatorConfig

from hf_hybrid_spec.vllm_plugin.options import Options
from hf_hybrid_spec.vllm_plugin.salts import send_salts

DEFAULT_WIDTH = 8
_SPECULATORS = "hf_hybrid_spec.vllm_plugin.speculators"


class _KeepingSaltsApart(SpeculatorConfig):
    """vLLM's scheduler makes one of these as it starts, in whichever process it runs."""

    def __init__(self, spec_config: Any) -> None:
        super().__init__(spec_config)
        send_salts(NewRequestData)


class CacheConfig(_KeepingSaltsApart):
    """vLLM ties a method to one kind of drafter, so with a `model` this passes on to another."""

    base_method = "ngram"
    speculator_class = f"{_SPECULATORS}.CacheSpeculator"
    supported_options = frozenset({"speculator_options"})
    adaptive_verification_uses_draft_logits = False

    @classmethod
    def configure(cls, spec: Any) -> None:
        if spec.num_speculative_tokens is None:
            spec.num_speculative_tokens = DEFAULT_WIDTH
        if spec.model in (None, cls.base_method):
            spec.model = cls.base_method
            return super().configure(spec)
        method = spec.custom_method
        spec.custom_method = None
        # vLLM tells a head by its name alone. With no method, it detects every other kind.
        saved = get_hf_file_to_dict("config.json", spec.model, spec.revision) or {}
        is_head = "draft_vocab_size" in saved or "eagle3" in str(saved.get("architectures")).lower()
        spec.method = "eagle3" if is_head else None
        drafter_config = Eagle3SpeculatorConfig if is_head else StandaloneARSpeculatorConfig
        drafter_config.configure(spec)
        if spec.method not in ("eagle3", "draft_model"):
            raise ValueError(
                f"The `model` of {method!r} must be an EAGLE-3 head or a draft model, and vLLM "
                f"takes {spec.model!r} for the kind {spec.method!r}."
            )
        spec.custom_method = f"{method}_{spec.method}"

    @classmethod
    def apply_options(cls, spec: Any) -> None:
        Options.of(spec.speculator_options, has_drafter=False).load()


class _WithDrafter(_KeepingSaltsApart):
    supports_watermarking = False

    @classmethod
    def apply_options(cls, spec: Any) -> None:
        super().apply_options(spec)
        if spec.draft_sample_method != "greedy":
            raise ValueError(
                '`draft_sample_method` must be "greedy": vLLM would verify the suffix cache\'s '
                "tokens against the drafter's probabilities, which changes the output."
            )
        Options.of(spec.speculator_options, has_drafter=True).load()


class Eagle3Config(_WithDrafter, Eagle3SpeculatorConfig):
    speculator_class = f"{_SPECULATORS}.HybridEagle3Speculator"
    supported_options = Eagle3SpeculatorConfig.supported_options | CacheConfig.supported_options


class DraftModelConfig(_WithDrafter, StandaloneARSpeculatorConfig):
    speculator_class = f"{_SPECULATORS}.HybridDraftModelSpeculator"
    supported_options = CacheConfig.supported_options
