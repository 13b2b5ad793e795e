"""The wrapper that teaches `model.generate` the `candidate_generator` argument.

It must be in place at import: in the one-line call, Python looks up `model.generate` before it
builds the generator. Transformers takes seconds to import, so this module waits for it instead.
"""

import functools
from typing import Any

import wrapt

_MODULE = "transformers.generation.utils"
_enabled = False
_patched: tuple[type, Any, Any] | None = None  # the class, its own generate, and ours


def install() -> None:
    """Wrap `generate`, now or once Transformers imports it. Importing the package calls this."""
    global _enabled
    _enabled = True
    wrapt.register_post_import_hook(_patch, _MODULE)


def uninstall() -> None:
    """Give Transformers its own `generate` back. `hf_hybrid_spec.generate` goes on working."""
    global _enabled, _patched
    _enabled = False
    # If another library has wrapped ours since, ours stays in place and passes everything through.
    if _patched is not None and vars(_patched[0])["generate"] is _patched[2]:
        _patched[0].generate = _patched[1]  # type: ignore[attr-defined]
        _patched = None


def _patch(module: Any) -> None:
    global _patched
    if not _enabled or _patched is not None:
        return
    original = module.GenerationMixin.generate

    @functools.wraps(original)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = (*args, kwargs.get("assistant_model"))
        if _enabled and (
            "candidate_generator" in kwargs or any(hasattr(v, "get_candidates") for v in given)
        ):
            from hf_hybrid_spec.integration.entry import dispatch

            return dispatch(functools.partial(original, self), self, args, kwargs)
        return original(self, *args, **kwargs)

    module.GenerationMixin.generate = generate
    _patched = module.GenerationMixin, original, generate
