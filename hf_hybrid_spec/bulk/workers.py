"""Running one function over many items: here, or on Ray Data, which schedules and retries."""

import importlib.util
import logging
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from hf_hybrid_spec.bulk.cluster import connected

Work = Callable[[Iterable[Any]], Iterator[list[Any]]]  # from items to results, as they end
RETRIES = 3  # for a batch whose worker dies
_MAX_TURNS = 4  # a batch has up to this many items a row, so that rows are refilled
_QUEUED_BYTES = 32 * 2**20  # how far reading may run ahead of the workers


@dataclass(frozen=True)
class Workers:
    count: int | None  # None: this process, without Ray
    address: str | None
    device: str

    def __post_init__(self) -> None:
        if self.count is None and self.address is not None:
            raise ValueError("--ray-address needs --workers, the number of actors to start there.")
        if self.count is not None and importlib.util.find_spec("ray") is None:
            raise ValueError("--workers needs Ray: install the `ray` extra.")

    def map(
        self, start: Callable[[], Work], read: Callable[[], Iterable[Any]], total: int, rows: int
    ) -> Iterator[list[Any]]:
        """Yield lists of results as they end.

        Each worker calls `start` once. `read` runs in this process, and gives `total` items.
        """
        if self.count is None:
            yield from start()(read())
            return
        turns = total // (2 * self.count * rows)  # so that each worker gets at least two batches
        size = rows * min(max(turns, 1), _MAX_TURNS)
        with connected(self.address) as ray:
            try:
                yield from self._map_on_ray(ray, self.count, start, partial(_batches, read, size))
            except ray.exceptions.RayError as error:
                raise ValueError(f"The job failed on Ray: {_cause(error)}") from error

    def _resources(self, ray: Any, count: int) -> dict[str, float]:
        """What each worker asks Ray for: a GPU, or as many cores as all can have on one node."""
        if self.device.startswith("cuda"):
            if self.address is None and ray.cluster_resources().get("GPU", 0) < count:
                raise ValueError(f"--workers {count} needs a GPU for each. Ask for fewer.")
            return {"num_cpus": 1, "num_gpus": 1}
        node_cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        for share in range(max(node_cores), 0, -1):
            if sum(cores // share for cores in node_cores) >= count:
                return {"num_cpus": share}
        # With more workers than cores, a local Ray shares them, and a cluster may yet grow.
        return {"num_cpus": 1 if self.address else 0}

    def _map_on_ray(
        self, ray: Any, count: int, start: Callable[[], Work], read: Callable[[], Iterable[Any]]
    ) -> Iterator[Any]:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        context.target_max_block_size = 1  # a block for each batch, so none waits for another
        limits = ray.data.ExecutionResources.for_limits(object_store_memory=_QUEUED_BYTES)
        context.execution_options.resource_limits = limits
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        attempts = ray.remote(num_cpus=0, label_selector=here)(_Attempts).remote()
        batches = ray.data.from_items([0]).map_batches(
            _reading, fn_args=[read], batch_size=None, num_cpus=0, label_selector=here
        )
        results = batches.map_batches(
            _Actor,
            fn_constructor_args=[start, attempts],
            batch_size=1,  # a row is one of our batches
            compute=ray.data.ActorPoolStrategy(size=count, max_tasks_in_flight_per_actor=1),
            **self._resources(ray, count),
        )
        for block in results.iter_batches(batch_size=None, prefetch_batches=0):
            yield from map(pickle.loads, block["item"])


def _batches(read: Callable[[], Iterable[Any]], size: int) -> Iterator[list[Any]]:
    items = iter(read())
    while batch := list(islice(items, size)):
        yield batch


def _column(items: Iterable[Any]) -> dict[str, np.ndarray]:
    """A block that holds `items` pickled, since Arrow would reshape their nested lists.

    They are our own objects, and pass only between our own processes.
    """
    return {"item": np.array([pickle.dumps(item) for item in items], object)}


def _reading(_: Any, read: Callable[[], Iterable[Any]]) -> Iterator[dict[str, np.ndarray]]:
    for numbered in enumerate(read()):
        yield _column([numbered])


class _Attempts:
    """Counts the attempts at each batch. Ray Data would for ever retry one that kills a worker."""

    def __init__(self) -> None:
        self._counts = Counter[int]()

    def add(self, number: int) -> int:
        self._counts[number] += 1
        return self._counts[number]


class _Actor:
    def __init__(self, start: Callable[[], Work], attempts: Any) -> None:
        self._work = start()
        self._attempts = attempts

    def __call__(self, block: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        import ray

        number, batch = pickle.loads(block["item"].item())
        if ray.get(self._attempts.add.remote(number)) > 1 + RETRIES:
            raise ValueError(
                f"{1 + RETRIES} workers died on one batch. If memory ran out, lower --batch-size."
            )
        return _column([[result for results in self._work(batch) for result in results]])


def _cause(error: Exception) -> str:
    """The message of a worker's error, which ends the traceback that ends Ray's message."""
    lines = str(error).strip().splitlines()
    starts = [i for i, line in enumerate(lines) if line.startswith(("ValueError: ", "OSError: "))]
    return " ".join(lines[starts[-1] :]).partition(": ")[2] if starts else " ".join(lines)
