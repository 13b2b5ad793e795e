"""Tokens a pass with 16 drafted nodes: an EAGLE-3 head alone, and a tree of counted bigrams.

The head runs for real on the test traces' prompts. The bigram trees are replayed on the outputs
that this gives. They are counted on the head's training traces, in two ways.
"""

import argparse
import heapq
from collections import Counter, defaultdict
from functools import cache
from itertools import islice, pairwise
from pathlib import Path

from transformers import AutoModelForCausalLM

from hf_hybrid_spec import ModelCandidateGenerator
from hf_hybrid_spec.data.traces import read_traces
from hf_hybrid_spec.policy.draft import Draft
from hf_hybrid_spec.target.model import left_padded

NODES = 16


class Bigrams:
    """Witten-Bell smoothing over the unigrams, so that a rare token still fills its tree."""

    def __init__(self, texts: list[list[int]]) -> None:
        self._after: dict[int, Counter[int]] = defaultdict(Counter)
        for text in texts:
            for token, following in pairwise(text):
                self._after[token][following] += 1
        counts = Counter(token for text in texts for token in text)
        self._alone = {token: count / counts.total() for token, count in counts.items()}
        self._common = [token for token, _ in counts.most_common(NODES)]
        self.tree = cache(self._tree)

    def _tree(self, root: int) -> Draft:
        heap: list[tuple[float, tuple[int, ...]]] = [(-1.0, ())]
        paths: list[tuple[int, ...]] = []
        while len(paths) <= NODES:
            chance, path = heapq.heappop(heap)
            paths.append(path)
            seen = self._after[path[-1] if path else root]
            kinds = len(seen) or 1
            for token in {*seen, *self._common}:
                step = (seen[token] + kinds * self._alone[token]) / (seen.total() + kinds)
                heapq.heappush(heap, (chance * step, (*path, token)))
        return Draft.tree(paths[1:])

    def passes(self, output: list[int]) -> int:
        done = passes = 1
        while done < len(output):
            done += 1 + len(self.tree(output[done - 1]).follow(output[done:]))
            passes += 1
        return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in "--model", "--assistant":
        parser.add_argument(flag, required=True)
    for flag in "--train", "--test":
        parser.add_argument(flag, type=Path, nargs="+", required=True)
    for flag, default in {"--limit": 6, "--max-new-tokens": 128}.items():
        parser.add_argument(flag, type=int, default=default)
    arguments = parser.parse_args()
    train = list(read_traces(arguments.train))
    peers = {
        "bigrams of outputs": Bigrams([t.output_ids for t in train]),
        "bigrams of prompts and outputs": Bigrams([t.prompt_ids + t.output_ids for t in train]),
    }
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    generator = ModelCandidateGenerator(arguments.assistant, cost={1: 1}, max_draft_tokens=NODES)
    tokens, passes = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for path in arguments.test:
        for trace in islice(read_traces([path]), arguments.limit):
            inputs = left_padded([trace.prompt_ids], model.device)
            options = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
            ids = model.generate(**inputs, **options, candidate_generator=generator)
            output, stats = ids[0, len(trace.prompt_ids) :].tolist(), generator.last_stats
            assert stats is not None
            for group in trace.workload, "all":
                tokens[group] += len(output)
                passes["head"][group] += stats.target_passes
                for name, peer in peers.items():
                    passes[name][group] += peer.passes(output)
    for name, counts in passes.items():
        print(name, *(f"{group} {count / counts[group]:.3f}" for group, count in tokens.items()))


if __name__ == "__main__":
    main()
