"""The wrappers that bring calls of `generate` and `generate_batch` to a candidate generator.

They must be in place at import: in the one-line call, Python looks up `model.generate` before it
builds the generator. Transformers takes seconds to import, so this module waits for it instead.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import wrapt

from hf_hybrid_spec.hf import context

Method = Callable[..., Any]

_MODULE = "transformers.generation.utils"
_watches_subclasses = False
_patched: dict[tuple[type, str], tuple[Method, Method]] = {}  # the class's own method, and ours


def install() -> None:
    """Wrap `generate`, now or once Transformers imports it. Importing the package calls this."""
    context.is_installed = True
    wrapt.register_post_import_hook(_patch, _MODULE)


def uninstall() -> None:
    """Give Transformers its own `generate` back. `hf_hybrid_spec.generate` goes on working."""
    context.is_installed = False
    # If another library has wrapped ours since, ours stays in place and passes everything through.
    for (owner, name), (original, ours) in list(_patched.items()):
        if vars(owner)[name] is ours:
            setattr(owner, name, original)
            del _patched[owner, name]


def _patch(module: Any) -> None:
    global _watches_subclasses
    mixin: Any = getattr(module, "GenerationMixin", None)  # an error here would fail the import
    if not context.is_installed or mixin is None:
        return
    _wrap(getattr(module, "GenerationConfig", object), "to_json_string", _leaving_out_generator)
    _wrap(mixin, "generate", _routed, "usual")
    for owner in mixin.__mro__:
        _wrap(owner, "generate_batch", _routed, "batch")
    subclasses = mixin.__subclasses__()
    while subclasses:
        subclass = subclasses.pop()
        subclasses += subclass.__subclasses__()
        _wrap(subclass, "generate", _routed, "own")
    if not _watches_subclasses:
        _watch_subclasses(mixin)
        _watches_subclasses = True


def _watch_subclasses(mixin: Any) -> None:
    """Wrap the `generate` of each subclass that is defined from now on."""

    def init_subclass(cls: Any, **options: Any) -> None:
        super(mixin, cls).__init_subclass__(**options)
        if context.is_installed:
            _wrap(cls, "generate", _routed, "own")

    mixin.__init_subclass__ = classmethod(init_subclass)


def _wrap(owner: type, name: str, wrapper: Callable[..., Method], *options: str) -> None:
    original: Any = vars(owner).get(name)
    if inspect.isfunction(original) and (owner, name) not in _patched:
        ours = functools.wraps(original)(wrapper(original, *options))
        setattr(owner, name, ours)
        _patched[owner, name] = original, ours


def _leaving_out_generator(original: Method) -> Method:
    """Keep a generator out of a GenerationConfig's JSON.

    Saving, printing and comparing a config all go through that.
    """

    def ours(self: Any, *args: Any, **kwargs: Any) -> str:
        if context.KEYWORD in vars(self):
            self = copy.copy(self)
            del vars(self)[context.KEYWORD]
        return original(self, *args, **kwargs)

    return ours


def _routed(original: Method, route: str) -> Method:
    """Wrap a method so that calls with a generator go to `entry.ROUTES[route]`.

    That module imports Transformers, so it is imported only when a call needs it.
    """

    def ours(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (context.is_installed and _may_concern_us(self, args, kwargs)):
            return original(self, *args, **kwargs)
        from hf_hybrid_spec.hf import entry

        plain = functools.partial(original, self)
        with entry.entered(self, args, kwargs) as (call, args, kwargs):
            if call is None:
                return plain(*args, **kwargs)
            return entry.ROUTES[route](plain, self, call, *args, **kwargs)

    return ours


def _may_concern_us(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (
        bool(context.enclosing.get())
        or context.KEYWORD in kwargs
        or any(
            hasattr(value, "get_candidates")
            or (hasattr(value, "generate") and context.standing_generator(value) is not None)
            for value in (model, *args, kwargs.get("assistant_model"))
        )
        or context.configured_generator(args, kwargs) is not None
    )
