"""Running trees in compiled code on a CPU. Each row has its own cache, so nothing is padded."""

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cpu.cache import SequenceKV
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.backends.cpu.feed import Feed, chunks
from hf_hybrid_spec.backends.cpu.program import Program
from hf_hybrid_spec.backends.ragged import RaggedRunner, joined
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.policy.draft import Draft, Id
from hf_hybrid_spec.target.caches import KV
from hf_hybrid_spec.target.model import CausalLM


class FusedRunner(RaggedRunner):
    name = "fused"

    def __init__(self, model: CausalLM, decoder: FusedDecoder, keeps_all: bool = False) -> None:
        """With `keeps_all`, a sliding window drops nothing."""
        self._model, self._decoder, self._keeps_all = model, decoder, keeps_all
        self._caches: dict[Id, SequenceKV] = {}
        self._positions: dict[Id, int] = {}

    def room(self, id: Id) -> int:
        return self._model.position_limit - self._positions[id]

    def prefill(self, prompts: dict[Id, list[int]], past: dict[Id, KV] | None = None) -> Forward:
        """A chunk at a time, so that windows and recurrent layers never hold a whole prompt."""
        new = (id for id in prompts if id not in self._caches)
        self.load({id: (past or {}).get(id) or KV(0, [], 0) for id in new})
        spans = [(id, self._positions[id], len(prompt)) for id, prompt in prompts.items()]
        for id, prompt in prompts.items():
            self._caches[id].expect(len(prompt))
        passes, hidden = [], {id: list[Tensor]() for id in prompts}
        for chunk in chunks(spans):
            feeds = {}
            for id, first, stop in chunk:
                chain, length = Draft.chain(prompts[id][first:stop]), len(prompts[id])
                skip = len(chain) - (stop == length)
                feeds[id] = self._feed(id, chain, skip)._replace(reach=length - 1)
            forward = self._run(feeds)
            self.commit({id: list(range(stop - first)) for id, first, stop in chunk})
            for id, states in forward.hidden.items():
                hidden[id].append(states)
            ended = (id for id, _, stop in chunk if stop == len(prompts[id]))
            passes.append(Forward(forward.logits, {id: row for row, id in enumerate(ended)}))
        self._model.passes += 1
        result = joined(passes)
        result.hidden = {id: torch.cat(parts) for id, parts in hidden.items() if parts}
        return result

    def forward(self, feeds: dict[Id, Draft], skip: int = 0) -> Forward:
        self._model.passes += 1
        return self._run(
            {id: self._feed(id, own, min(skip, len(own))) for id, own in feeds.items()}
        )

    def _feed(self, id: Id, tree: Draft, skip: int, done: int = 0) -> Feed:
        return Feed(self._caches[id], tree.tokens, tree.parents, self._positions[id], skip, done)

    def _run(self, feeds: dict[Id, Feed]) -> Forward:
        tap = self._model.tap
        logits, hidden = self._decoder.forward(list(feeds.values()), tap.names if tap else ())
        forward, place = Forward(logits, {}), 0
        for id, feed in feeds.items():
            forward.starts[id] = place - feed.skip
            place += len(feed.tokens) - feed.skip
        if hidden is not None:
            sizes = [len(feed.tokens) for feed in feeds.values()]
            forward.hidden = dict(zip(feeds, hidden.split(sizes), strict=True))
        return forward

    def run_copy(self, program: Program, trees: dict[Id, tuple[Draft, int]]) -> Tensor:
        """The logits of the 4-bit copy's `program`, for each tree's nodes from the given one on.

        The nodes before that one are those of the row's last such pass.
        """
        feeds = [self._feed(id, tree, done, done) for id, (tree, done) in trees.items()]
        return self._decoder.run(program, feeds)[0]

    def commit(self, paths: dict[Id, list[int]]) -> None:
        for id, path in paths.items():
            self._caches[id].keep(path)
            self._positions[id] += len(path)

    def release(self, id: Id) -> None:
        del self._caches[id], self._positions[id]

    def load(self, rows: dict[Id, KV]) -> None:
        for id, kv in rows.items():
            self._caches[id] = self._decoder.new_cache(self._keeps_all)
            self._positions[id] = kv.position
            if kv.length:
                self._caches[id].load(kv)
                kv.tensors.clear()

    def export(self, id: Id) -> KV:
        return self._caches[id].export(self._positions[id])

    def truncate(self, id: Id, count: int) -> None:
        self._caches[id].truncate(self._caches[id].length - count)
        self._positions[id] -= count

    def clear(self) -> None:
        self._caches.clear()
