"""`hf-hybrid-spec record`."""

from argparse import Namespace

from rich.console import Console
from rich.progress import track

from hf_hybrid_spec.cli.loading import encode, load_model, load_tokenizer
from hf_hybrid_spec.training.files import open_file
from hf_hybrid_spec.training.prompts import read_prompts
from hf_hybrid_spec.training.record import Job, record


def run(arguments: Namespace) -> int:
    prompts = read_prompts(arguments.prompts, arguments.limit)
    if arguments.output.exists():
        raise ValueError(f"{arguments.output} exists; choose another --output, or delete it.")
    tokenizer, model = load_tokenizer(arguments.model), load_model(arguments)
    jobs = [Job(p, *encode(p, model, tokenizer, arguments.max_new_tokens)) for p in prompts]
    traces = record(model, jobs, arguments.batch_size)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with open_file(arguments.output, "x") as file:
        for trace in track(traces, "recording", len(jobs), console=Console(stderr=True)):
            file.write(trace.to_line().encode())
            file.flush()
    print(f"Wrote {len(jobs)} traces to {arguments.output}.")
    return 0
