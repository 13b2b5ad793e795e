"""Running trees in compiled code on a CPU. Each row has its own cache, so nothing is padded."""

import torch
from torch import Tensor

from hf_hybrid_spec.backends.contract import HandBack
from hf_hybrid_spec.backends.cpu.cache import SequenceKV
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.backends.cpu.feed import Feed, chunks
from hf_hybrid_spec.backends.passes import joined
from hf_hybrid_spec.backends.ragged import RaggedHandBack, RaggedRunner
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.policy.draft import Draft, Id
from hf_hybrid_spec.target.kv import KV
from hf_hybrid_spec.target.model import CausalLM, Prefilled


class FusedRunner(RaggedRunner):
    def __init__(
        self, model: CausalLM, decoder: FusedDecoder, keeps_all: bool = False, forgets: bool = True
    ) -> None:
        """With `keeps_all`, a sliding window drops nothing. `forgets` is as in `ModelUse`."""
        self._model, self._decoder = model, decoder
        self._keeps_all, self._forgets = keeps_all, forgets
        self._caches: dict[Id, SequenceKV] = {}
        self._positions: dict[Id, int] = {}  # of each row's next token

    def room(self, id: Id) -> int:
        return self._model.position_limit - self._positions[id]

    def prefill(self, prompts: dict[Id, list[int]], past: dict[Id, KV] | None = None) -> Forward:
        """It runs a chunk at a time, so windows and recurrent layers never hold a whole prompt."""
        past = past or {}
        self.load({id: past.get(id, KV(0, [], 0)) for id in prompts if id not in self._caches})
        for id, prompt in prompts.items():
            self._caches[id].expect(len(prompt))
        spans = [(id, self._positions[id], len(prompt)) for id, prompt in prompts.items()]
        passes = []
        hidden = {id: list[Tensor]() for id in prompts}
        for chunk in chunks(spans):
            feeds = {
                id: self._prompt_feed(id, prompts[id], first, stop) for id, first, stop in chunk
            }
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
        trees = {id: self.feed(id, tree, min(skip, len(tree))) for id, tree in feeds.items()}
        return self._run(trees)

    def feed(self, id: Id, tree: Draft, skip: int, done: int = 0) -> Feed:
        """A tree on top of a row's cache, as the decoder takes it."""
        return Feed(self._caches[id], tree.tokens, tree.parents, self._positions[id], skip, done)

    def commit(self, paths: dict[Id, list[int]]) -> None:
        for id, path in paths.items():
            self._caches[id].keep(path)
            self._positions[id] += len(path)

    def release(self, id: Id) -> None:
        del self._caches[id], self._positions[id]

    def snapshot(self, id: Id) -> KV:
        return self._caches[id].export(self._positions[id])

    def load(self, rows: dict[Id, KV]) -> None:
        for id, kv in rows.items():
            self._caches[id] = self._decoder.new_cache(self._keeps_all)
            self._positions[id] = kv.position
            if kv.length:
                self._caches[id].load(kv)
                kv.tensors.clear()

    def truncate(self, id: Id, count: int) -> None:
        self._caches[id].truncate(self._caches[id].length - count)
        self._positions[id] -= count

    def clear(self) -> None:
        self._caches.clear()

    def hand_back(self, given: Prefilled) -> HandBack:
        """Its windows drop old keys, so a row that runs ahead must start again from its prompt."""
        rows = given.rows if self._forgets else []
        checkpoints = {id: self.snapshot(id).checkpoint() for id in rows}
        return RaggedHandBack(self, given, self._model.dtype, checkpoints)

    def _prompt_feed(self, id: Id, prompt: list[int], first: int, stop: int) -> Feed:
        """Only the prompt's last token needs logits."""
        skip = stop - first - 1 if stop == len(prompt) else stop - first
        feed = self.feed(id, Draft.chain(prompt[first:stop]), skip)
        return feed._replace(last_position=len(prompt) - 1)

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
