"""The temperatures that a job accepts."""

# Past these, logits divided by the temperature are no longer numbers in float32.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-30, 1e30


def checked_temperature(value: float | str) -> float:
    try:
        if (number := float(value)) == 0 or MIN_TEMPERATURE <= number <= MAX_TEMPERATURE:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(
        f"`temperature` must be 0, which is greedy, or a number such as 0.7, from "
        f"{MIN_TEMPERATURE} to {MAX_TEMPERATURE}; not {value!r}."
    )
