"""The command line's arguments. Heavy imports wait until a command runs, so --help is quick."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_hybrid_spec.bulk.settings import checked_temperature

DEMO_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEY_VARIABLE = "HF_HYBRID_SPEC_API_KEY"
MAX_SAMPLES = 10_000


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def samples(text: str) -> int:
    if positive(text) > MAX_SAMPLES:
        raise argparse.ArgumentTypeError(f"expected at most {MAX_SAMPLES:,}, not {text}")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"expected a whole number below 2^64, not {text!r}")
    return int(text)


def encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(
            f"expected an encoding such as cp1252, latin-1 or shift_jis, not {text!r}"
        ) from None
    return text


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)


def temperature(text: str) -> float:
    try:
        return checked_temperature(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def rate(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number between 0 and 1, not {text!r}")
    return float(text)


def share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 0 and less than 1, not {text!r}")
    return float(text)


def curve(text: str) -> dict[int, float]:
    try:
        pairs = (pair.split(":") for pair in text.split(","))
        return {int(tokens): float(seconds) for tokens, seconds in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected TOKENS:SECONDS pairs such as 1:0.07,12:0.1,64:0.35, not {text!r}"
        ) from None


def adapter(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if not (name and folder):
        raise argparse.ArgumentTypeError(f"expected NAME=FOLDER, not {text!r}")
    return name, folder


_FILES = {"type": Path, "nargs": "+", "metavar": "FILE"}
_FLAGS: dict[str, dict[str, Any]] = {
    "model": {"help": "Hub id or folder of the target model, or of an adapter for it"},
    "assistant": {"help": 'Hub id or folder of a draft model or another drafter, "auto" or "mtp"'},
    "companion": {"help": 'Hub id or folder of a companion model, or "quantized"'},
    "test": {**_FILES, "help": "other prompts or traces to test on (default: every fourth)"},
    "predictor": {"help": "Hub id or folder of a payoff predictor (default: the built-in one)"},
    "prompts": {**_FILES, "help": "JSON Lines, JSON, CSV, TSV, Parquet, xlsx, or a prompt a line"},
    "logs": {**_FILES, "help": "prompts with their responses, to import without running a model"},
    "field": {"metavar": "NAME", "help": "the field or column that holds the prompt"},
    "template": {"metavar": "TEXT", "help": 'the prompt, with columns in braces: "Sum up: {body}"'},
    "system": {"metavar": "TEXT", "help": "a system message; it may name columns in braces too"},
    "id-field": {"metavar": "NAME", "help": "the field or column that holds a row's id"},
    "encoding": {"type": encoding, "metavar": "NAME", "help": "of the files, if it is not Unicode"},
    "samples": {"type": samples, "metavar": "N", "help": "write N sampled answers for each row"},
    "logprobs": {
        "action": "store_true",
        "default": None,
        "help": "add each answer's token ids and their log-probabilities",
    },
    "seed": {"type": seed, "metavar": "N", "help": "makes sampled answers repeat"},
    "response-field": {"metavar": "NAME", "help": "the one that holds a log's response"},
    "held-out": {"type": share, "default": 0.2, "help": "share of prompts to evaluate on: 0.2"},
    "from-scratch": {"action": "store_true", "help": "do not start from the default predictor"},
    "traces": {**_FILES, "help": "traces, as `record` writes them"},
    "history": {**_FILES, "help": "earlier outputs to draft from: a saved History, or traces"},
    "prediction": {
        "type": Path,
        "action": "append",
        "metavar": "FILE",
        "help": "text that the answer may copy, such as the file to edit; may be repeated",
    },
    "state-dir": {"metavar": "FOLDER", "help": "keeps what is learned, and text, for the next run"},
    "host": {"default": "127.0.0.1", "help": "default: %(default)s, this machine only"},
    "port": {"type": port, "default": 8000, "help": "default: %(default)s"},
    "parallel": {
        "type": positive,
        "metavar": "N",
        "help": "the most answers in a pass (default: 8 on a CPU, and 64 elsewhere)",
    },
    "api-key": {"metavar": "KEY", "help": f"that clients must send (default: ${KEY_VARIABLE})"},
    "allow-media": {
        "action": "extend",
        "nargs": "+",
        "default": [],
        "metavar": "HOST_OR_FOLDER",
        "help": "where requests may name media to fetch or read (default: data URLs only)",
    },
    "served-model-name": {"metavar": "NAME", "help": "what requests call it (default: --model)"},
    "adapter": {
        "type": adapter,
        "action": "extend",
        "nargs": "+",
        "default": [],
        "metavar": "NAME=FOLDER",
        "help": "a PEFT adapter, for requests whose `model` is NAME",
    },
    "schema": {"type": Path, "metavar": "FILE", "help": "a JSON schema that answers must match"},
    "output": {"type": Path},
    "limit": {"type": positive, "metavar": "N", "help": "only the first N rows of each file"},
    "max-new-tokens": {"type": positive, "metavar": "N", "help": "the most tokens in an answer"},
    "batch-size": {"type": positive, "metavar": "N", "help": "default: %(default)s"},
    "temperature": {"type": temperature, "default": 0.0, "help": "default: 0, which is greedy"},
    "methods": {"nargs": "+", "metavar": "NAME", "help": "default: all that apply"},
    "cost": {"type": curve, "help": "a fixed cost curve, such as 1:0.07,12:0.1,64:0.35"},
    "workers": {"type": positive, "metavar": "N", "help": "run on this many Ray actors"},
    "ray-address": {"metavar": "ADDRESS", "help": "a cluster to join (default: start a local Ray)"},
    "epochs": {"type": positive, "default": 6, "metavar": "N", "help": "default: %(default)s"},
    "learning-rate": {"type": rate, "default": 1e-3, "help": "default: %(default)s"},
    "draft-vocab-size": {
        "type": positive,
        "default": 32000,
        "metavar": "N",
        "help": "default: %(default)s",
    },
    "dtype": {
        "choices": ("float32", "bfloat16", "float16"),
        "help": "default: the model's own, but float32 on a CPU if our decoder cannot run it",
    },
    "device": {"help": "default: an accelerator if there is one"},
}


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="hf-hybrid-spec", description="Faster Transformers generate(), with the same output."
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, flags: str, **changes: dict[str, Any]) -> Any:
        """Add a command with these `flags`, of which those that end in ! are required.

        `changes` holds, by flag, the options in which this command differs from `_FLAGS`.
        """
        sub = commands.add_parser(name, help=summary, description=summary)
        for flag in flags.split():
            key = flag.removesuffix("!")
            options = _FLAGS[key] | changes.get(key.replace("-", "_"), {})
            sub.add_argument(f"--{key}", required=flag != key, **options)
        return sub

    own_forward = {"help": "default: float32 on a CPU, and the model's own elsewhere"}
    running = "assistant companion predictor max-new-tokens dtype device"
    command(
        "demo",
        "Run a few prompts plainly and with the generator, and compare.",
        f"model {running}",
        model={"default": DEMO_MODEL, "help": "default: %(default)s"},
        dtype=own_forward,
    )
    command(
        "generate",
        "Stream the answer to one prompt, or work through a file of --prompts.",
        "model! prompts field template system id-field encoding output limit batch-size workers "
        "ray-address history temperature samples seed logprobs prediction schema state-dir "
        + running,
        temperature={"default": None, "help": "default: 0, which is greedy; 1 with --samples"},
        batch_size={"default": 8},
        history={"nargs": None},
        output={"help": "a JSON Lines file to write or resume"},
    ).add_argument("prompt", nargs="?")
    command(
        "serve",
        "Serve a model to the clients of OpenAI and Anthropic.",
        "model! served-model-name adapter host port parallel api-key allow-media history state-dir "
        "assistant companion predictor dtype device",
        history={"nargs": None},
    )
    command(
        "bench",
        "Compare decoding methods on your model and prompts, or replay --traces under a --cost.",
        "model! prompts field encoding traces history methods limit batch-size temperature cost "
        f"output {running}",
        batch_size={"default": 1},
        output={"help": "a JSON file to write or resume (default when timing: bench.json)"},
        dtype=own_forward,
    )
    command(
        "record",
        "Record a model's greedy outputs as traces, or import them from logs.",
        "model! prompts logs field response-field encoding output! limit batch-size workers "
        "ray-address max-new-tokens dtype device",
        batch_size={"default": 8},
        output={"help": "a JSON Lines file to write or resume"},
    )
    command(
        "train",
        "Fit a payoff predictor to traces, and compare it with the default.",
        "traces! output! model held-out cost from-scratch",
        model={"help": "the model of any traces that name none, or one that has moved"},
        cost={"default": "1:1,12:1.3,64:4.5", "help": "for simulated speed; default: %(default)s"},
        output={"help": "a folder for the predictor"},
    )
    command(
        "calibrate",
        "Profile a companion, and report how much it tells about the target's acceptance.",
        "model! assistant! companion! prompts field encoding traces test output! limit "
        "batch-size temperature predictor max-new-tokens dtype device",
        batch_size={"default": 8},
        output={"help": "a folder for a generator with the table, and the heat map"},
        dtype=own_forward,
    )
    command(
        "train-eagle3",
        "Train an EAGLE-3 head for a model on its traces.",
        "model! traces! output! epochs batch-size learning-rate draft-vocab-size dtype device",
        batch_size={"default": 2, "help": "traces in a step, for each process: %(default)s"},
        output={"help": "a folder for the head, or one with unfinished training to resume"},
        device={"choices": ("cpu",), "help": "default: what accelerate chooses"},
        dtype=own_forward,
    )
    return root


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        module = f"{__package__}.{arguments.command.replace('-', '_')}"
        return importlib.import_module(module).run(arguments)
    except (ValueError, OSError) as error:
        print(f"hf-hybrid-spec: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nhf-hybrid-spec: interrupted", file=sys.stderr)
        return 130
