"""The settings of a job and of its rows: temperatures, and what a request says of its answer."""

import math
from collections.abc import Callable
from typing import Any

from hf_hybrid_spec.data.messages import parsed

# Past these, logits divided by the temperature are no longer numbers in float32.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-30, 1e30
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1000
# What a request may also ask for, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("logprobs", "top_logprobs", "echo", "min_tokens", "ignore_eos"), (0,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("auto",)),
    **dict.fromkeys(("generation_config", "chat_template_kwargs", "structured_outputs"), ({},)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("grammar", "json_schema", "suffix", "stop_token_ids", "bad_words"), ()),
}


def checked_temperature(value: float | str) -> float:
    try:
        number = float(value)
        if number == 0 or MIN_TEMPERATURE <= number <= MAX_TEMPERATURE:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(
        f"`temperature` must be 0, which is greedy, or a number such as 0.7, from "
        f"{MIN_TEMPERATURE} to {MAX_TEMPERATURE}; not {value!r}."
    )


def checked_settings(given: dict[str, Any]) -> dict[str, Any]:
    """A row's sampling settings as numbers and lists, which a table holds as text."""
    settings = {}
    for name, value in given.items():
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            raise ValueError(f'a bulk job cannot honour "{name}"; take it out, or use the server')
        if name in _READERS:
            try:
                settings[name] = _READERS[name](value)
            except ValueError as error:
                raise ValueError(
                    f'"{name}" must be {error}, not {value!r:.40}. If it is no setting for the '
                    "answer, rename it, or name a table's prompt column with --field"
                ) from None
    return settings


def _number(least: float, most: float) -> Callable[[Any], float]:
    def read(value: Any) -> float:
        try:
            number = float(str(value).replace(",", "."))  # a spreadsheet may write 0,7
        except ValueError:
            number = math.nan
        if not least <= number <= most:
            raise ValueError(f"a number from {least:g} to {most:g}")
        return number

    return read


def _integer(least: int, most: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        digits = str(value).strip().removesuffix(".0")
        if not (digits.removeprefix("-").isdecimal() and least <= int(digits) <= most):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(digits)

    return read


def _stops(value: Any) -> list[str]:
    stops = parsed(value) if isinstance(parsed(value), list) else [value]
    are_texts = all(isinstance(stop, str) and len(stop) <= MAX_STOP_CHARACTERS for stop in stops)
    if not (are_texts and len(stops) <= MAX_STOPS):
        raise ValueError(f"up to {MAX_STOPS} texts of up to {MAX_STOP_CHARACTERS:,} characters")
    return [stop for stop in stops if stop]


def _biases(value: Any) -> dict[int, float]:
    try:
        return {int(token): _number(-100, 100)(bias) for token, bias in parsed(value).items()}
    except (AttributeError, ValueError):
        raise ValueError("an object from token ids to numbers from -100 to 100") from None


_READERS: dict[str, Callable[[Any], Any]] = {
    "temperature": _number(0, 2),
    "top_p": _number(0, 1),
    "top_k": _integer(-1, 2**31),
    "min_p": _number(0, 1),
    "seed": _integer(-(2**63), 2**64 - 1),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "repetition_penalty": _number(1e-3, 1e3),
    "logit_bias": _biases,
    "stop": _stops,
}
