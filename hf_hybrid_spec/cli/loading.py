"""Loading what the shared flags name. Whatever can be checked is, before any weights are read."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from hf_hybrid_spec.backends.cpu.loading import load_decoder_only
from hf_hybrid_spec.bulk.workers import Workers
from hf_hybrid_spec.cli.history import HistoryFiles
from hf_hybrid_spec.data.batches import EncodedPrompt
from hf_hybrid_spec.data.prompts import Prompt
from hf_hybrid_spec.drafters.auto import AUTO
from hf_hybrid_spec.drafters.companion.quantized import QUANTIZED, quantized
from hf_hybrid_spec.drafters.loading import load_drafter
from hf_hybrid_spec.generator.arguments import resolve_predictor
from hf_hybrid_spec.generator.generator import HybridCandidateGenerator
from hf_hybrid_spec.target.loading import load_config, pick_device, pick_dtype
from hf_hybrid_spec.target.model import position_limit

BUILTIN_PROMPTS = Path(__file__).parents[1] / "bench" / "builtin.jsonl"


def load_model(arguments: Namespace, flag: str = "model") -> Any:
    """The model that `flag` names, or None if it was not given."""
    if (name := getattr(arguments, flag)) is None:
        return None
    if flag == "assistant" and name == AUTO:  # the generator looks for it
        return AUTO
    load = load_decoder_only if flag == "model" else load_drafter
    return load(name, f"--{flag}", arguments.dtype, arguments.device)


def for_own_forward(arguments: Namespace) -> Namespace:
    """The flags of a command that also runs models by their own forward: float32 on a CPU."""
    dtype = pick_dtype(arguments.dtype, str(pick_device(arguments.device)))
    return Namespace(**vars(arguments) | {"dtype": dtype})


def load_generator(
    arguments: Namespace, tokenizer: Any, saved: Path | None = None
) -> HybridCandidateGenerator:
    options = {"tokenizer": tokenizer, "state_dir": getattr(arguments, "state_dir", None)}
    if getattr(arguments, "history", None) is not None:
        options["history"] = HistoryFiles.read([Path(arguments.history)]).history(tokenizer)
    if arguments.predictor is not None:
        options["predictor"] = resolve_predictor(arguments.predictor)
    options["assistant_model"] = load_model(arguments, "assistant")
    options["companion_model"] = load_companion(arguments, options["assistant_model"])
    if saved is None:
        return HybridCandidateGenerator(**options)
    return HybridCandidateGenerator.from_pretrained(saved, **options)


def check_companion(arguments: Namespace) -> None:
    if arguments.companion is not None and arguments.assistant is None:
        raise ValueError("--companion judges the tokens of a draft model, so give --assistant too.")


def load_companion(arguments: Namespace, assistant: Any) -> Any:
    check_companion(arguments)
    if arguments.companion == QUANTIZED:
        return QUANTIZED if assistant == AUTO else quantized(assistant)  # the first is refused
    return load_model(arguments, "companion")


def workers_of(arguments: Namespace) -> Workers:
    if arguments.ray_address and arguments.device:
        device = arguments.device  # a cluster may have a device that this machine lacks
    else:
        device = str(pick_device(arguments.device))
    if arguments.workers and not device.startswith(("cpu", "cuda")):
        raise ValueError(f"--workers runs on cpu or cuda, not {device}; choose one with --device.")
    if arguments.workers and ":" in (arguments.device or ""):
        raise ValueError("Ray gives each of the --workers a GPU, so --device takes no number.")
    return Workers(arguments.workers, arguments.ray_address, device)


def portable(arguments: Namespace) -> Namespace:
    """The same flags for a process in another folder."""
    flags = vars(arguments).copy()
    for flag in "model", "assistant", "companion", "predictor", "history":
        if flags.get(flag) not in (None, QUANTIZED, AUTO) and Path(flags[flag]).exists():
            flags[flag] = str(Path(flags[flag]).resolve())
    if flags.get("state_dir"):
        flags["state_dir"] = str(Path(flags["state_dir"]).expanduser().absolute())
    flags["prompts"] = [path.absolute() for path in arguments.prompts]
    return Namespace(**flags)


def encode(arguments: Namespace, prompts: list[Prompt], tokenizer: Any) -> list[EncodedPrompt]:
    limit = position_limit(load_config(arguments.model))
    return [
        EncodedPrompt.of(prompt, tokenizer, arguments.max_new_tokens, limit) for prompt in prompts
    ]
