"""Faster Hugging Face `generate()` with the same output.

Importing the package teaches `model.generate` the `candidate_generator` argument.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hf_hybrid_spec.integration.wrapper import install, uninstall

if TYPE_CHECKING:
    from hf_hybrid_spec.bulk.actor import GenerateActor
    from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head
    from hf_hybrid_spec.engine.stats import GenerationStats
    from hf_hybrid_spec.integration.attach import attach, detach
    from hf_hybrid_spec.integration.capture import capture_traces
    from hf_hybrid_spec.integration.entry import generate
    from hf_hybrid_spec.integration.fallback import FallbackWarning
    from hf_hybrid_spec.integration.generators import (
        HybridCandidateGenerator,
        ModelCandidateGenerator,
        SuffixCandidateGenerator,
    )
    from hf_hybrid_spec.policy.estimation.predictor import PayoffPredictor
    from hf_hybrid_spec.policy.sources.history import History

__all__ = [
    "Eagle3Head",
    "FallbackWarning",
    "GenerateActor",
    "GenerationStats",
    "History",
    "HybridCandidateGenerator",
    "ModelCandidateGenerator",
    "PayoffPredictor",
    "SuffixCandidateGenerator",
    "attach",
    "capture_traces",
    "detach",
    "generate",
    "install",
    "uninstall",
]

# Loaded on first use, so that importing the package does not import PyTorch or Transformers.
_HOMES = {
    "Eagle3Head": "drafters.eagle3.head",
    "FallbackWarning": "integration.fallback",
    "GenerateActor": "bulk.actor",
    "GenerationStats": "engine.stats",
    "History": "policy.sources.history",
    "HybridCandidateGenerator": "integration.generators",
    "ModelCandidateGenerator": "integration.generators",
    "PayoffPredictor": "policy.estimation.predictor",
    "SuffixCandidateGenerator": "integration.generators",
    "attach": "integration.attach",
    "capture_traces": "integration.capture",
    "detach": "integration.attach",
    "generate": "integration.entry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


install()
