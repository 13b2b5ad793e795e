"""Our own time in a pass, and the history's memory, as the context and the history grow.

Drafting is timed by replay, with traces shuffled and repeated to fill the context and the history.
The rest of a pass is timed around a one-layer random model, whose forward time is subtracted.
"""

import argparse
import random
import tracemalloc
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from hf_hybrid_spec import History, HybridCandidateGenerator
from hf_hybrid_spec.data.traces import Trace, read_traces
from hf_hybrid_spec.policy.context import PolicyConfig, PolicyContext, TargetInfo
from hf_hybrid_spec.policy.draft import Draft
from hf_hybrid_spec.policy.scheduling.cost import FixedCost
from hf_hybrid_spec.policy.scheduling.goodput import Goodput
from hf_hybrid_spec.policy.sources.history import store_of
from hf_hybrid_spec.policy.sources.recycled import MAX_ENTRIES
from hf_hybrid_spec.policy.sources.suffix_index import SuffixIndex
from hf_hybrid_spec.training.replay import Recording, copy_of, warmed

NODES, FLAT, VOCAB = 32, {1: 1.0}, 49152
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


def drafting_seconds(trace: Trace, history: History) -> list[float]:
    recording = Recording(trace, copy_of(history))
    context = PolicyContext(TargetInfo(FixedCost(FLAT)), PolicyConfig(max_draft_tokens=NODES))
    policy, seconds = Goodput(context), []
    policy.add(recording.request)
    outcome = recording.verify(Draft())
    while recording.ahead:
        start = perf_counter()
        policy.observe({0: outcome})
        draft = policy.propose({0: recording.max_depth})[0]
        seconds += [perf_counter() - start] * (len(draft) == NODES)
        outcome = recording.verify(draft)
    return seconds


def verifying_seconds(prompt: list[int]) -> list[float]:
    """Masks, the top tokens of every node, the walk and the cache's moves."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=VOCAB, num_hidden_layers=1, max_position_embeddings=2**16, **sizes
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    generator = HybridCandidateGenerator(cost=FLAT, max_draft_tokens=NODES)
    marks, seconds = list[tuple[float, float]](), list[float]()

    def before(*_: Any) -> None:
        assert generator.last_stats is not None
        stats = generator.last_stats
        marks.append((perf_counter(), stats.seconds["draft"]))
        if stats.pass_widths[-1:] == [NODES + 1]:
            (ended, drafted), (now, drafted_now) = marks[-2:]
            seconds.append(now - ended - (drafted_now - drafted))

    model.register_forward_pre_hook(before)
    model.register_forward_hook(lambda *_: marks.append((perf_counter(), marks[-1][1])))
    options = {"max_new_tokens": 400, "eos_token_id": VOCAB, "pad_token_id": VOCAB}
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
        drafting = 1000 * median(s for trace in long for s in drafting_seconds(trace, history))
        rest = 1000 * median(verifying_seconds(long[0].prompt_ids))
        print(f"| {context:,} | {tokens:,} | {drafting:.2f} | {rest:.2f} | {drafting + rest:.2f} |")

    for name, prompt in {"text": padded([], warm, 30_000), "one token": [7] * 30_000}.items():
        start = perf_counter()
        SuffixIndex().extended(prompt)
        print(f"Indexing 30,000 tokens of {name}: {perf_counter() - start:.3f} s")

    filling = texts(warm, 1_000_000)
    tracemalloc.start()
    history = History()
    history.warm(filling)
    store_of(
        history
    ).recycled.update(  # the worst case: no two entries share their likeliest tokens
        ((300 + n, 1, 1), {rng.randrange(VOCAB): rng.random() for _ in range(8)})
        for n in range(MAX_ENTRIES)
    )
    held, peak = (size / 1e6 for size in tracemalloc.get_traced_memory())
    print(f"A full history of {len(history):,} tokens: {held:.0f} MB, at most {peak:.0f} MB")


if __name__ == "__main__":
    main()
