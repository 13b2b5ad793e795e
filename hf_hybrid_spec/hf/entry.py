"""The start and the end of a user's call: finding its generator, and keeping its record."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from hf_hybrid_spec.backends.refusals import OWN_LOOP
from hf_hybrid_spec.generator.generator import HybridCandidateGenerator, begin_call, check_generator
from hf_hybrid_spec.hf import context
from hf_hybrid_spec.hf.generate import PARAMETERS, decode
from hf_hybrid_spec.hf.generate_batch import generate_batch
from hf_hybrid_spec.hf.prediction import read_prediction
from hf_hybrid_spec.hf.prepare import Args, Call, Kwargs, Method
from hf_hybrid_spec.target.compat import CandidateGenerator
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.notices import given_warnings


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`model.generate(...)` with a `candidate_generator`, whether or not the wrapper is installed.

    Where neither the call nor the model has one, it uses a new `HybridCandidateGenerator()`.
    `candidate_generator=None` decodes plainly.
    """
    declined = context.KEYWORD in kwargs
    generator, args, kwargs = _take_generator(args, kwargs)
    if generator is None and not declined:
        standing = map(context.standing_generator, model.modules())  # it may be a PEFT model
        generator = next(filter(None, standing), None) or HybridCandidateGenerator()
    kwargs[context.KEYWORD] = generator
    if context.is_installed:
        return model.generate(*args, **kwargs)
    with entered(model, args, kwargs) as (call, args, kwargs):
        if call is None:
            return model.generate(*args, **kwargs)
        return decode(model.generate, model, call, *args, **kwargs)


@contextmanager
def entered(model: Any, args: Args, kwargs: Kwargs) -> Iterator[tuple[Call | None, Args, Kwargs]]:
    """The call, or None if it has no generator, and its arguments without those that are ours."""
    outer = context.enclosing.get()
    declined = context.KEYWORD in kwargs
    streamer: Any = (dict(zip(PARAMETERS, args, strict=False)) | kwargs).get("streamer")
    try:
        with ExitStack() as stack:
            generator, args, kwargs = _take_generator(args, kwargs)
            prediction = kwargs.pop("prediction", None)
            if generator is None and outer is None and not declined:
                generator = context.standing_generator(model)
                stack.enter_context(context.setting(given_warnings, knowledge_of(model).warnings))
            stack.enter_context(context.bypassed())
            if outer:
                outer.was_reached = True
            call = None
            if outer and (generator is None or generator is outer.generator):
                call = outer
            elif generator is not None:
                check_generator(generator, context.KEYWORD)
                record = stack.enter_context(closing(begin_call(generator, streamer is not None)))
                texts = read_prediction(prediction, model, generator, kwargs.get("tokenizer"))
                call = Call(generator, texts, record)
            yield call, args, kwargs
    except BaseException:
        if outer is None and hasattr(streamer, "end"):
            streamer.end()  # or a reader in another thread would wait for ever
        raise


def pass_on(plain: Method, model: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Run a model's own generate(), which may call the usual one any number of times."""
    call.was_reached = False
    with context.setting(context.enclosing, call):
        result = plain(*args, **kwargs)
    if not call.was_reached:
        call.record.announce(OWN_LOOP.format(type(model).__name__))
    call.was_reached = True
    return result


ROUTES: dict[str, Method] = {"usual": decode, "batch": generate_batch, "own": pass_on}


def _take_generator(args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
    """The generator that a call carries, if any, and its arguments without that."""
    kwargs = dict(kwargs)
    generator = kwargs.pop(context.KEYWORD, None)
    values = *args, kwargs.get("assistant_model")
    assistant = next((value for value in values if isinstance(value, CandidateGenerator)), None)
    if assistant is not None:
        if generator is not None and generator is not assistant:
            raise ValueError(
                "Pass a generator as `candidate_generator` or `assistant_model`, once."
            )
        if kwargs.get("assistant_model") is assistant:
            del kwargs["assistant_model"]
        args = tuple(None if value is assistant else value for value in args)
        return assistant, args, kwargs
    if generator is None and context.enclosing.get() is None:  # an inner config copies the outer
        generator = context.configured_generator(args, kwargs)
    return generator, args, kwargs
