"""Running probes on a model, and remembering their verdicts for as long as it stays the same."""

from collections.abc import Callable, Hashable

from hf_hybrid_spec.backends import probe
from hf_hybrid_spec.target.identity import Structure
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.model import CausalLM


class Verdicts:
    """A probe runs on a twin of the `CausalLM`, so its passes are not counted as the call's."""

    def __init__(self, model: CausalLM, structure: Structure, is_batch: bool) -> None:
        self._model, self._structure, self._is_batch = model, structure, is_batch

    def passes(self, trial: probe.Trial, columns: int = 0, name: Hashable = None) -> bool:
        """Whether `trial` gives the logits of plain steps, after about so many `columns`.

        The verdict is filed under `name`, or else under the trial itself.
        """
        model = self._model

        def test() -> bool | None:
            twin = CausalLM(model.module, model.tuning, extra=model.extra)
            twin.is_conditioned = model.is_conditioned
            return probe.probe(twin, trial, self._is_batch, columns)

        return self.remembered((name or trial, self._is_batch, columns), test)

    def holds(self, test: Callable[[CausalLM], bool | None], question: Hashable = None) -> bool:
        """The verdict is filed under `question`, or else under the test itself."""
        module, extra = self._model.module, self._model.extra
        return self.remembered(question or test, lambda: test(CausalLM(module, extra=extra)))

    def remembered(self, question: Hashable, test: Callable[[], bool | None]) -> bool:
        """The answer to `question`. `test` finds it, or gives None if it could not tell."""
        model = self._model
        subject = self._structure.key, model.extra.signature, model.device, model.dtype
        return knowledge_of(model.module).verdict((question, subject), test)
