"""`hf-hybrid-spec train`."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable

from rich.console import Console

from hf_hybrid_spec.cli.loading import load_tokenizer
from hf_hybrid_spec.estimation.predictor import check_destination
from hf_hybrid_spec.integration.vocabulary import shapes_of
from hf_hybrid_spec.training.fit import Corpus, fit_predictor
from hf_hybrid_spec.training.traces import Trace, read_traces


def run(arguments: Namespace) -> int:
    check_destination(arguments.output)
    traces = list(read_traces(arguments.traces))
    tokens = sum(len(trace.output_ids) for trace in traces)
    corpora = by_model(traces, arguments.model)
    with Console(stderr=True).status("replaying and fitting", refresh_per_second=1):
        fit_predictor(corpora).save_pretrained(arguments.output)
    print(f"Trained on {tokens} tokens in {len(traces)} traces; saved to {arguments.output}.")
    return 0


def by_model(traces: Iterable[Trace], unnamed: str | None) -> list[Corpus]:
    groups = defaultdict(list)
    for trace in traces:
        if not (trace.model or unnamed):
            raise ValueError(f"Trace {trace.id} does not name its model; give it with --model.")
        groups[trace.model or str(unnamed)].append(trace)
    return [(groups[name], shapes_of(load_tokenizer(name))) for name in sorted(groups)]
