"""The model card's table: how well suffix drafts that reach 6 accepted tokens are found."""

import argparse
from pathlib import Path

from hf_hybrid_spec import PayoffPredictor
from hf_hybrid_spec.cli.train import by_model
from hf_hybrid_spec.data.traces import Trace, read_traces
from hf_hybrid_spec.policy.estimation.network import PayoffNetwork
from hf_hybrid_spec.policy.estimation.predictor import parts_of
from hf_hybrid_spec.training.evaluate import Quality, held_out_chains, held_out_examples
from hf_hybrid_spec.training.fit import fit_chains
from hf_hybrid_spec.training.replay import Examples, warmed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="wrote the test traces, and unnamed ones")
    for flag, about in {
        "--train": "the traces that the default predictor was trained on",
        "--test": "other prompts' traces",
        "--other-size": "traces of a model that wrote none of --train",
    }.items():
        parser.add_argument(flag, type=Path, nargs="+", required=True, help=about)
    arguments = parser.parse_args()
    corpora = by_model(read_traces(arguments.train), arguments.model)
    model_traces, shapes = next(c for c in corpora if c[0][0].model in ("", arguments.model))
    history, test = warmed(model_traces), list(read_traces(arguments.test))
    default = parts_of(PayoffPredictor.default()).chain

    def report(name: str, network: PayoffNetwork, traces: list[Trace]) -> Examples:
        chains = held_out_chains([(trace, history, shapes) for trace in traces])
        examples = held_out_examples(network, chains)
        show(name, network, examples)
        return examples

    print("| | drafts | reach 6 | precision | recall | ranking | score's ranking |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    workloads = {t.workload: [u for u in test if u.workload == t.workload] for t in test}
    parts = [report(name, default, traces) for name, traces in workloads.items()]
    show("all", default, Examples.join(parts))
    report("model size left out", default, list(read_traces(arguments.other_size)))
    again = held_out_chains([(trace, warmed([trace]), shapes) for trace in test])
    show("a prompt sent again", default, held_out_examples(default, again))
    for name, traces in workloads.items():
        rest = [([t for t in corpus if t.workload != name], s) for corpus, s in corpora]
        report(f"{name} left out", fit_chains(rest), traces)


def show(name: str, network: PayoffNetwork, examples: Examples) -> None:
    quality, cells = Quality.of(network, examples), [name, str(len(examples.labels))]
    ours, score = quality.figures(), Quality.of(None, examples).figures()
    for share in quality.reached.mean(), ours["precision"], ours["recall"]:
        cells.append("-" if share is None else f"{share:.1%}")
    cells += [
        "-" if figures["ranking"] is None else f"{figures['ranking']:.3f}"
        for figures in (ours, score)
    ]
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
