"""One request in the engine: its tokens, how the next is chosen, and when it ends."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from hf_hybrid_spec.engine.reports import Report
from hf_hybrid_spec.engine.sampler import Sampler
from hf_hybrid_spec.policy.draft import TARGET
from hf_hybrid_spec.policy.request import Request


@dataclass(frozen=True)
class Stopping:
    """What ends a sequence before its budget does, and what it emits if it must go on."""

    eos: frozenset[int] = frozenset()
    criteria: Callable[[Tensor, tuple[Tensor, ...] | None], Tensor] | None = None
    pad: int = 0


class Sequence:
    def __init__(self, request: Request, sampler: Sampler, stopping: Stopping) -> None:
        self.id = request.id
        self.request, self.sampler, self.stopping = request, sampler, stopping
        self.end = request.budget  # how many new tokens are its own; the rest is padding
        self.sources: list[str] = []  # who drafted each new token
        self.report = Report()
        self.error: Exception | None = None  # what ended it, if something went wrong

    @property
    def finished(self) -> bool:
        return self.request.generated >= self.end

    @property
    def output(self) -> list[int]:
        return self.request.output[: self.end]

    def append(self, token: int) -> None:
        """Emit `token`, or padding once the sequence is finished."""
        was_finished = self.finished
        self.request.tokens.append(self.stopping.pad if was_finished else token)
        self.sources.append(TARGET)
        if not was_finished and (token in self.stopping.eos or self._meets_criteria()):
            self.stop(self.request.generated)

    def rewind(self, length: int) -> None:
        """Take back all new tokens but the first `length`, and an ending that came after those."""
        request = self.request
        del request.tokens[request.prompt_length + length :]
        del request.tops[length:], self.sources[length:]
        if self.end > length:
            self.end = request.budget

    def fail(self, error: Exception) -> None:
        """End it here with `error`, unless it has ended already."""
        if not self.finished:
            self.error = error
            self.stop(self.request.generated)

    def stop(self, length: int) -> None:
        """End it after `length` new tokens. Whatever it wrote beyond those is thrown away."""
        self.end = min(self.end, length)

    def _meets_criteria(self) -> bool:
        criteria = self.stopping.criteria
        return criteria is not None and bool(criteria(self.sampler.ids(), None).item())
