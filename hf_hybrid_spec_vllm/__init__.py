"""The entry point that vLLM calls in every process, whether or not its user wants our method.

It lies outside `hf_hybrid_spec`, because importing that package wraps Transformers' `generate`.
"""

import functools
import sys
from typing import Any

RELEASE = "0.35"  # vLLM's interface for speculators is experimental, and changes with each release
METHOD = "hybrid_verified"
_CONFIGS = {
    METHOD: "CacheConfig",
    f"{METHOD}_eagle3": "Eagle3Config",
    f"{METHOD}_draft_model": "DraftModelConfig",
}


def register() -> None:
    """Only names are registered, so nothing more is imported until one is asked for."""
    import vllm

    if not vllm.__version__.startswith(f"{RELEASE}."):
        return _refuse_when_asked(vllm.__version__)
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    for method, config in _CONFIGS.items():
        register_speculative_method(method, f"hf_hybrid_spec.vllm_plugin.config.{config}")


def _refuse_when_asked(version: str) -> None:
    """vLLM itself would only say that it does not know the method."""
    arguments: Any = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    create = getattr(arguments, "create_speculative_config", None)
    if create is None:
        return

    @functools.wraps(create)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = getattr(self, "speculative_config", None)
        method = config.get("method") if isinstance(config, dict) else None
        if str(method or getattr(self, "spec_method", None)) in _CONFIGS:
            raise ValueError(
                f"The speculative method {METHOD!r} needs vLLM {RELEASE}, and this is {version}. "
                f'Run `pip install "vllm=={RELEASE}.*"`, or choose one of vLLM\'s own methods.'
            )
        return create(self, *args, **kwargs)

    arguments.create_speculative_config = checked
