"""Finding out, from a model's logits, which short cuts give what plain decoding does."""

import copy
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hf_hybrid_spec.target.caches import PLAIN_LAYERS, export_row, reach_of, self_attention
from hf_hybrid_spec.target.compat import STEP_INPUTS
from hf_hybrid_spec.target.inputs import is_same
from hf_hybrid_spec.target.model import CausalLM, Prefilled, left_padded
from hf_hybrid_spec.target.prompts import MediaKey, Prompts
from hf_hybrid_spec.target.provenance import is_foreign

_PROMPT, _PADDING, _STEPS = 5, 3, 3
_LEADING_TEXT = 16  # tokens before the media, in a probe that has some
# The error that is allowed, relative to the logits' spread. In reduced precision a larger one is
# allowed up to a multiple of the model's own rounding noise.
_FULL_PRECISION, _REDUCED_PRECISION, _MOST_ERROR = 2e-4, 0.15, 0.5
_NOISE_MULTIPLE, _ROUNDING = 2, 2**-7
# In reduced precision a router's near tie can send a token to another expert, so a sound model
# may fail on some texts. An unsound one fails on all.
_TEXTS = 4
_logger = logging.getLogger(__name__)

# From the prompts and the tokens after them, logits [rows, _STEPS, vocab] after each of those.
Trial = Callable[[CausalLM, dict[int, list[int]], Prefilled, list[int]], Tensor]


def probe(model: CausalLM, trial: Trial, batch: bool, columns: int = 0) -> bool | None:
    """Whether `trial` gives the logits of plain steps; None if it raised, which may pass.

    In a `batch`, a second row is padded. With `columns`, it takes place at about that length.
    """
    exact = model.is_full_precision
    sizes = (value for name, value in vars(model.config).items() if "expert" in name)
    routes = any(type(size) is int and size > 1 for size in sizes)
    with _unnoticed(model):
        for text in range(_TEXTS if routes and not exact else 1):
            prompts, tokens = _texts(model, text, batch)
            start = model.prefill(prompts)[1]
            if (more := columns - _PROMPT - len(tokens)) > 0:
                prompts = _lengthened(prompts, start, more)
            shaken = None if exact else _with_rounding_errors(copy.deepcopy(start.cache))
            expected = _plain_steps(model, prompts, copy.deepcopy(start.cache), tokens)
            try:
                error = _error(trial(model, prompts, start, tokens), expected, exact)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception:
                _logger.debug("A probe of %s raised.", type(model.module).__name__, exc_info=True)
                return None
            if error <= (_FULL_PRECISION if exact else _REDUCED_PRECISION):
                return True
            if not exact and error <= _MOST_ERROR:
                noise = _error(_plain_steps(model, prompts, shaken, tokens), expected, exact)
                if error <= _NOISE_MULTIPLE * noise:
                    return True
    return False


def _error(logits: Tensor, expected: Tensor, exact: bool) -> float:
    """The largest error at any place. If rounding shifts all its logits alike, that is harmless."""
    errors = logits - expected
    errors = errors if exact else errors - errors.mean(2, keepdim=True)
    spread = (expected - expected.mean(2, keepdim=True)).norm(dim=2)
    return float((errors.norm(dim=2) / spread.clamp(min=1e-30)).max())


def _with_rounding_errors(cache: Any) -> Any:
    """Each number moves by about one step of bfloat16, as another order of additions moves it."""
    for state in tree_leaves([vars(layer) for layer in self_attention(cache).layers]):
        if isinstance(state, Tensor) and state.is_floating_point():
            state.mul_(1 + _ROUNDING * torch.randn_like(state).sign())
    return cache


def _lengthened(prompts: dict[int, list[int]], start: Prefilled, more: int) -> dict[int, list[int]]:
    """Add made-up columns to the cache, which are all attended to alike.

    Their values are so large that a mask which hides a few of them changes the logits.
    """
    cache = self_attention(start.cache)
    for index, layer in enumerate(cache.layers):
        if type(layer) in PLAIN_LAYERS and layer.is_initialized:
            keys = torch.nn.functional.pad(layer.keys[:, :, :0], (0, 0, 0, more))
            values = torch.nn.functional.pad(layer.values[:, :, :0], (0, 0, 0, more))
            cache.update(keys, values.normal_().mul_(layer.values.std() * more**0.5), index)
    assert start.mask is not None
    start.mask = torch.nn.functional.pad(start.mask, (0, more), value=1)
    start.positions = [position + more for position in start.positions]
    return {row: prompt + prompt[-1:] * more for row, prompt in prompts.items()}


