"""The wrappers that teach `generate` and `generate_batch` the `candidate_generator` argument.

They must be in place at import: in the one-line call, Python looks up `model.generate` before it
builds the generator. Transformers takes seconds to import, so this module waits for it instead.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import wrapt

Method = Callable[..., Any]

_MODULE = "transformers.generation.utils"
_enabled = _watches_subclasses = False
_patched: dict[tuple[type, str], tuple[Method, Method]] = {}  # the class's own method, and ours


@dataclass
class _Offer:
    """A generator on its way through a model's own generate(), which may not pass arguments on."""

    generator: Any
    taken: bool = False


_offer: ContextVar[_Offer | None] = ContextVar("offer", default=None)


def install() -> None:
    """Wrap `generate`, now or once Transformers imports it. Importing the package calls this."""
    global _enabled
    _enabled = True
    wrapt.register_post_import_hook(_patch, _MODULE)


def uninstall() -> None:
    """Give Transformers its own `generate` back. `hf_hybrid_spec.generate` goes on working."""
    global _enabled
    _enabled = False
    # If another library has wrapped ours since, ours stays in place and passes everything through.
    for (owner, name), (original, ours) in list(_patched.items()):
        if vars(owner)[name] is ours:
            setattr(owner, name, original)
            del _patched[owner, name]


def is_installed() -> bool:
    return _enabled


def configured_generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The one on the call's GenerationConfig, which is all that some libraries let users set."""
    configs = (*args[1:2], kwargs.get("generation_config"))
    found = (getattr(config, "candidate_generator", None) for config in configs)
    return next((generator for generator in found if generator is not None), None)


def _patch(module: Any) -> None:
    global _watches_subclasses
    if not _enabled:
        return
    mixin = module.GenerationMixin
    _wrap(mixin, "generate", _generate)
    for owner in mixin.__mro__:
        _wrap(owner, "generate_batch", _generate_batch)
    classes = mixin.__subclasses__()
    for kind in classes:
        classes += kind.__subclasses__()
        _wrap(kind, "generate", _own_generate)
    if not _watches_subclasses:

        def init_subclass(cls: Any, **options: Any) -> None:
            super(mixin, cls).__init_subclass__(**options)
            if _enabled:
                _wrap(cls, "generate", _own_generate)

        _watches_subclasses, mixin.__init_subclass__ = True, classmethod(init_subclass)


def _wrap(owner: type, name: str, route: Method) -> None:
    original: Any = vars(owner).get(name)
    if not inspect.isfunction(original) or (owner, name) in _patched:
        return

    @functools.wraps(original)
    def ours(self: Any, *args: Any, **kwargs: Any) -> Any:
        offer = _offer.get()
        if not (_enabled and (offer or _may_carry_generator(args, kwargs))):
            return original(self, *args, **kwargs)
        from hf_hybrid_spec.integration.entry import ending_streamer, take_generator

        token = _offer.set(None)
        try:
            with ending_streamer(args, kwargs) if offer is None else nullcontext():
                generator, args, kwargs = take_generator(args, kwargs)
                if offer is not None:
                    generator, offer.taken = (
                        offer.generator if generator is None else generator,
                        True,
                    )
                plain = functools.partial(original, self)
                if generator is None:
                    return plain(*args, **kwargs)
                return route(plain, self, generator, args, kwargs)
        finally:
            _offer.reset(token)

    setattr(owner, name, ours)
    _patched[owner, name] = original, ours


def _may_carry_generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (
        "candidate_generator" in kwargs
        or any(hasattr(v, "get_candidates") for v in (*args, kwargs.get("assistant_model")))
        or configured_generator(args, kwargs) is not None
    )


def _generate(*call: Any) -> Any:
    from hf_hybrid_spec.integration.entry import dispatch

    return dispatch(*call)


def _generate_batch(plain: Method, model: Any, generator: Any, args: Any, kwargs: Any) -> Any:
    from hf_hybrid_spec.integration.generate_batch import generate_batch

    return generate_batch(plain, model, generator, *args, **kwargs)


def _own_generate(plain: Method, model: Any, generator: Any, args: Any, kwargs: Any) -> Any:
    from hf_hybrid_spec.integration.entry import report_bypass

    _offer.set(offer := _Offer(generator))
    result = plain(*args, **kwargs)
    if not offer.taken:
        report_bypass(model, generator)
    return result
