"""Refusals, and the warnings and log lines that tell the user of them."""

import inspect
import logging
import warnings
from contextvars import ContextVar

_LIBRARIES = ("hf_hybrid_spec", "transformers", "torch", "peft", "accelerate", "contextlib")
# The warnings that need not be given again. It is set for calls that did not ask for a generator,
# and whose author may be unable to change them.
given_warnings: ContextVar[set[str] | None] = ContextVar("given_warnings", default=None)
_logged: set[str] = set()


class FallbackWarning(UserWarning):
    """A call with a candidate generator ran as plain decoding."""


class Refusal(Exception):
    """Why a model cannot be run as it was asked to be. Plain decoding then takes over."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Gives a warning that points at the user's own line, however many libraries lie between."""
    if (given := given_warnings.get()) is not None:
        if message in given:
            return
        given.add(message)
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_back:
        package = frame.f_globals.get("__name__", "").split(".")[0]
        if package not in _LIBRARIES:
            break
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, level)


def log_once(message: str) -> None:
    if message not in _logged:
        _logged.add(message)
        logging.getLogger("hf_hybrid_spec").warning("hf_hybrid_spec: %s", message)
