"""The time and memory of `hf-hybrid-spec train` on 100,000 and 1,000,000 output tokens.

The given traces are repeated, with each copy's token ids shifted so that it is new text.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

from hf_hybrid_spec.data.traces import Trace, read_traces


def shifted(traces: list[Trace], tokens: int) -> Iterator[Trace]:
    vocab = 1 + max(max(trace.prompt_ids + trace.output_ids) for trace in traces)
    for shift in count():
        for trace in traces:
            rows = trace.prompt_ids, trace.output_ids, *trace.top_ids
            prompt, output, *tops = ([(t + 997 * shift) % vocab for t in row] for row in rows)
            yield replace(trace, prompt_ids=prompt, output_ids=output, top_ids=tops)
            if (tokens := tokens - len(output)) <= 0:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--traces", type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    traces = list(read_traces(arguments.traces))
    for tokens in 100_000, 1_000_000:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "traces.jsonl")
            with path.open("w") as file:
                file.writelines(trace.to_line() for trace in shifted(traces, tokens))
            flags = "--model", arguments.model, "--traces", path, "--output", Path(folder, "out")
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "hf_hybrid_spec", "train", *flags], check=True)
            seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9  # KiB on Linux
        print(f"{tokens:,} tokens: {seconds:.0f} s, {peak:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
