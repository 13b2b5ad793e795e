"""Errors that name the field of a request, or of a file's row, that is at fault."""

from collections.abc import Iterator
from contextlib import contextmanager


class RequestError(ValueError):
    """A fault of the request, in the field with this name."""

    def __init__(self, name: str | None, reason: str, code: str | None = None) -> None:
        super().__init__(f"`{name}`: {reason}" if name else reason)
        self.field, self.reason_code = name, code


@contextmanager
def blaming(name: str | None) -> Iterator[None]:
    """Code that reads a field may fail in any way. In here, that becomes a `RequestError`."""
    try:
        yield
    except RequestError:
        raise
    except (ValueError, OSError) as error:
        raise RequestError(name, f"{error!s:.500}") from error
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise RequestError(name, f"it is malformed ({error!r:.200})") from error
