"""Recording a generator's live calls as traces."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from hf_hybrid_spec.data.files import workload_name
from hf_hybrid_spec.data.trace_file import TraceFile
from hf_hybrid_spec.data.traces import Trace, top_columns
from hf_hybrid_spec.generator.generator import (
    HybridCandidateGenerator,
    is_driven_directly,
    setup_of,
)
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.storage.files import PathLike


@contextmanager
def capture_traces(generator: HybridCandidateGenerator, path: PathLike) -> Iterator[None]:
    """Append a trace to `path` for each row that `generator` decodes, in any thread.

    Traces hold the prompts and the outputs. Calls that fall back to plain decoding leave none.
    """
    if not is_driven_directly(generator):
        raise TypeError(
            "`generator` must be a HybridCandidateGenerator that keeps its own `get_candidates` "
            "and `update_candidate_strategy`. For any other, use `hf-hybrid-spec record`."
        )
    file = TraceFile(Path(path))
    numbers = count(len(file.existing) + 1)
    workload = workload_name(file.path)
    file.existing.clear()
    file.append([])  # a path that cannot be written fails here, not after a call

    def listener(model: str, request: Request, length: int) -> None:
        try:
            file.append([_trace(str(next(numbers)), workload, model, request, length)])
        except OSError as error:  # the caller must still get the output
            warnings.warn(f"A trace was not captured: {error}", stacklevel=2)

    setup_of(generator).listeners.append(listener)
    try:
        yield
    finally:
        setup_of(generator).listeners.remove(listener)


def _trace(name: str, workload: str, model: str, request: Request, length: int) -> Trace:
    prompt = request.tokens[: request.prompt_length]
    output = request.output[:length]
    tops = top_columns(request.tops[:length], length)
    return Trace(name, workload, model, request.budget, prompt, output, *tops)
