"""The names that a server answers to: its model's, and those of its adapters."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hf_hybrid_spec.hf.errors import RequestError
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.worker import Worker


class Lane(NamedTuple):
    served: Served
    worker: Worker


class Lanes:
    def __init__(self, base: Lane, adapters: Sequence[Lane] = ()) -> None:
        self.base = base
        self.by_name = {lane.served.name: lane for lane in (base, *adapters)}

    def __iter__(self) -> Iterator[Lane]:
        return iter(self.by_name.values())

    @property
    def rows(self) -> int:
        return sum(lane.worker.rows for lane in self)

    @property
    def is_stopped(self) -> bool:
        return any(lane.worker.is_stopped for lane in self)

    def named(self, name: Any) -> Lane:
        """The one that a request's `model` names. Without a name it is the base model's."""
        if not name:
            return self.base
        if not (isinstance(name, str) and name in self.by_name):
            known = ", ".join(map(repr, self.by_name))
            raise RequestError("model", f"this server has only {known}", "model_not_found")
        return self.by_name[name]
