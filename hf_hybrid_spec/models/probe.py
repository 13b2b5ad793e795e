"""Finding out, from its logits, whether a model can verify a tree, a chain or nothing."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.models.causal_lm import CausalLM, Prefilled, left_padded, self_attention
from hf_hybrid_spec.models.chain_runner import ChainRunner
from hf_hybrid_spec.models.hooks import muted
from hf_hybrid_spec.models.ragged import KV
from hf_hybrid_spec.models.tree_runner import TreeRunner, layer_windows
from hf_hybrid_spec.policy.draft import ROOT, Draft

_PROMPT, _PADDING, _STEPS = 5, 3, 3
_GAP = 300
_FULL_PRECISION, _REDUCED_PRECISION = 2e-4, 0.15  # allowed error, relative to the logits' spread
# In reduced precision a router's near tie can send a token to another expert, so a sound model
# may fail on some texts. An unsound one fails on all.
_TEXTS = 4
_logger = logging.getLogger(__name__)

# From the prompts and the tokens after them, logits [rows, _STEPS, vocab] after each of those.
Trial = Callable[[CausalLM, dict[int, list[int]], Prefilled, list[int]], Tensor]


def probe(model: CausalLM, trial: Trial, batch: bool) -> bool | None:
    """Whether `trial` gives the logits of plain steps; None if it raised, which may pass.

    In a `batch`, a second row is padded.
    """
    exact = is_full_precision(model)
    routes = any("expert" in name for name in vars(model.config))
    with _unnoticed(model):
        for text in range(_TEXTS if routes and not exact else 1):
            prompts, tokens = _texts(model, text, batch)
            start = model.prefill(prompts)[1]
            expected = _plain_steps(model, prompts, copy.deepcopy(start.cache), tokens)
            try:
                error = (trial(model, prompts, start, tokens) - expected).norm(dim=2)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception:
                _logger.debug("A probe of %s raised.", type(model.module).__name__, exc_info=True)
                return None
            spread = (expected - expected.mean(2, keepdim=True)).norm(dim=2)
            if (error <= (_FULL_PRECISION if exact else _REDUCED_PRECISION) * spread).all():
                return True
    return False


def ignores_step_inputs(model: CausalLM) -> bool | None:
    """Whether the call's extra inputs matter only in the prefill.

    A layer that text alone leaves empty is one that attends to them in every step.
    """
    prompts, tokens = _texts(model, 0, batch=False)
    bare = CausalLM(model.module, extra=replace(model.extra, held={}, steps={}, token_axes={}))
    with _unnoticed(model), suppress(Exception):
        cache = bare.prefill(prompts)[1].cache
        if any(getattr(layer, "keys", ()) is None for layer in cache.layers):
            return False
        given = _plain_steps(model, prompts, copy.deepcopy(cache), tokens)
        return given.equal(_plain_steps(bare, prompts, cache, tokens))
    return None


def ignores_token_types(model: CausalLM) -> bool | None:
    """Whether text is run the same with the type of the prompt's last token as with none."""
    prompts, _ = _texts(model, 0, batch=True)  # with padding, both take the same kind of mask
    typed, extra = model.prepare(prompts), model.extra
    for name, types in extra.select(extra.types, list(prompts)).items():
        typed.inputs[name] = types[:, -1:].repeat(1, _PROMPT)
    with _unnoticed(model), suppress(Exception):
        logits = model.prefill_prepared(list(prompts), typed)[0].logits
        return logits.equal(model.prefill(prompts)[0].logits)
    return None


@contextmanager
def _unnoticed(model: CausalLM) -> Iterator[None]:
    devices = [] if model.device.type == "cpu" else [model.device]
    with muted(), torch.random.fork_rng(devices, device_type=model.device.type):
        yield


def _texts(model: CausalLM, text: int, batch: bool) -> tuple[dict[int, list[int]], list[int]]:
    """Prompts, and tokens to follow them."""
    size = min(model.vocab_size, 4000)
    tokens = [(101 + 263 * index + 617 * text) % size for index in range(_PROMPT + 6)]
    prompts = [tokens[:_PROMPT], tokens[_PADDING:_PROMPT]][: 1 + batch]
    return dict(enumerate(prompts)), tokens[_PROMPT:]


