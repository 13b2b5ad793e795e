"""`hf-hybrid-spec train-eagle3`."""

import importlib.util
import shutil
from argparse import Namespace
from dataclasses import asdict, fields

from rich.console import Console
from rich.progress import Progress

from hf_hybrid_spec.cli.loading import for_own_forward, load_model
from hf_hybrid_spec.data.traces import read_traces
from hf_hybrid_spec.drafters.eagle3 import checkpoint
from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.storage.files import write_files
from hf_hybrid_spec.target.loading import load_config, weights_digest
from hf_hybrid_spec.target.model import position_limit
from hf_hybrid_spec.training.eagle3.card import card
from hf_hybrid_spec.training.eagle3.checkpoints import Checkpoints
from hf_hybrid_spec.training.eagle3.fit import Recipe, Training
from hf_hybrid_spec.training.eagle3.texts import digest, texts_of

UNFINISHED = "unfinished"


def run(arguments: Namespace) -> int:
    if importlib.util.find_spec("accelerate") is None:
        raise ValueError("Training a head needs accelerate: install the `train` extra.")
    from accelerate import Accelerator

    output = arguments.output
    if output.is_file() or any((output / n).exists() for n in (hub.CONFIG, hub.WEIGHTS, hub.CARD)):
        raise ValueError(f"{output} already holds a head or other files; choose a new --output.")
    config = load_config(arguments.model)
    texts = texts_of(read_traces(arguments.traces), config.vocab_size, position_limit(config))
    if len(texts) < 2:
        raise ValueError("Give at least two traces, so that one can be held apart.")
    recipe = Recipe(*(getattr(arguments, field.name) for field in fields(Recipe)))
    accelerator = Accelerator(cpu=arguments.device == "cpu")
    settings = {"model": arguments.model, "dtype": arguments.dtype, "traces": digest(texts)}
    settings |= {"processes": accelerator.num_processes, **asdict(recipe)}
    settings["weights"] = weights_digest(arguments.model)
    kept = Checkpoints(output / UNFINISHED, settings)
    arguments.device = str(accelerator.device)
    training = Training(accelerator, load_model(for_own_forward(arguments)), texts, recipe, kept)
    console = Console(stderr=True, highlight=False, quiet=not accelerator.is_main_process)
    with Progress(console=console, refresh_per_second=1) as progress:
        task = progress.add_task("training", total=training.steps, completed=training.done)
        for loss in training.run():
            progress.update(task, completed=training.done, description=f"loss {loss:.2f}")
            epoch, rest = divmod(training.done, training.epoch_steps)
            if not rest:
                shares = ", ".join(f"{share:.1%}" for share in training.agreement())
                console.print(f"Epoch {epoch}: agreement on traces held apart, by step: {shares}")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        files = checkpoint.files(training.head.config, training.head.state_dict())
        write_files(output, files | {hub.CARD: card(training, recipe, output.resolve().name)})
        shutil.rmtree(kept.folder)
        print(f"Saved the head and its card to {output}.")
    accelerator.end_training()
    return 0
