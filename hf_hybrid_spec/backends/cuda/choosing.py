"""Choosing a model's `KernelPlan` on first use: for the same bits, unless those cost too much."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.audit import auditing
from hf_hybrid_spec.backends.cuda.passes import Passes
from hf_hybrid_spec.backends.cuda.plan import BANDS, Cover, KernelPlan
from hf_hybrid_spec.backends.cuda.runner import GraphRunner
from hf_hybrid_spec.backends.cuda.timing import WIDTHS, Times, pass_times
from hf_hybrid_spec.backends.modules import FOUR_BIT_LAYERS, class_of
from hf_hybrid_spec.backends.probe import varied_tokens
from hf_hybrid_spec.backends.use import ModelUse
from hf_hybrid_spec.policy.draft import ROOT, Draft
from hf_hybrid_spec.target.model import CausalLM

MOST_COST = 1.25  # of the same bits, as a multiple of a pass with PyTorch's kernels
_MAX_REVIEWS = 8
_Found = TypeVar("_Found")
_logger = logging.getLogger(__name__)


class KernelChoice(NamedTuple):
    plan: KernelPlan
    doubt: str | None  # why a token's bits may depend on its pass, in words for the user


class _Review(NamedTuple):
    """What passes with all our kernels have shown."""

    tile_bands: tuple[int, ...]
    doubt: str | None


def choose_plan(
    use: ModelUse, passes: Passes, least: Cover, is_sound: Callable[[Cover], bool]
) -> KernelChoice:
    """`least` is what the model cannot be recorded without, and `is_sound` is the probe."""
    fallback = KernelPlan.always(least)
    if not use.needs.fast:
        return KernelChoice(fallback, "`fast_linear` is off")
    if not is_sound(Cover.ALL):
        return KernelChoice(fallback, "our kernels failed their check on this model")
    model = CausalLM(use.model.module, extra=use.model.extra)  # whose passes are not the call's
    try:
        review = _remembered(use, _Review, lambda: _review(model, passes))
    except Exception as error:  # such as a lack of memory
        _logger.debug("The review of our kernels raised.", exc_info=True)
        return KernelChoice(fallback, f"our kernels could not be checked ({type(error).__name__})")
    ours = KernelChoice(KernelPlan.always(Cover.ALL, review.tile_bands), review.doubt)
    if not (use.needs.measured and has_clock(model.device)):
        return ours

    def measure() -> Times:
        has_four_bits = any(class_of(part) in FOUR_BIT_LAYERS for part in model.module.modules())
        covers = [least, Cover.DENSE, Cover.ALL] if has_four_bits else [least, Cover.ALL]
        return pass_times(model, passes, covers, review.tile_bands)

    try:
        times = _remembered(use, pass_times, measure)
    except torch.OutOfMemoryError:
        return KernelChoice(fallback, "there was no memory to time our kernels in")
    doubt = review.doubt or _too_slow(times, least)
    if doubt is None and use.needs.is_target:
        return ours
    fastest = tuple(min(times, key=lambda cover: times[cover][band]) for band in BANDS)
    if all(map(is_sound, fastest)):
        return KernelChoice(KernelPlan(fastest, review.tile_bands), doubt)
    return ours


def has_clock(device: torch.device) -> bool:
    """The interpreter's times say nothing."""
    return device.type == "cuda"


def _remembered(use: ModelUse, question: Hashable, find: Callable[[], _Found]) -> _Found:
    model, answers = use.model, use.knowledge.once(KernelChoice, dict[Hashable, Any])
    key = question, use.structure.key, model.device, model.dtype
    if key not in answers:
        if len(answers) >= _MAX_REVIEWS:
            answers.clear()
        answers[key] = find()
    return answers[key]


def _too_slow(times: Times, least: Cover) -> str | None:
    for band, width in enumerate(WIDTHS):
        ours = times[Cover.ALL][band]
        if ours > MOST_COST * times[least][band]:
            ratio = ours / times[least][band]
            return f"at {width} tokens, our kernels took {ratio:.2f} times as long as PyTorch's"
        if Cover.DENSE in times and ours > times[Cover.DENSE][band]:
            return f"at {width} tokens, the 4-bit kernel of bitsandbytes was faster than ours"
    return None


def _review(model: CausalLM, passes: Passes) -> _Review:
    """One small pass runs with the tiles of each band. Those of the minority are not used."""

    def with_tiles(band: int) -> Passes:
        plan = KernelPlan.always(Cover.ALL, (band,) * len(BANDS))
        return replace(passes, plan=plan, may_replay=False)

    logits = {}
    for band in BANDS:
        try:
            logits[band] = _as_a_prompt(model, with_tiles(band))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            if not logits:  # the probe has run these tiles
                raise
            _logger.debug("The tiles of band %d failed.", band, exc_info=True)
    alike = {band: [b for b in logits if logits[b].equal(logits[band])] for band in logits}
    agreeing = max(alike.values(), key=len)
    tile_bands = tuple(
        min(agreeing, key=lambda other: (abs(other - band), -other)) for band in BANDS
    )
    with auditing(model.module) as suspects:
        in_a_tree = _in_a_tree(model, with_tiles(agreeing[0]))
    if suspects:
        return _Review(tile_bands, f"{suspects[0]} sums in an order of its own")
    if not in_a_tree.equal(logits[agreeing[0]]):
        return _Review(tile_bands, "a token got other bits in a tree than in a prompt")
    return _Review(tile_bands, None)


def _as_a_prompt(model: CausalLM, passes: Passes) -> Tensor:
    """The logits after four tokens."""
    return GraphRunner(model, passes).prefill({0: varied_tokens(model, 4)}).at(0, 0)


def _in_a_tree(model: CausalLM, passes: Passes) -> Tensor:
    """The same logits, after a shorter prompt, among decoys and behind another row."""
    first, second, third, fourth, *decoys = varied_tokens(model, 8)
    runner = GraphRunner(model, passes)
    runner.prefill({0: decoys, 1: [first, second]})
    tree = Draft([decoys[0], third, decoys[1], fourth], [ROOT, ROOT, 1, 1])
    return runner.forward({0: Draft.chain(decoys[:3]), 1: tree}).at(1, 3)
