"""Loading what the shared flags name."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_spec.integration.generators import HybridCandidateGenerator
from hf_hybrid_spec.integration.language_model import LanguageModel
from hf_hybrid_spec.integration.settings import resolve_predictor
from hf_hybrid_spec.training.prompts import Prompt

BUILTIN_PROMPTS = Path(__file__).parents[1] / "bench" / "builtin.jsonl"


@contextmanager
def _loading(flag: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load {flag} {name!r}, as a Hub id or a folder: {error}"
        ) from error


def load_tokenizer(name: str) -> Any:
    with _loading("--model", name):
        return AutoTokenizer.from_pretrained(name)


def load_model(arguments: Namespace, flag: str = "model") -> Any:
    """The model that `flag` names, or None if it was not given."""
    name, device = getattr(arguments, flag), _device(arguments.device)
    if name is None:
        return None
    dtype = arguments.dtype or ("float32" if device.type == "cpu" else "auto")
    with _loading(f"--{flag}", name):
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)


def load_all(arguments: Namespace) -> tuple[Any, Any, HybridCandidateGenerator]:
    """The target, its tokenizer and a generator."""
    predictor, tokenizer = resolve_predictor(arguments.predictor), load_tokenizer(arguments.model)
    model, assistant = load_model(arguments), load_model(arguments, "assistant")
    generator = HybridCandidateGenerator(assistant, predictor=predictor, tokenizer=tokenizer)
    return model, tokenizer, generator


def encode(prompt: Prompt, model: Any, tokenizer: Any, cap: int | None) -> tuple[list[int], int]:
    """A prompt's ids, and how many new tokens it may have within the model's context."""
    ids, limit = prompt.encode(tokenizer), LanguageModel(model).position_limit
    if not 0 < len(ids) < limit:
        raise ValueError(
            f"Prompt {prompt.id} has {len(ids)} tokens; this model takes 1 to {limit - 1}."
        )
    return ids, min(prompt.budget(cap), limit - len(ids))


def _device(name: str | None) -> torch.device:
    if name is None:
        accelerated = torch.accelerator.is_available()
        return (accelerated and torch.accelerator.current_accelerator()) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"--device {name!r} is not available: {str(error).splitlines()[0]}"
        ) from None
