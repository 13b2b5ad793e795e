"""Today's architectures, as random weights in their published shapes, with scripted answers.

    python benchmarks/families.py make qwen3.5 qwen
    python benchmarks/families.py race qwen --traces traces/test/*.jsonl
    python benchmarks/families.py chat qwen --traces traces/test/{agent,chat}.jsonl --template T

A random model does all of its work, and a logits processor then picks the recorded token. So only
the suffix cache can draft: the 4-bit copy and recycled tokens would guess the random model's text.
"""

import argparse
import re
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from contestants import generating, ours
from headline import OURS, PLAIN, Call, load, show
from safetensors.torch import save_file

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.data.traces import Trace, read_traces

TOKENIZER = "HuggingFaceTB/SmolLM2-360M-Instruct"  # which wrote the traces
SOURCES = ["suffix"]
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5": {  # Qwen3.5-0.8B
        **{"model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584},
        **{"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2},
        **{"linear_num_value_heads": 16, "vocab_size": 248320, "tie_word_embeddings": True},
    },
    "gemma4": {  # Gemma 4 E2B
        **{"model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144},
        **{"num_hidden_layers": 35, "num_attention_heads": 8, "num_key_value_heads": 1},
        **{"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "sliding_window": 512},
        "layer_types": 7 * (4 * ["sliding_attention"] + ["full_attention"]),
        "final_logit_softcapping": 30.0,
    },
    "mixture": {  # Qwen3-30B-A3B, cut to 8 of its 48 layers and a third of its vocabulary
        **{"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768},
        **{"num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 4},
        **{"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "vocab_size": 49152},
        "norm_topk_prob": True,
    },
}


def make(arguments: argparse.Namespace) -> None:
    """The matrices repeat one long run of random numbers, which is much quicker to draw."""
    config = transformers.AutoConfig.for_model(**SHAPES[arguments.shape], eos_token_id=None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    numbers, weights = (0.02 * torch.randn(2**24 + 43)).bfloat16(), {}
    for index, (name, weight) in enumerate(model.state_dict().items()):
        run = numbers.roll(1009 * index) if weight.ndim > 1 else numbers.new_ones(weight.numel())
        if "q_norm" in name and arguments.shape == "gemma4":  # which does not scale its scores
            run /= weight.numel() ** 0.5
        if not (name == "lm_head.weight" and config.tie_word_embeddings):
            run = run.repeat(-(-weight.numel() // len(run)))[: weight.numel()]
            if weight.numel() < len(numbers):
                run = run.clone()
            weights[name] = run.view(weight.shape)
    if arguments.shape == "mixture":  # or attention's average would send all tokens the same way
        weights["model.embed_tokens.weight"] *= 50
    config.save_pretrained(arguments.folder)
    save_file(weights, Path(arguments.folder, "model.safetensors"), {"format": "pt"})


def by_workload(arguments: argparse.Namespace) -> dict[str, list[Trace]]:
    traces = defaultdict(list)
    for trace in read_traces(arguments.traces):
        traces[trace.workload].append(trace)
    return traces


def race(arguments: argparse.Namespace) -> None:
    """Whole calls, by the method of headline.py."""
    checkouts = dict(release.split("=", 1) for release in arguments.release)
    calls = defaultdict[str, list[Call]](list)
    with ExitStack() as stack:
        methods = {PLAIN: generating(load(arguments.folder), sample=False)}
        for name, checkout in (checkouts | {OURS: str(Path(__file__).parents[1])}).items():
            methods[name] = ours(arguments.folder, False, checkout, stack, sources=SOURCES)
        for run in methods.values():
            run(list(range(100, 200)), list(range(300, 308)))
        for workload, traces in by_workload(arguments).items():
            for trace in traces[: arguments.limit]:
                script = trace.output_ids[: arguments.max_new_tokens]
                for name, run in methods.items():
                    start, answer = time.perf_counter(), run(trace.prompt_ids, script)
                    seconds = time.perf_counter() - start
                    assert answer.tokens == script
                    calls[name].append(Call(workload, trace.prompt_ids, answer, seconds))
    totals = {
        name: f"{sum(call.seconds for call in method_calls):.0f}"
        for name, method_calls in calls.items()
    }
    show("whole call", calls, Call.pace, {"": "seconds"} | totals)


def chat(arguments: argparse.Namespace) -> None:
    """The share of each turn's prompt that is reused, with and without a long system prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.chat_template = template = arguments.template.read_text()
    markers = sorted(set(re.findall(r"<[|/]?\w+\|?>", template)))  # each is one token for its model
    tokenizer.add_tokens(markers, special_tokens=True)
    model, traces = load(arguments.folder), by_workload(arguments)
    system = tokenizer.decode(traces["agent"][0].prompt_ids[:1000], skip_special_tokens=True)
    for messages in [{"role": "system", "content": system}], []:
        generator = HybridCandidateGenerator(sources=SOURCES, fast_linear=not arguments.own_forward)
        run, shares = generating(model, False, candidate_generator=generator), []
        for trace in traces["chat"][: arguments.turns]:
            question = tokenizer.decode(trace.prompt_ids).split("user\n")[-1].split("<|im_end|>")[0]
            messages.append({"role": "user", "content": question})
            options = {"add_generation_prompt": True, "enable_thinking": False}
            prompt = tokenizer.apply_chat_template(messages, **options)["input_ids"]
            answer = run(prompt, trace.output_ids[: arguments.max_new_tokens]).tokens
            messages.append({"role": "assistant", "content": tokenizer.decode(answer)})
            assert generator.last_stats is not None
            shares.append(
                f"{generator.last_stats.reused_tokens / len(prompt):.0%} of {len(prompt)}"
            )
        print(f"| from a {messages[0]['role']} message |", " | ".join(shares), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    for action in make, race, chat:
        add = (command := commands.add_parser(action.__name__)).add_argument
        command.set_defaults(action=action)
        if action is make:
            add("shape", choices=SHAPES)
        else:
            add("--traces", type=Path, nargs="+", required=True)
            add("--max-new-tokens", type=int, default=64)
        add("folder", help="of the model")
        if action is race:
            add("--limit", type=int, default=1, help="traces of each workload")
            add("--release", action="append", default=[], metavar="NAME=FOLDER")
        if action is chat:
            add("--template", type=Path, required=True, help="the model's chat_template.jinja")
            add("--turns", type=int, default=5)
            add("--own-forward", action="store_true", help="as on a GPU")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    arguments.action(arguments)


if __name__ == "__main__":
    main()
