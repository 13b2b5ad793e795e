"""Giving a model a generator for all of its calls."""

from typing import Any

from torch import nn
from transformers import GenerationMixin

from hf_hybrid_spec.backends.table import let_go
from hf_hybrid_spec.drafters import auto
from hf_hybrid_spec.generator.generator import HybridCandidateGenerator, check_generator
from hf_hybrid_spec.hf.patch import install
from hf_hybrid_spec.target.knowledge import knowledge_of


def attach(model: Any, generator: Any = None) -> Any:
    """Make every later `generate()` of `model` use `generator`, whoever calls it.

    It returns the generator, by default the one already attached or a new
    `HybridCandidateGenerator()`. A call's own generator wins, and `candidate_generator=None`
    decodes plainly.
    """
    known = knowledge_of(_unwrapped(model))
    if generator is None:
        generator = known.generator or HybridCandidateGenerator()
    check_generator(generator, "generator")
    install()
    known.generator = generator
    return generator


def detach(model: Any) -> None:
    """Undo `attach`, if it was done, and free the graphs, the pool and any drafter found for it."""
    known = knowledge_of(_unwrapped(model))
    known.generator = None
    let_go(known)
    auto.let_go(known)


def _unwrapped(model: Any) -> Any:
    """The module whose generate() PEFT, `torch.compile` and distributed wrappers all end in."""
    if isinstance(model, nn.Module):
        for module in model.modules():
            if isinstance(module, GenerationMixin):
                return module
    hint = " Pass its `.model`." if isinstance(getattr(model, "model", None), nn.Module) else ""
    raise TypeError(
        f"`model` must be a Transformers model that generates, not a {type(model).__name__}.{hint}"
    )
