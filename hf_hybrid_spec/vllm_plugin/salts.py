"""Bringing a request's `cache_salt` to vLLM's workers. vLLM itself keeps it in its scheduler."""

import functools
from typing import Any

_SALT = "hybrid_spec_cache_salt"


def send_salts(new_request_data: Any) -> None:
    """Make vLLM's `NewRequestData` class carry each request's salt. Its attributes are pickled."""
    from_request = new_request_data.from_request
    if hasattr(from_request, _SALT):
        return

    @functools.wraps(from_request)
    def with_salt(request: Any, *args: Any, **kwargs: Any) -> Any:
        data = from_request(request, *args, **kwargs)
        setattr(data, _SALT, request.cache_salt or None)
        return data

    setattr(with_salt, _SALT, True)
    new_request_data.from_request = staticmethod(with_salt)


def salt_of(data: Any) -> str | None:
    """A request whose salt has not come through gets one of its own, and so shares nothing."""
    return getattr(data, _SALT, f"{_SALT} of {data.req_id}")