def prepares_stock_inputs(model: CausalLM) -> bool | None:
    """Whether a foreign `prepare_inputs_for_generation` at most leaves out some stock inputs.

    If it makes no call of PyTorch beyond those of the stock method, then it cannot depend on the
    tokens or on the text's length, and the probe can vouch for the rest.
    """
    module, results = model.module, []
    methods = (vars(base).get(STEP_INPUTS) for base in type(module).__mro__)
    stock = next((method for method in methods if method and not is_foreign(method)), None)
    if stock is None:
        return False
    prompts, tokens = _texts(model, 0, batch=True)
    with _unnoticed(model), suppress(Exception):
        cache = model.prefill(prompts)[1].cache
        rows = [prompt + tokens[:1] for prompt in prompts.values()]
        ids, mask = left_padded(rows, model.device).values()
        inputs = model.inputs(mask, cache) | {"next_sequence_length": 1}
        for prepare in partial(stock, module), module.prepare_inputs_for_generation:
            with _Calls() as calls:
                results.append((prepare(ids, **inputs), calls.functions))
        (expected, allowed), (step, made) = results
        kept = (name for name, value in step.items() if value is not None)
        return made == allowed and all(is_same(step[name], expected.get(name)) for name in kept)
    return None


class _Calls(TorchFunctionMode):
    """Lists the functions of PyTorch that are called, down to reading a tensor's shape."""

    def __init__(self) -> None:
        super().__init__()
        self.functions: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.functions.append(func)
        return func(*args, **kwargs or {})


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


def resumes_before_media(model: CausalLM, prompts: Prompts, media: MediaKey) -> bool:
    """Whether a prefill that goes on from the text before its media gives what a whole one does.

    It is tried on the call's own media, after only enough text to outgrow any window.
    """
    reach, results = reach_of(model.new_cache()), []
    first = max(media.start - _LEADING_TEXT - (int(reach) if reach < math.inf else 0), 0)
    with _unnoticed(model), suppress(Exception):
        for stops in [media.end + 1], [media.start - 1, media.end + 1]:
            cache = model.new_cache()
            for stop in stops:
                piece = prompts.cut(first, stop, model.extra, has_media=stop > media.start)
                piece.inputs[model.cache_keyword] = cache
                forward, prefilled = model.prefill_prepared([0], piece)
                cache = prefilled.cache
            # The last layer's values show an error that the last token's logits could hide.
            values = export_row(cache, 0).tensors[-1][:, media.start - media.end - 1 :]
            compared = forward.logits, values
            results.append([tensor.flatten().float()[None, None] for tensor in compared])
        exact = model.is_full_precision
        errors = (_error(got, expected, exact) for expected, got in zip(*results, strict=True))
        return max(errors) <= (_FULL_PRECISION if exact else _REDUCED_PRECISION / 2)
    return False


@contextmanager
def _unnoticed(model: CausalLM) -> Iterator[None]:
    """Leave the user's random streams as they were."""
    devices = [] if model.device.type == "cpu" else [model.device]
    with torch.random.fork_rng(devices, device_type=model.device.type):
        yield


def varied_tokens(model: CausalLM, count: int, text: int = 0) -> list[int]:
    """Tokens for a trial pass. Each number of a `text` gives others."""
    size = min(model.vocab_size, 4000)
    return [(101 + 263 * index + 617 * text) % size for index in range(count)]


def _texts(model: CausalLM, text: int, batch: bool) -> tuple[dict[int, list[int]], list[int]]:
    """Prompts, and tokens to follow them."""
    tokens = varied_tokens(model, _PROMPT + 6, text)
    prompts = {0: tokens[:_PROMPT]}
    if batch:
        prompts[1] = tokens[_PADDING:_PROMPT]
    return prompts, tokens[_PROMPT:]


def _plain_steps(
    model: CausalLM, prompts: dict[int, list[int]], cache: Any, tokens: list[int]
) -> Tensor:
    """The logits [rows, _STEPS, vocab] that plain decoding gets as it is fed `tokens`."""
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
