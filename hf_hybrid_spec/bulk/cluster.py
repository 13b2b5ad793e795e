"""Joining a Ray cluster, or starting a local Ray that talks to nothing outside this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_QUIET: dict[str, Any] = {"logging_level": logging.WARNING, "log_to_driver": False}
_LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on the loopback
}


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """Yield the `ray` module, joined to the cluster at `address` or else to a new local one."""
    if address is None:
        os.environ.update(_LOCAL)  # Ray reads its environment when it is first imported
    import ray

    try:
        if address is not None:
            ray.init(address, **_QUIET)
        else:
            with _without_dashboard(ray):
                ray.init("local", include_dashboard=False, **_QUIET)
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def _without_dashboard(ray: Any) -> Iterator[None]:
    """Keep Ray from starting its dashboard.

    Even when switched off, the dashboard's process would start for its usage module, which
    asks the cloud's metadata service where it is running.
    """
    services: Any = getattr(getattr(ray, "_private", None), "services", None)
    start = getattr(services, "start_api_server", None)
    if not callable(start):
        raise ValueError(
            f"Ray {ray.__version__} cannot be kept from starting its dashboard, which contacts "
            "other hosts. Install an earlier Ray, or start one yourself and give --ray-address."
        )
    services.start_api_server = lambda *_, **__: ("", None)  # no address, and no process
    try:
        yield
    finally:
        services.start_api_server = start
