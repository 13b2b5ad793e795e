"""Finding out, from its logits, whether a model can verify a tree, a chain or nothing."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.engine.runner import Runner
from hf_hybrid_spec.models.causal_lm import CausalLM, Prefilled
from hf_hybrid_spec.models.chain_runner import ChainRunner
from hf_hybrid_spec.models.tree_runner import TreeRunner, layer_windows
from hf_hybrid_spec.policy.draft import ROOT, Draft

TREE, CHAIN, NOTHING = "tree", "chain", "nothing"
_PREFIX = 4
_GAP = 300
_FULL_PRECISION, _REDUCED_PRECISION = 2e-4, 0.15  # allowed error, relative to the logits' spread
_logger = logging.getLogger(__name__)


def probe(model: CausalLM) -> str:
    """Compare three plain steps with the same tokens run among decoys that are then rejected."""
    tokens = [(101 + 263 * index) % min(model.vocab_size, 4000) for index in range(_PREFIX + 6)]
    ids = torch.tensor([tokens], device=model.device)
    start = model.prefill(ids[:, :_PREFIX], torch.ones_like(ids[:, :_PREFIX]))
    expected = _plain_steps(model, copy.deepcopy(start.cache), ids[:, : _PREFIX + 3])
    tolerance = _FULL_PRECISION if _is_full_precision(model) else _REDUCED_PRECISION

    def passes(trial: Callable[[Prefilled, list[int]], Tensor]) -> bool:
        try:
            error = (trial(copy.deepcopy(start), tokens[_PREFIX:]).float() - expected).norm(dim=1)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:
            _logger.debug("A probe of %s raised.", type(model.module).__name__, exc_info=True)
            return False
        spread = (expected - expected.mean(1, keepdim=True)).norm(dim=1)
        return bool((error <= tolerance * spread).all())

    windows = layer_windows(model)
    if windows is not None and passes(partial(_tree_trial, model, windows)):
        return TREE
    return CHAIN if passes(partial(_chain_trial, model)) else NOTHING


def _plain_steps(model: CausalLM, cache: Any, ids: Tensor) -> Tensor:
    logits = []
    for end in range(_PREFIX + 1, ids.shape[1] + 1):
        given = {model.cache_keyword: cache, "attention_mask": torch.ones_like(ids[:, :end])}
        if model.takes_positions:
            given["position_ids"] = torch.arange(end, device=ids.device)[None]
        inputs = model.module.prepare_inputs_for_generation(
            ids[:, :end], next_sequence_length=1, use_cache=True, **given
        )
        with model.tuned():
            logits.append(model.module(**inputs, return_dict=True).logits[0, -1])
    return torch.stack(logits).float()


def _tree_trial(
    model: CausalLM, windows: list[int | None], start: Prefilled, tokens: list[int]
) -> Tensor:
    # A long masked gap shows, even in low precision, if positions come from the slots (ALiBi).
    if start.mask is not None and not any(windows):
        start.mask = torch.nn.functional.pad(start.mask, (0, _GAP))
        for layer in start.cache.layers:
            layer.keys = torch.nn.functional.pad(layer.keys, (0, 0, 0, _GAP))
            layer.values = torch.nn.functional.pad(layer.values, (0, 0, 0, _GAP))
    first, second, _, *decoys = tokens
    tree = Draft([first, *decoys, second], [ROOT, 0, 1, 0, 0])
    return _two_passes(TreeRunner(model, start, windows), tree, [0, 4], tokens)


def _chain_trial(model: CausalLM, start: Prefilled, tokens: list[int]) -> Tensor:
    chain = Draft.chain(tokens[:2] + tokens[3:])
    blank = copy.deepcopy(start)
    logits = _two_passes(ChainRunner(model, start), chain, [0, 1], tokens)
    # Ignoring the recurrent state, as Mamba does in a wide pass, can hide within rounding error.
    states = [
        state
        for layer in blank.cache.layers
        for state in getattr(layer, "recurrent_states", {}).values()
        if state is not None
    ]
    for state in states:
        state.fill_(1.0)
    if states and ChainRunner(model, blank).run({0: chain}, len(chain))[0, 0].equal(logits[0]):
        raise ValueError("a pass over several tokens ignores the recurrent state")
    return logits


def _two_passes(runner: Runner, feed: Draft, path: list[int], tokens: list[int]) -> Tensor:
    logits = runner.run({0: feed}, last=len(feed))[0, path]
    runner.keep({0: path})
    return torch.cat([logits, runner.run({0: Draft.chain(tokens[2:4])}, last=2)[0, :1]])


def _is_full_precision(model: CausalLM) -> bool:
    kind = model.device.type
    return (
        all(
            type(weight) is torch.nn.Parameter and weight.dtype in (torch.float32, torch.float64)
            for weight in model.module.parameters()
        )
        and not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind))
        and not (kind == "cuda" and _uses_tf32())
    )


def _uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return (
        matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    )
