"""Which generator a call has. This module is light, since it is consulted in every call."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from hf_hybrid_spec.target.knowledge import knowledge_of

KEYWORD = "candidate_generator"
is_installed = False  # whether `generate` is wrapped
# What the enclosing call leaves to those inside it: its `Call`, or False for no generator.
enclosing: ContextVar[Any] = ContextVar("enclosing", default=None)


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def bypassed() -> AbstractContextManager[None]:
    """Calls in here get no generator from their model or from a GenerationConfig."""
    return setting(enclosing, False)


def configured_generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The generator on the call's GenerationConfig, which is all some libraries let users set."""
    positional = args[1] if len(args) > 1 else None
    for config in positional, kwargs.get("generation_config"):
        if (generator := getattr(config, KEYWORD, None)) is not None:
            return generator
    return None


def standing_generator(model: Any) -> Any:
    """The generator for all of a model's calls: attached, or else on its own GenerationConfig."""
    if (attached := knowledge_of(model).generator) is not None:
        return attached
    return getattr(getattr(model, "generation_config", None), KEYWORD, None)
