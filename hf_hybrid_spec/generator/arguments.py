"""Checking a generator's arguments, and loading what they name."""

import errno
import math
import os
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from hf_hybrid_spec.drafters.auto import is_auto
from hf_hybrid_spec.drafters.companion.quantized import QUANTIZED, quantized
from hf_hybrid_spec.drafters.early_exit import EarlyExit
from hf_hybrid_spec.drafters.loading import resolve_drafter
from hf_hybrid_spec.policy.context import PolicyConfig
from hf_hybrid_spec.policy.draft import MODEL, SOURCES
from hf_hybrid_spec.policy.estimation.predictor import PayoffPredictor
from hf_hybrid_spec.policy.sources.history import History
from hf_hybrid_spec.prefixes.cache import PrefixCache
from hf_hybrid_spec.session.warm import WarmStart
from hf_hybrid_spec.storage.state import StateDir
from hf_hybrid_spec.target.notices import log_once


def check_drafting(assistant: Any, early_exit: Any, tokenizer: Any) -> None:
    if early_exit is not None:
        EarlyExit(early_exit)  # which checks it
        if assistant is not None:
            raise ValueError(
                "Draft with `assistant_model` or with `assistant_early_exit`, not both."
            )
    check_tokenizer("tokenizer", tokenizer)


def check_switch(argument: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"`{argument}` must be True or False, not {value!r}.")


def resolve_models(assistant: Any, companion: Any, policy: PolicyConfig) -> dict[str, Any]:
    if companion is not None and (MODEL not in policy.sources or policy.policy != "goodput"):
        raise ValueError(
            "`companion_model` judges a draft model's tokens, so it needs `assistant_model`, "
            '"model" among the `sources`, and the policy "goodput".'
        )
    copies = isinstance(companion, str) and companion == QUANTIZED
    if copies and assistant is None:
        raise ValueError('`companion_model` "quantized" needs an `assistant_model` to copy.')
    if copies and is_auto(assistant):
        raise ValueError('`companion_model` "quantized" cannot copy the drafter that "auto" finds.')
    if not is_auto(assistant):  # that is looked for once the target is known
        assistant = resolve_drafter(assistant, "assistant_model")
    if copies:
        companion = quantized(assistant)
    companion = resolve_drafter(companion, "companion_model")
    return {"assistant": assistant, "companion": companion}


def _kind(value: object) -> str:
    return f"a {type(value).__name__}"


def check_tokenizer(argument: str, value: Any) -> None:
    if value is not None and not hasattr(value, "convert_ids_to_tokens"):
        raise TypeError(
            f"`{argument}` must be a Transformers tokenizer, not {_kind(value)}. "
            "Load one with AutoTokenizer.from_pretrained, or leave it out."
        )


def resolve_predictor(value: Any) -> PayoffPredictor:
    if value is None:
        return PayoffPredictor.default()
    if isinstance(value, str | os.PathLike):
        return PayoffPredictor.from_pretrained(value)
    if isinstance(value, PayoffPredictor):
        return value
    raise TypeError(f"`predictor` must be a PayoffPredictor, Hub id or folder, not {_kind(value)}.")


def resolve_history(value: Any) -> History | None:
    if value is None or value is True:
        return History()
    if value is False:
        return None
    if isinstance(value, History):
        return value
    raise TypeError(
        f"`history` must be a History, or False for none, not {_kind(value)}. "
        "To start from texts, make a History and call its `warm`."
    )


def resolve_prefix_cache(value: Any, has_history: bool) -> PrefixCache | None:
    if value is None:
        return PrefixCache() if has_history else None
    if value is True:
        return PrefixCache()
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(
            "`prefix_cache` must be a number of bytes, a share of the free memory such as 0.5, "
            f"False for none, or None; got {value!r}."
        )
    if 0 < float(value) <= 1 and not isinstance(value, Integral):
        return PrefixCache(share=float(value))
    return PrefixCache(int(float(value))) if value else None


def resolve_sources(value: Any, has_assistant: bool) -> frozenset[str]:
    if value is None:
        return frozenset(SOURCES) if has_assistant else frozenset(SOURCES) - {MODEL}
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not names or any(name not in SOURCES for name in names):
        raise ValueError(f"`sources` must be one or more of {SOURCES}, or None; got {value!r}.")
    if MODEL in names and not has_assistant:
        raise ValueError('`sources` has "model", so pass a draft model as `assistant_model`.')
    return frozenset(names)


def resolve_state_dir(value: Any, history: History | None) -> WarmStart | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(f"`state_dir` must be the path of a folder, or None; got {value!r}.")
    try:
        return WarmStart(StateDir(value), history)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise ValueError(
                f"`state_dir` must be a folder of yours to write in: {error}."
            ) from None
    log_once(f"`state_dir` is not used, since the disk of {value} is full.")
    return None
