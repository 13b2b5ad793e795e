"""Getting from a call of generate() into the engine, or back to plain decoding."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.generation.candidate_generator import CandidateGenerator

from hf_hybrid_spec.engine.stats import Recorder
from hf_hybrid_spec.integration import fallback, options, wrapper
from hf_hybrid_spec.integration.asked import take_drafter
from hf_hybrid_spec.integration.generate import Call
from hf_hybrid_spec.integration.generators import (
    HybridCandidateGenerator,
    begin_call,
    end_call,
    is_driven_directly,
    setup_for_call,
    setup_of,
)
from hf_hybrid_spec.integration.media import Media
from hf_hybrid_spec.models.causal_lm import CausalLM
from hf_hybrid_spec.models.extra_inputs import Names

_, *_PARAMETERS, _ = inspect.signature(GenerationMixin.generate).parameters  # self and **kwargs


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`model.generate(...)` with a `candidate_generator`, whether or not the wrapper is installed.

    Without a generator it uses a new `HybridCandidateGenerator()`.
    """
    generator, args, kwargs = take_generator(args, kwargs)
    if generator is None:
        generator = HybridCandidateGenerator()
    if wrapper.is_installed():
        return model.generate(*args, **kwargs, candidate_generator=generator)
    with ending_streamer(args, kwargs):
        return dispatch(model.generate, model, generator, args, kwargs)


@contextmanager
def ending_streamer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """After an error, since a reader in another thread would wait for ever."""
    try:
        yield
    except BaseException:
        streamer: Any = (dict(zip(_PARAMETERS, args, strict=False)) | kwargs).get("streamer")
        if hasattr(streamer, "end"):
            streamer.end()
        raise


def take_generator(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The generator that a call carries, if any, and its arguments without that."""
    kwargs = dict(kwargs)
    generator = kwargs.pop("candidate_generator", None)
    others = [
        v for v in (*args, kwargs.get("assistant_model")) if isinstance(v, CandidateGenerator)
    ]
    if others:
        if generator is not None and generator is not others[0]:
            raise ValueError(
                "Pass a generator as `candidate_generator` or `assistant_model`, once."
            )
        if kwargs.get("assistant_model") is others[0]:
            del kwargs["assistant_model"]
        return others[0], tuple(None if value is others[0] else value for value in args), kwargs
    if generator is None:
        generator = wrapper.configured_generator(args, kwargs)
    if generator is not None and not isinstance(generator, CandidateGenerator):
        given = generator if isinstance(generator, type) else f"a {type(generator).__name__}"
        raise TypeError(
            f"`candidate_generator` must be an instance of CandidateGenerator, not {given}. Pass "
            "HybridCandidateGenerator(), with any draft model as its `assistant_model`."
        )
    return generator, args, kwargs


def dispatch(
    plain: Callable[..., Any],
    model: Any,
    generator: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run a call of `plain`, the model's generate(), with `generator`."""
    arguments = dict(**dict(zip(_PARAMETERS, args, strict=False)), **kwargs)
    return _Entry(model, generator, arguments).run(plain)


def report_bypass(model: Any, generator: Any) -> None:
    """A model's own generate() has ended without reaching Transformers' usual one."""
    reason = f"{type(model).__name__} has a decoding loop of its own"
    fallback.announce(reason, begin_call(generator).stats)


class _Entry:
    """Enters through `custom_generate`, and carries across the arguments that this route loses."""

    def __init__(self, model: Any, generator: Any, arguments: dict[str, Any]) -> None:
        self._model, self._generator, self._arguments = model, generator, arguments
        self._recorder: Recorder = begin_call(generator)
        settings = {name: value for name, value in arguments.items() if name not in _PARAMETERS}
        self._config, inputs = model._prepare_generation_config(
            arguments.get("generation_config"), **settings
        )
        self._media = Media(model, self._config, inputs)
        self._asked = take_drafter(generator, self._config, arguments)

    def run(self, plain: Callable[..., Any]) -> Any:
        arguments, config, taken = self._arguments, self._config, self._asked.changes
        if reason := fallback.before_preparation(self._model, config, arguments | taken):
            start = fallback.prompt_columns(self._model, arguments)
            return self._fall_back(reason, start, lambda: plain(**arguments))
        changes = options.stop_strings_as_criteria(config, arguments) | taken
        arguments = {n: value for n, value in arguments.items() if n not in self._media.withheld}
        result = plain(**arguments | changes | {"custom_generate": self._decode})
        end_call(self._generator)
        return result

    def _decode(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: Tensor,
        **model_kwargs: Any,
    ) -> Any:
        arguments, generator = self._arguments, self._generator
        given = input_ids, logits_processor, stopping_criteria, generation_config
        model_kwargs |= self._media.withheld
        prepared = options.Prepared(
            *given, model_kwargs, Names.of(model), inputs_tensor, self._media
        )
        streamer = arguments.get("streamer")
        external = None if is_driven_directly(generator) else generator
        setup = setup_for_call(
            generator, self._asked, options.draft_length(self._config, arguments)
        )
        reason = fallback.for_external(external, len(input_ids))
        reason = reason or fallback.after_preparation(CausalLM(model), prepared)
        if reason is None:
            with ExitStack() as stack:
                call = Call(model, setup, prepared, stack)
                if (reason := call.obstacle()) is None:
                    result = call.run(
                        self._recorder, streamer, arguments.get("tokenizer"), external
                    )
                    if streamer is not None:
                        streamer.end()
                    return result
        self._media.encode(model_kwargs)
        sample = model._sample
        return self._fall_back(
            reason, input_ids.shape[1], lambda: sample(*given, streamer=streamer, **model_kwargs)
        )

    def _fall_back(self, reason: str, start: int, plain: Callable[[], Any]) -> Any:
        fallback.announce(reason, self._recorder.stats)
        if is_driven_directly(self._generator) and (kept := setup_of(self._generator).prefixes):
            kept.shrink(0)  # this call's need is unknown, and it could not be repeated
        result = plain()
        fallback.count_output(result, start, self._config, self._recorder)
        self._recorder.lap("plain")
        return result
