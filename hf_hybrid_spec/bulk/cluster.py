"""Joining a Ray cluster, or starting a local Ray that talks to nothing outside this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

_QUIET: dict[str, Any] = {"logging_level": logging.WARNING, "log_to_driver": False}
_LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on the loopback
}


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """The `ray` module, which reads its environment when it is first imported."""
    if address is None:
        os.environ.update(_LOCAL)
    import ray

    try:
        if address is not None:
            ray.init(address, **_QUIET)
        else:
            # Even with both switched off, the dashboard's process would start for its usage module,
            # which asks the cloud's metadata service where it is running.
            with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
                ray.init("local", include_dashboard=False, **_QUIET)
        yield ray
    finally:
        ray.shutdown()
