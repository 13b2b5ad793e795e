"""What is asked of Ray, without starting it."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from hf_hybrid_spec.bulk.cluster import _without_dashboard
from hf_hybrid_spec.bulk.workers import Workers


def test_gpu_workers_get_a_batch_size_and_no_remote_argument_that_ray_drops():
    ray = MagicMock()
    list(Workers(2, "unused", "cuda")._map_on_ray(ray, 2, None, None))
    reading = ray.data.from_items.return_value.map_batches
    working = reading.return_value.map_batches.call_args.kwargs
    assert (working["num_gpus"], working["batch_size"]) == (1, 1)
    assert {*working, *reading.call_args.kwargs} == {
        *("fn_args", "fn_constructor_args", "batch_size", "compute"),
        *("num_cpus", "num_gpus", "label_selector"),
    }


def test_the_dashboard_is_held_back_or_ray_is_refused():
    services = SimpleNamespace(start_api_server=pytest.fail)
    ray = SimpleNamespace(__version__="9", _private=SimpleNamespace(services=services))
    with _without_dashboard(ray):
        assert services.start_api_server(False, port=1) == ("", None)
    assert services.start_api_server is pytest.fail
    del services.start_api_server
    with pytest.raises(ValueError, match=r"Ray 9 .* dashboard"), _without_dashboard(ray):
        pytest.fail("Ray would have started")
