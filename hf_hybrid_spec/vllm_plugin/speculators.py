"""Our hooks, joined to vLLM's speculators."""

from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from hf_hybrid_spec.vllm_plugin.worker import CacheOnly, CacheOrDrafter


class CacheSpeculator(CacheOnly, BaseSpeculator):
    def __init__(self, vllm_config: Any, device: Any, req_states: Any) -> None:
        CacheOnly.__init__(self, vllm_config, req_states, _tokenizer(vllm_config))


class HybridEagle3Speculator(CacheOrDrafter, EagleSpeculator):
    def __init__(self, vllm_config: Any, device: Any, req_states: Any) -> None:
        EagleSpeculator.__init__(self, vllm_config, device)
        CacheOrDrafter.__init__(self, vllm_config, req_states, _tokenizer(vllm_config))


class HybridDraftModelSpeculator(CacheOrDrafter, StandaloneARSpeculator):
    def __init__(self, vllm_config: Any, device: Any, req_states: Any) -> None:
        StandaloneARSpeculator.__init__(self, vllm_config, device)
        CacheOrDrafter.__init__(self, vllm_config, req_states, _tokenizer(vllm_config))


def _tokenizer(vllm_config: Any) -> Any:
    return cached_tokenizer_from_config(vllm_config.model_config)
