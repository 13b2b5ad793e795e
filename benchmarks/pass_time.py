"""The time of the fused decoder's passes, beside this machine's limit measured in the same run.

The limit is the larger of two times: one sweep through as many bytes as the matmuls' weights, and
the matmuls at the best float32 rate on large square matrices, which is PyTorch's or our kernel's.
Attention is not counted in it.
A mixture's bytes are those of the experts that so many tokens would wake, choosing independently.
The limit of the 4-bit copy's pass is one sweep through its own bytes.

    python benchmarks/pass_time.py --model HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from hf_hybrid_spec.backends.cpu import quantized
from hf_hybrid_spec.backends.cpu.cache import SequenceKV
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.backends.cpu.feed import Feed
from hf_hybrid_spec.backends.cpu.kernels import gemm
from hf_hybrid_spec.backends.cpu.kernels.structs import OpKind
from hf_hybrid_spec.target.model import sparsity_of

SIDE = 1536  # of the matrices that measure the arithmetic rate


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def chain(cache: SequenceKV, count: int, skip: int = 0) -> Feed:
    return Feed(cache, range(100, 100 + count), range(-1, count - 1), cache.length, skip)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--widths", type=int, nargs="*", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--prefills", type=int, nargs="*", default=[200, 1500])
    parser.add_argument("--context", type=int, default=200, help="cached tokens before each pass")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    decoder = FusedDecoder.of(model)
    if isinstance(decoder, str):
        raise SystemExit(f"The fused decoder steps aside: {decoder}")
    sparsity, ops = sparsity_of(model), decoder.weights.ops()
    # The weights that one token is multiplied by; of a mixture, those of its own experts.
    products = (op for op in ops if op.kind in (OpKind.MATMUL, OpKind.EXPERTS))
    total, head = sum(op.out.width * op.matrix.columns for op in products), ops[-1].matrix.size
    size = total * model.dtype.itemsize
    cache, square = decoder.new_cache(), torch.randn(SIDE, SIDE)
    decoder.forward([chain(cache, args.context, args.context)])
    cache.keep(range(args.context))

    # Each case has a feed, and the number of weights that it multiplies by a token.
    cases = {f"pass of {n}": (chain(cache, n), n * total) for n in args.widths}
    for n in args.prefills:
        cases[f"prefill of {n}"] = chain(decoder.new_cache(), n, n - 1), n * (total - head) + head
    work = {
        "read": partial(torch.dot, *torch.ones(2, size // 8)),
        "matmul": partial(torch.mm, square, square, out=torch.empty_like(square)),
        "our matmul": partial(gemm.linear, square, square, None),
        **{name: partial(decoder.forward, [feed]) for name, (feed, _) in cases.items()},
    }
    decoder.forward([chain(cache, 1)])  # maps the checkpoint's pages
    start, copy = time.perf_counter(), quantized.QuantizedCopy(decoder, range(100, 200))
    making, program = time.perf_counter() - start, copy.program(decoder)
    for n in args.widths:
        work[f"the copy's pass of {n}"] = partial(decoder.run, program, [chain(cache, n)])
    # Every round runs everything, so that a slow spell of the machine affects all figures alike.
    rounds = [{name: seconds(run) for name, run in work.items()} for _ in range(args.rounds)]
    median = {name: statistics.median(times[name] for times in rounds) for name in work}

    rate = 2 * SIDE**3 / min(median["matmul"], median["our matmul"])
    print(f"{args.model}, {args.dtype}, {torch.get_num_threads()} threads, context {args.context}")
    print(f"reads {size / median['read'] / 1e9:.1f} GB/s, computes {rate / 1e9:.0f} GFLOP/s")
    share = copy.nbytes / quantized.bytes_of_original(decoder)
    print(f"its 4-bit copy has {share:.2f} of the bytes, and took {making:.1f} s")
    limits = {
        name: max(median["read"] * sparsity.reads(len(feed.tokens)), 2 * multiplies / rate)
        for name, (feed, multiplies) in cases.items()
    }
    for n in args.widths:
        limits[f"the copy's pass of {n}"] = median["read"] * sparsity.reads(n) * share
    print("| | median ms | best ms | limit ms | median / limit |\n|---|---:|---:|---:|---:|")
    for name, limit in limits.items():
        best = min(times[name] for times in rounds)
        figures = " | ".join(f"{1000 * value:.1f}" for value in (median[name], best, limit))
        print(f"| {name} | {figures} | {median[name] / limit:.2f} |")


if __name__ == "__main__":
    main()
