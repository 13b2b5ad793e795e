"""Our own time in a pass, and the history's memory, as the context and the history grow.

Drafting is timed by replay, with traces shuffled and repeated to fill the context and the history.
The rest of a pass is timed around a one-layer random model, whose forward time is subtracted.
"""

import argparse
import random
import tracemalloc
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from hf_hybrid_spec import History, HybridCandidateGenerator
from hf_hybrid_spec.data.traces import Trace, read_traces
from hf_hybrid_spec.policy.context import PolicyConfig, PolicyContext, TargetInfo
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.draft import ROOT, Draft, Outcome
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.goodput import Goodput
from hf_hybrid_spec.policy.sources.history import store_of
from hf_hybrid_spec.policy.sources.recycled import MAX_ENTRIES
from hf_hybrid_spec.policy.sources.suffix_index import SuffixIndex
from hf_hybrid_spec.target.patches import CALL, patched
from hf_hybrid_spec.training.replay import Recording, copy_of, warmed

NODES, FLAT, VOCAB = 32, {1: 1.0}, 49152
STEEP = {1: 1.0, 2: 2.0}  # under which no draft pays
rng = random.Random(0)


def texts(traces: list[Trace], tokens: int) -> list[list[int]]:
    """Outputs with a token in twenty changed, so that no two are the same."""
    result: list[list[int]] = []
    while tokens > 0:
        ids = rng.choice(traces).output_ids[:tokens]
        result.append([rng.randrange(VOCAB) if rng.random() < 0.05 else token for token in ids])
        tokens -= len(ids) + 1
    return result


def history_of(traces: list[Trace], tokens: int) -> History:
    history = warmed(traces)
    history.warm(texts(traces, tokens - len(history)))
    return history


def padded(prompt: list[int], traces: list[Trace], tokens: int) -> list[int]:
    return [*(token for text in texts(traces, 2 * tokens) for token in text), *prompt][-tokens:]


def drafting_seconds(
    traces: list[Trace], history: History, cost: dict[int, float], nodes: int | None = None
) -> list[float]:
    """For each row of a batch, in the passes that all its rows are in and that draft `nodes`."""
    history = copy_of(history)
    rows = {id: Recording(trace, history, id) for id, trace in enumerate(traces)}
    target = TargetInfo(FixedCost(cost), padding=0.0)
    policy = Goodput(PolicyContext(target, PolicyConfig(max_draft_tokens=NODES)))
    for row in rows.values():
        policy.add(row.request)
    outcomes, seconds = {id: row.verify(Draft()) for id, row in rows.items()}, list[float]()
    while all(row.ahead for row in rows.values()):
        depths = {id: row.max_depth for id, row in rows.items()}
        start = perf_counter()
        policy.observe(outcomes)
        drafts = policy.propose(depths)
        if nodes in (None, len(drafts[0])):
            seconds.append((perf_counter() - start) / len(rows))
        outcomes = {id: row.verify(drafts[id]) for id, row in rows.items()}
    return seconds


def ending_seconds(traces: list[Trace], history: History, rows: int) -> float:
    """For each row of a batch that ends, with the sorting that the next call's search does."""
    requests = [Request(id, [0], 1, history) for id in range(rows)]
    for request in requests:
        request.tokens += texts(traces, 1000)[0]
    start = perf_counter()
    for request in requests:
        request.finish()
    store_of(history).index.sort()
    return (perf_counter() - start) / rows


def verifying_seconds(prompt: list[int]) -> list[float]:
    """Masks, the top tokens of every node, the walk and the cache's moves."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=VOCAB, num_hidden_layers=1, max_position_embeddings=2**16, **sizes
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    generator = HybridCandidateGenerator(cost=FLAT, max_draft_tokens=NODES, fast_linear=False)
    marks, seconds = list[tuple[float, float]](), list[float]()

    def timed(_: None, **inputs: Any) -> Any:
        assert generator.last_stats is not None
        stats = generator.last_stats
        marks.append((perf_counter(), stats.seconds["draft"]))
        if stats.pass_widths[-1:] == [NODES + 1]:
            (ended, drafted), (now, drafted_now) = marks[-2:]
            seconds.append(now - ended - (drafted_now - drafted))
        output = model._call_impl(**inputs)
        marks.append((perf_counter(), marks[-1][1]))
        return output

    options = {"max_new_tokens": 400, "eos_token_id": VOCAB, "pad_token_id": VOCAB}
    with patched([((vars(model), CALL), timed)]):  # a hook would make the call decode plainly
        model.generate(torch.tensor([prompt]), **options, candidate_generator=generator)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--history", "--traces"):
        parser.add_argument(flag, type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    warm, test = list(read_traces(arguments.history)), list(read_traces(arguments.traces))[::3]
    torch.manual_seed(0)

    print("| context | history | drafting, ms | verifying, ms | sum, ms |\n" + "|---:" * 5 + "|")
    for context, tokens in (3_000, 100_000), (30_000, 100_000), (3_000, 1_000_000):
        history = history_of(warm, tokens)
        long = [replace(t, prompt_ids=padded(t.prompt_ids, warm, context)) for t in test]
        drafting = 1000 * median(
            s for trace in long for s in drafting_seconds([trace], history, FLAT, NODES)
        )
        rest = 1000 * median(verifying_seconds(long[0].prompt_ids))
        print(f"| {context:,} | {tokens:,} | {drafting:.2f} | {rest:.2f} | {drafting + rest:.2f} |")

    print("\n| rows | flat cost, ms a row | steep cost, ms a row | ending, ms a row |")
    print("|---:" * 4 + "|")
    lasting = [trace for trace in warm + test if len(trace.output_ids) > 100]
    history.clear()
    history.warm(texts(warm, history.max_tokens))
    for rows in 1, 8, 64:
        batches = [rng.sample(lasting, rows) for _ in range(max(16 // rows, 2))]
        flat, steep = (
            1000 * median(s for batch in batches for s in drafting_seconds(batch, history, cost))
            for cost in (FLAT, STEEP)
        )
        full = copy_of(history)
        ending = 1000 * mean(ending_seconds(warm, full, rows) for _ in range(3072 // rows))
        print(f"| {rows} | {flat:.3f} | {steep:.3f} | {ending:.3f} |")

    for name, prompt in {"text": padded([], warm, 30_000), "one token": [7] * 30_000}.items():
        start = perf_counter()
        SuffixIndex(prompt).sort()
        print(f"Indexing 30,000 tokens of {name}: {perf_counter() - start:.3f} s")

    filling = texts(warm, 1_000_000)
    tracemalloc.start()
    history = History()
    history.warm(filling)
    for n in range(MAX_ENTRIES):
        store_of(history).recycled.update((n, 1, 1), Outcome(Draft(), [], [1], {ROOT: {1: 1.0}}))
    held, peak = (size / 1e6 for size in tracemalloc.get_traced_memory())
    print(f"A full history of {len(history):,} tokens: {held:.0f} MB, at most {peak:.0f} MB")


if __name__ == "__main__":
    main()
