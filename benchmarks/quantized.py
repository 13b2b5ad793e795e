"""Quantized and fine-tuned models: whole calls, peak memory and the time of a pass. For Linux.

    python benchmarks/quantized.py --folder variants --variants nf4 --prompts workloads/test/*.jsonl

Each variant of the model is saved under --folder, once, and loaded from there as the command line
would. Every method has a process of its own, and they take turns on each prompt, as in headline.py.
A quantized variant races plain decoding of the same weights, and LoRA races the merged model.
"""

import argparse
import json
import re
import statistics
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from contestants import Method, generating, in_process, serving
from headline import OURS, PLAIN, Call, load, race, show
from pass_time import chain, seconds

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.target.loading import load_model

BITSANDBYTES: dict[str, dict[str, Any]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "8-bit": {"load_in_8bit": True},
}
VARIANTS = (*BITSANDBYTES, "qint8", "qint4", "lora")
MERGED, WIDTHS, CONTEXT, ROUNDS = "merged", (1, 2, 4, 8, 32), 200, 9


def saved(model: str, variant: str, parent: Path) -> str:
    if (folder := parent / variant).exists():
        return str(folder)
    if variant in BITSANDBYTES:
        config = transformers.BitsAndBytesConfig(**BITSANDBYTES[variant])
        made = load(model, quantization_config=config, device_map="cpu")
    elif variant in ("lora", MERGED):
        import peft

        torch.manual_seed(0)
        made = peft.get_peft_model(load(model), peft.LoraConfig(r=16, target_modules="all-linear"))
        for name, weight in made.named_parameters():
            if "lora_B" in name:  # a small change, under which the model still writes sense
                weight.data.normal_(std=0.002)
        made = made.merge_and_unload() if variant == MERGED else made
    else:
        from optimum.quanto import QuantizedModelForCausalLM

        made = QuantizedModelForCausalLM.quantize(load(model), weights=variant, exclude="lm_head")
    made.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


def contestants(variant: str, arguments: argparse.Namespace, stack: ExitStack) -> dict[str, Method]:
    def worker(variant_name: str, method: str) -> Method:
        folder = saved(arguments.model, variant_name, arguments.folder)
        script = [__file__, "--worker", folder, method]
        return in_process(script, str(Path(__file__).parents[1]), stack)

    if variant == "lora":
        return {"ours, merged": worker(MERGED, OURS), OURS: worker(variant, OURS)}
    methods = {PLAIN: worker(variant, PLAIN), OURS: worker(variant, OURS)}
    if variant == "nf4":
        for name, _, command in (server.partition("=") for server in arguments.server):
            methods[name] = serving(command, stack)
    return methods


def answer_requests(folder: str, method: str) -> None:
    """An answer's `memory` is the process's peak since the model was loaded, in GB."""
    model = load_model(folder, "the variant", "auto", "cpu")
    generator = HybridCandidateGenerator() if method == OURS else None
    run = generating(model, False, **{"candidate_generator": generator} if generator else {})
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    for line in sys.stdin:
        tokens, stats = run(*json.loads(line)).tokens, generator and generator.last_stats
        assert stats is None or stats.runner == "fused", stats.advice
        (peak,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
        answer = tokens, stats and stats.seconds["prefill"], int(peak) * 1024 / 1e9
        print(json.dumps(answer), flush=True)


def time_passes(arguments: argparse.Namespace) -> None:
    """Each round runs every pass, so that a slow spell of the machine affects all alike."""
    folders = {name: saved(arguments.model, name, arguments.folder) for name in arguments.variants}
    work = {}
    for name, folder in ({"16 bits": arguments.model} | folders).items():
        decoder = FusedDecoder.of(load_model(folder, "the variant", "auto", "cpu"))
        assert isinstance(decoder, FusedDecoder), decoder
        decoder.forward([chain(cache := decoder.new_cache(), CONTEXT, CONTEXT)])
        cache.keep(range(CONTEXT))
        work[name] = [partial(decoder.forward, [chain(cache, width)]) for width in WIDTHS]
    # The first pass after another model's is up to twice as slow, so it is run once more.
    rounds = [
        {name: [*map(seconds, passes[:1] + passes)][1:] for name, passes in work.items()}
        for _ in range(ROUNDS)
    ]
    print("\n| ms for a pass of |", " | ".join(map(str, WIDTHS)), "|")
    print("|---" + "|---:" * len(WIDTHS) + "|")
    for name in work:
        medians = map(statistics.median, zip(*(times[name] for times in rounds), strict=True))
        print(f"| {name} |", " | ".join(f"{1000 * median:.0f}" for median in medians), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--folder", type=Path, required=True, help="where this model's variants are kept")
    add("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    add("--prompts", type=Path, nargs="+", help="without them, it times single passes")
    add("--limit", type=int, default=1, help="prompts of each file")
    add("--max-new-tokens", type=int, default=96)
    add("--server", action="append", default=[], metavar="NAME=COMMAND", help="to race nf4")
    arguments = parser.parse_args()
    if not arguments.prompts:
        return time_passes(arguments)
    for variant in arguments.variants:
        calls = race(arguments, partial(contestants, variant))
        peaks = {name: method_calls[-1].answer.memory for name, method_calls in calls.items()}
        shown = {name: f"{peak:.2f}" if peak else "" for name, peak in peaks.items()}
        show(variant, calls, Call.pace, {"": "peak GB"} | shown)
        for name, method_calls in calls.items():
            tokens = sum(len(call.answer.tokens) for call in method_calls)
            whole = sum(call.seconds for call in method_calls)
            prefill = sum(call.answer.prefill or 0 for call in method_calls)
            part = f", {prefill:.0f} s of them for prompts" if prefill else ""
            print(f"{name}: {tokens} tokens in {whole:.0f} s{part}.", flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    if sys.argv[1:2] == ["--worker"]:
        answer_requests(*sys.argv[2:])
    else:
        main()
