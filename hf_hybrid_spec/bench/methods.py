"""The decoding methods that can be compared, by name."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from hf_hybrid_spec.bench.peers import Arctic, PromptLookup
from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.drafters.auto import is_auto
from hf_hybrid_spec.drafters.loading import kind_of
from hf_hybrid_spec.generator.generator import HybridCandidateGenerator, with_policy
from hf_hybrid_spec.policy.context import POLICIES, PolicyContext
from hf_hybrid_spec.policy.protocols import Policy
from hf_hybrid_spec.policy.scheduling.goodput import Goodput
from hf_hybrid_spec.policy.speculator import PolicyFactory

PLAIN, NO_DRAFT, DEFAULT, CEILING = "plain", "no-draft", "default", "ceiling"
TIMED = (
    *(PLAIN, "plain+fast", "lookup-10", "assistant", NO_DRAFT),
    *("suffix", "recycled", "model", "score", "threshold", "default"),
)
REPLAYED = ("lookup-10+fast", "suffix", "recycled", "score", "threshold", "default", CEILING)
WITH_COMPANION = ("model+companion", "model+companion-always")
WITH_ASSISTANT = ("assistant", "model", "fixed-5", "model+self", *WITH_COMPANION)
_OURS: dict[str, dict[str, Any]] = {
    NO_DRAFT: {"sources": ["suffix"], "max_draft_tokens": 0},
    "suffix": {"sources": ["suffix"]},
    "recycled": {"sources": ["recycled"]},
    "model": {"sources": ["model"]},
    "fixed-5": {"sources": ["model"], "policy": "score"},
    **{name: {"sources": ["model"]} for name in WITH_COMPANION},
    "self": {"sources": ["self"]},
    "model+self": {"sources": ["model", "self"]},
    **{f"{rule}+self": {"sources": ["suffix", "self"], "policy": rule} for rule in POLICIES[1:]},
    "free": {"sources": ["suffix", "recycled"]},
    "score": {"policy": "score"},
    "threshold": {"policy": "threshold"},
    "default": {},
}


@dataclass
class Method:
    name: str
    advice: str | None = None  # the code that gives a user this method, if any does
    arguments: dict[str, Any] = field(default_factory=dict)  # for a stock generate()
    fast: bool = False  # whether that runs on our CPU product
    generator: HybridCandidateGenerator | None = None


def timed(has_assistant: bool, has_companion: bool) -> list[str]:
    """What is compared when the user names no methods."""
    names = [name for name in TIMED if has_assistant or name not in WITH_ASSISTANT]
    if has_companion:
        names[-1:-1] = ["fixed-5", *WITH_COMPANION]  # the default stays last
    return names


def make_method(
    name: str, assistant: Any, warm: list[Trace], companion: Any = None, **options: Any
) -> Method:
    """The method of this name. If it has a generator of ours, `options` go to that."""
    if name in WITH_ASSISTANT and assistant is None:
        raise ValueError(f"The method {name!r} needs --assistant, and cannot be replayed.")
    if name in WITH_COMPANION and companion is None:
        raise ValueError(f"The method {name!r} needs --companion.")
    if name == PLAIN:
        return Method(name, "")
    if name == "plain+fast":
        return Method(name, fast=True)
    if name == "assistant":
        return _assisted(assistant, options.get("tokenizer"))
    if match := re.fullmatch(r"lookup-([1-9]\d*)", name):
        length = int(match[1])
        advice = f"model.generate(**inputs, prompt_lookup_num_tokens={length})"
        return Method(name, advice, {"prompt_lookup_num_tokens": length})
    if name in _OURS:
        return _ours(name, assistant, companion, options)
    factory: PolicyFactory
    if match := re.fullmatch(r"lookup-([1-9]\d*)\+fast", name):
        factory = partial(PromptLookup, int(match[1]))
    elif match := re.fullmatch(r"arctic-(\d+\.?\d*)-(\d+\.?\d*)(-tree)?", name):
        factory = Arctic(warm, float(match[1]), float(match[2]), bool(match[3]))
    else:
        raise ValueError(
            f"Unknown method {name!r}. Choose from {', '.join(timed(True, True))}, free, self, "
            "score+self, threshold+self, model+self, lookup-LENGTH, lookup-LENGTH+fast and "
            "arctic-FACTOR-PROBABILITY[-tree]."
        )
    return Method(name, generator=with_policy(HybridCandidateGenerator(**options), factory))


def stock_arguments(assistant: Any, tokenizer: Any) -> dict[str, Any] | None:
    """What makes Transformers' own loop draft with it, if anything does."""
    return None if is_auto(assistant) else kind_of(assistant).stock(assistant, tokenizer)


def _assisted(assistant: Any, tokenizer: Any) -> Method:
    if (arguments := stock_arguments(assistant, tokenizer)) is None:
        raise ValueError("The method 'assistant' cannot run this --assistant; leave it out.")
    words = (f"{k}=draft" if k == "assistant_model" else f"{k}={v!r}" for k, v in arguments.items())
    return Method("assistant", f"model.generate(**inputs, {', '.join(words)})", arguments)


def _always_judged(context: PolicyContext) -> Policy:
    """A policy that always asks the companion, to show what that does where it does not pay."""
    return Goodput(replace(context, state=replace(context.state, reviser_gate=None)))


def _ours(name: str, assistant: Any, companion: Any, options: dict[str, Any]) -> Method:
    drafter = assistant if "model" in _OURS[name].get("sources", ["model"]) else None
    judge = companion if name in ("default", *WITH_COMPANION) else None
    generator = HybridCandidateGenerator(drafter, companion_model=judge, **_OURS[name], **options)
    if name.endswith("-always"):
        return Method(name, generator=with_policy(generator, _always_judged))
    words = []
    if drafter is not None:
        words.append("assistant_model=draft")
    if judge is not None:
        words.append("companion_model=companion")
    words += [f"{key}={value!r}" for key, value in _OURS[name].items()]
    argument = f", HybridCandidateGenerator({', '.join(words)})" if words else ""
    return Method(name, f"hf_hybrid_spec.attach(model{argument})", generator=generator)
