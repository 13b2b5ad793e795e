"""Getting from a call of generate() into our loop, or back to plain decoding."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation.candidate_generator import CandidateGenerator

from hf_hybrid_spec.engine.stats import GenerationStats
from hf_hybrid_spec.integration import fallback
from hf_hybrid_spec.integration.call import Call, Prepared
from hf_hybrid_spec.integration.generators import HybridCandidateGenerator, is_driven_directly

_, *_PARAMETERS, _ = inspect.signature(GenerationMixin.generate).parameters  # self and **kwargs


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`model.generate(...)` with a `candidate_generator`, whether or not the wrapper is installed.

    Without a generator it uses a new `HybridCandidateGenerator()`.
    """
    if not _carries_generator(args, kwargs):
        kwargs["candidate_generator"] = HybridCandidateGenerator()
    return dispatch(model.generate, model, args, kwargs)


def dispatch(
    plain: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a call of `plain`, the model's generate(), with the generator that it carries, if any."""
    carried = _carries_generator(args, kwargs)
    generator = kwargs.pop("candidate_generator", None)
    if not carried:
        return plain(*args, **kwargs)
    arguments = dict(**dict(zip(_PARAMETERS, args, strict=False)), **kwargs)
    streamer = arguments.get("streamer")
    try:
        generator = _take_generator(generator, arguments)
        return _Entry(model, generator, arguments).run(plain)
    except BaseException:
        if streamer is not None:  # a reader in another thread would wait for ever
            streamer.end()
        raise


def _carries_generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    candidates = (*args, kwargs.get("assistant_model"))
    return kwargs.get("candidate_generator") is not None or any(
        isinstance(value, CandidateGenerator) for value in candidates
    )


def _take_generator(generator: Any, arguments: dict[str, Any]) -> Any:
    if isinstance(arguments.get("assistant_model"), CandidateGenerator):
        other = arguments.pop("assistant_model")
        if generator is not None and generator is not other:
            raise ValueError(
                "Pass a generator as `candidate_generator` or `assistant_model`, once."
            )
        return other
    if not isinstance(generator, CandidateGenerator):
        given = generator if isinstance(generator, type) else f"a {type(generator).__name__}"
        raise TypeError(
            f"`candidate_generator` must be an instance of CandidateGenerator, not {given}. Pass "
            "HybridCandidateGenerator(), with any draft model as its `assistant_model`."
        )
    return generator


class _Entry:
    """Enters through `custom_generate`, and carries across the arguments that this route loses."""

    def __init__(self, model: Any, generator: Any, arguments: dict[str, Any]) -> None:
        self._model, self._generator, self._arguments = model, generator, arguments
        self._stats = GenerationStats()
        self._early_exit: int | None = None

    def run(self, plain: Callable[..., Any]) -> Any:
        ours = isinstance(self._generator, HybridCandidateGenerator)
        if ours:
            self._generator._thread.stats = self._stats
            self._generator._end_standalone()
        arguments = self._arguments
        settings = {name: value for name, value in arguments.items() if name not in _PARAMETERS}
        config, _ = self._model._prepare_generation_config(
            arguments.get("generation_config"), **settings
        )
        changes: dict[str, Any] = {"custom_generate": self._decode}
        if config.assistant_early_exit is not None and is_driven_directly(self._generator):
            self._early_exit, config.assistant_early_exit = config.assistant_early_exit, None
            changes["assistant_early_exit"] = None
        if reason := fallback.before_preparation(self._model, config, arguments):
            return self._fall_back(reason, lambda: plain(**arguments))
        if config.stop_strings is not None and arguments.get("tokenizer") is not None:
            given = StoppingCriteriaList(arguments.get("stopping_criteria") or [])
            if not any(type(criterion) is StopStringCriteria for criterion in given):
                given.append(StopStringCriteria(arguments["tokenizer"], config.stop_strings))
            changes |= {"stop_strings": None, "stopping_criteria": given}
        result = plain(**arguments | changes)
        if ours:
            self._generator._end_standalone()
        return result

    def _decode(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        streamer, tokenizer = self._arguments.get("streamer"), self._arguments.get("tokenizer")
        given = input_ids, logits_processor, stopping_criteria, generation_config
        prepared = Prepared(*given, model_kwargs, streamer, tokenizer, self._early_exit)
        call = Call(model, self._generator, prepared, self._stats)
        if reason := call.obstacle():
            return self._fall_back(
                reason, lambda: model._sample(*given, streamer=streamer, **model_kwargs)
            )
        result = call.run()
        if streamer is not None:
            streamer.end()
        return result

    def _fall_back(self, reason: str, plain: Callable[[], Any]) -> Any:
        self._stats.fallback_reason = reason
        fallback.warn(reason)
        result = plain()
        self._stats._lap("plain")
        return result
