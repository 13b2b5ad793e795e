"""Making traces: from a model's greedy outputs, or from logged responses."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

from transformers import GenerationConfig

from hf_hybrid_spec.data.batches import EncodedPrompt
from hf_hybrid_spec.data.prompts import Prompt
from hf_hybrid_spec.data.traces import Trace, top_columns
from hf_hybrid_spec.generator.generator import HybridCandidateGenerator
from hf_hybrid_spec.hf.batch import Output, run_batch
from hf_hybrid_spec.hf.jobs import JobMaker
from hf_hybrid_spec.session.job import Job


def from_log(prompt: Prompt, model: str, tokenizer: Any, cap: int | None) -> Trace:
    """A logged response as a trace. It lacks the likeliest tokens, which only the model knows."""
    text = prompt.response_text(tokenizer)
    output = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if tokenizer.eos_token_id is not None:
        output = [*output, tokenizer.eos_token_id]
    ids, budget = prompt.encode(tokenizer), max(prompt.budget(None), len(output))
    if not (ids and output):
        raise ValueError(f"{prompt.origin}: the prompt or the response has no tokens.")
    return Trace(prompt.id, prompt.workload, model, budget, ids, output, [], []).shortened(cap)


class TraceRecorder:
    """A model's greedy outputs as traces under the model's `name`."""

    def __init__(self, model: Any, name: str, rows: int) -> None:
        self._name, self._rows = name, rows
        self._maker = JobMaker(model, HybridCandidateGenerator(), GenerationConfig(do_sample=False))

    def __call__(self, prompts: Iterable[EncodedPrompt]) -> Iterator[list[Trace]]:
        """Traces in the prompts' order. The first prompt that fails ends the work."""
        for outputs in run_batch(self._maker, prompts, self._job, self._rows):
            sound = takewhile(lambda output: output.error is None, outputs)
            yield [self._trace(output) for output in sound]
            for output in outputs:
                if output.error is not None:
                    raise output.error

    def _job(self, prompt: EncodedPrompt) -> Job:
        return self._maker(prompt.ids, prompt.budget)

    def _trace(self, output: Output) -> Trace:
        prompt, ids, budget = output.key
        tops = top_columns(output.tops, len(output.tokens))
        return Trace(prompt.id, prompt.workload, self._name, budget, ids, output.tokens, *tops)