def _plain_steps(
    model: CausalLM, prompts: dict[int, list[int]], cache: Any, tokens: list[int]
) -> Tensor:
    logits, held = [], model.extra.select(model.extra.held, list(prompts))
    for step in range(1, _STEPS + 1):
        rows = [prompt + tokens[:step] for prompt in prompts.values()]
        ids, mask = left_padded(rows, model.device).values()
        inputs = model.module.prepare_inputs_for_generation(
            ids, next_sequence_length=1, **model.inputs(mask, cache) | held
        )
        with model.tuned():
            logits.append(model.module(**inputs, return_dict=True).logits[:, -1])
    return torch.stack(logits, 1).float()


class _WithGap(TreeRunner):
    """A long masked gap shows, even in low precision, if anything is counted in slots (ALiBi)."""

    def load(self, rows: dict[int, KV]) -> None:
        self._gaps = [kv.length for kv in rows.values()]
        for kv in rows.values():
            kv.tensors = [torch.nn.functional.pad(t, (0, 0, 0, _GAP)) for t in kv.tensors]
            kv.length += _GAP
        super().load(rows)

    def masks(self, trees: list[Draft]) -> Tensor:
        mask = super().masks(trees)
        assert isinstance(mask, Tensor)
        for own, start in zip(mask, self._gaps, strict=True):
            own[..., start : start + _GAP] = torch.finfo(mask.dtype).min
        return mask


def tree_trial(
    model: CausalLM, prompts: dict[int, list[int]], start: Prefilled, tokens: list[int]
) -> Tensor:
    """The tokens run among decoys that are then rejected. The second row falls behind."""
    windows = layer_windows(model)
    assert windows is not None
    runner = (TreeRunner if any(windows) else _WithGap)(model, windows)
    runner.adopt(start)
    first, second, _, *decoys = tokens
    tree = Draft([first, *decoys, second], [ROOT, 0, 1, 0, 0])
    one = runner.forward(dict.fromkeys(prompts, tree))
    runner.commit({row: [0, 4][: 2 - row] for row in prompts})
    two = runner.forward({row: Draft.chain(tokens[2 - row : 4]) for row in prompts})
    return torch.stack([torch.stack([one.at(r, 0), one.at(r, 4), two.at(r, r)]) for r in prompts])


def chain_trial(
    model: CausalLM, prompts: dict[int, list[int]], start: Prefilled, tokens: list[int]
) -> Tensor:
    feeds, blank = (
        dict.fromkeys(prompts, Draft.chain(tokens[:2] + tokens[3:])),
        copy.deepcopy(start),
    )
    runner = ChainRunner(model)
    runner.adopt(start)
    one = runner.forward(feeds)
    runner.commit({row: [0, 1] for row in prompts})
    two = runner.forward(dict.fromkeys(prompts, Draft.chain(tokens[2:4])))
    logits = torch.stack([torch.stack([one.at(r, 0), one.at(r, 1), two.at(r, 0)]) for r in prompts])
    # Ignoring the recurrent state, as Mamba does in a wide pass, can hide within rounding error.
    states = [
        state.fill_(1.0)
        for layer in self_attention(blank.cache).layers
        for state in getattr(layer, "recurrent_states", {}).values()
        if state is not None
    ]
    runner.adopt(blank)
    if states and runner.forward(feeds).at(0, 0).equal(one.at(0, 0)):
        return torch.full_like(logits, torch.nan)
    return logits


def resume_trial(
    model: CausalLM, prompts: dict[int, list[int]], start: Prefilled, tokens: list[int]
) -> Tensor:
    """A prefill must be causal, and give the same if it goes on from a cache."""
    logits = []
    for step in range(1, _STEPS + 1):
        batch = model.prepare({row: prompt + tokens[:step] for row, prompt in prompts.items()})
        if step == 2:
            batch.inputs[model.cache_keyword] = start.cache
        logits.append(model.prefill_prepared(list(prompts), batch)[0].logits)
    return torch.stack(logits, 1)


def is_full_precision(model: CausalLM) -> bool:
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
