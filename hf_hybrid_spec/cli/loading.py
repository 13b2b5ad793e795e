"""Loading what the shared flags name. Whatever can be checked is, before any weights are read."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_spec.integration import derived
from hf_hybrid_spec.integration.generators import HybridCandidateGenerator
from hf_hybrid_spec.integration.language_model import position_limit
from hf_hybrid_spec.integration.settings import QUANTIZED, resolve_predictor
from hf_hybrid_spec.integration.vocabulary import has_vocabulary
from hf_hybrid_spec.training.prompts import Prompt
from hf_hybrid_spec.training.record import Job

BUILTIN_PROMPTS = Path(__file__).parents[1] / "bench" / "builtin.jsonl"


@contextmanager
def _loading(flag: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged or foreign folder fails in many ways
        raise ValueError(
            f"Cannot load {flag} {name!r}, as a Hub id or a folder: {error}"
        ) from error


def load_tokenizer(name: str) -> Any:
    with _loading("--model", name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not has_vocabulary(tokenizer):
            raise ValueError("it has no tokenizer")
        return tokenizer


def load_model(arguments: Namespace, flag: str = "model") -> Any:
    """The model that `flag` names, or None if it was not given."""
    name, device = getattr(arguments, flag), _device(arguments.device)
    if name is None:
        return None
    dtype = arguments.dtype or ("float32" if device.type == "cpu" else "auto")
    with _loading(f"--{flag}", name):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        return model.to(device)


def load_generator(
    arguments: Namespace, tokenizer: Any, saved: Path | None = None
) -> HybridCandidateGenerator:
    options = {"tokenizer": tokenizer}
    if arguments.predictor is not None:
        options["predictor"] = resolve_predictor(arguments.predictor)
    options["assistant_model"] = load_model(arguments, "assistant")
    options["companion_model"] = load_companion(arguments, options["assistant_model"])
    if saved is None:
        return HybridCandidateGenerator(**options)
    return HybridCandidateGenerator.from_pretrained(saved, **options)


def load_companion(arguments: Namespace, assistant: Any) -> Any:
    if arguments.companion is not None and assistant is None:
        raise ValueError("--companion judges the tokens of a draft model, so give --assistant too.")
    if arguments.companion == QUANTIZED:
        return derived.quantized(assistant)
    return load_model(arguments, "companion")


def encode(arguments: Namespace, prompts: list[Prompt], tokenizer: Any) -> list[Job]:
    """Each prompt's ids, and how many new tokens it may have within the model's context."""
    with _loading("--model", arguments.model):
        limit = position_limit(AutoConfig.from_pretrained(arguments.model, trust_remote_code=False))
    jobs = []
    for prompt in prompts:
        ids = prompt.encode(tokenizer)
        if not 0 < len(ids) < limit:
            raise ValueError(
                f"{prompt.origin} has {len(ids)} tokens; this model takes 1 to {limit - 1}."
            )
        jobs.append(
            Job(prompt, ids, min(prompt.budget(arguments.max_new_tokens), limit - len(ids)))
        )
    return jobs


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
