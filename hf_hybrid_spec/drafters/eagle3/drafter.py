"""The EAGLE-3 source: one layer that continues the target's hidden states."""

import time

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.eagle3.attached import AttachedHead
from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.models.kv_cache import RaggedKVCache, compacted
from hf_hybrid_spec.models.masks import first_visible, tree_mask
from hf_hybrid_spec.policy.draft import Draft, Id, Path, TopK

TOP = 10
_MAX_DEPTH = 2**31  # rotary positions have no end


class HeadDrafter(BaseDrafter):
    """A cache row pairs a state with the token after it, and predicts the token after that.

    The cache holds only rows made from the target's real features, up to but not with the last,
    which is the tree's root. A node's state is its parent's output, so a pass reaches one level
    deeper. With a single layer, catching up needs only keys and values, and is nearly free.
    """

    stepwise = True

    def __init__(self, head: AttachedHead, target_vocab_size: int) -> None:
        super().__init__()
        self._head, self._vocab_size = head, target_vocab_size
        self.tap, self.cost = head.tap, head.cost if head.measured else None
        self._passes = 0
        self._rows: list[Id] = []
        self._features: dict[Id, list[Tensor]] = {}  # up to the token before each row's last
        self._roots: dict[Id, tuple[Tensor, int]] = {}  # the state and the token of the last row
        self._outputs: dict[Id, dict[Path, Tensor]] = {}
        self._blank = head.module.fc.weight.new_zeros(0, head.module.config.layer.hidden_size)
        self._store = RaggedKVCache()

    @property
    def passes(self) -> int:
        return self._passes

    def add(self, sequence: Sequence) -> None:
        super().add(sequence)
        layer = self._head.module.config.layer
        empty = self._blank.new_zeros(layer.num_key_value_heads, 0, layer.head_dim)
        self._rows.append(sequence.id)
        self._store.add([[empty, empty]])

    def follow(self, id: Id, hidden: Tensor) -> None:
        self._features.setdefault(id, []).append(hidden)

    def remove(self, id: Id) -> None:
        super().remove(id)
        kept = compacted([row != id for row in self._rows])
        self._rows = [self._rows[index] for index in kept]
        self._store.select(kept)
        for held in self._features, self._roots, self._outputs:
            held.pop(id, None)

    def max_depth(self) -> int:
        return _MAX_DEPTH if self._head.tap.works else 0

    def backlog(self) -> int:
        return 0

    def run(self, drafts: dict[Id, Draft]) -> None:
        with self._head.tuned():
            self._catch_up(list(drafts))
            start, before = time.perf_counter(), self._passes
            while any((level := self._next_level(drafts)).values()):
                self._run(level)
        if self.cost is not None and self._passes > before:
            size = len(drafts) * (1 + max(map(len, drafts.values())))
            self.cost.observe(size, time.perf_counter() - start)

    def top_k(self, scores: Tensor) -> list[TopK]:
        """Shares of the whole vocabulary: a head is often unsure, and much lies outside its top."""
        shares, tokens = scores.float().softmax(1).nan_to_num().topk(min(TOP, scores.shape[1]))
        return list(map(dict, map(zip, tokens.tolist(), shares.tolist())))

    def _catch_up(self, rows: list[Id]) -> None:
        """One pass over every token that was kept since the head last ran, whoever drafted it."""
        feeds = {}
        for row in rows:
            if not (features := self._features.pop(row, None)):
                continue
            states = self._head.module.project(torch.cat(features).to(self._blank))
            tokens = self.sequences[row].request.tokens[-len(states) :]
            if row in self._roots:
                state, token = self._roots[row]
                states, tokens = torch.cat([state[None], states]), [token, *tokens]
            self._roots[row] = states[-1].clone(), tokens[-1]
            self._outputs[row], self.known[row] = {}, {}
            feeds[row] = states[:-1], Draft.chain(tokens[:-1])
        if any(chain for _, chain in feeds.values()):
            chains, _, _, _ = self._write(feeds)
            self._store.keep([list(range(len(chain))) for chain in chains])

    def _next_level(self, drafts: dict[int, Draft]) -> dict[int, list[Path]]:
        return {
            row: [
                path
                for path in dict.fromkeys(draft.paths())
                if path not in self._outputs[row] and (not path or path[:-1] in self._outputs[row])
            ]
            for row, draft in drafts.items()
        }

    def _run(self, level: dict[int, list[Path]]) -> None:
        """Only the new nodes go through the layer. Their ancestors just lend keys and values."""
        module, feeds, places = self._head.module, {}, list[tuple[int, Path]]()
        for row, new in level.items():
            if new:
                state, token = self._roots[row]
                above = {path[:depth]: None for path in new for depth in range(len(path))}
                paths = [*(path for path in above if path not in new), *new]
                states = [self._outputs[row][path[:-1]] if path else state for path in paths]
                feeds[row] = torch.stack(states), Draft.tree(paths[1:]).after([token])
                places += [(row, path) for path in new]
        trees, inputs, keys, values = self._write(feeds)
        counts = [len(level.get(row, ())) for row in self._rows]
        width = max(counts)
        # Each row's last nodes, after as many repeats of its root as it takes to fill the width.
        nodes = [[max(len(tree) - back, 0) for back in range(width, 0, -1)] for tree in trees]
        chosen = torch.arange(len(trees))[:, None], torch.tensor(nodes)
        mask = tree_mask(trees, self._store.lengths, module.config.window, keys.dtype, keys.device)
        outputs = module(
            *(each[chosen] for each in inputs), keys, values, mask[:, 0][chosen][:, None]
        )
        outputs = torch.cat(
            [outputs[self._rows.index(row), width - len(new) :] for row, new in level.items()]
        )
        self._passes += 1
        for (row, path), output in zip(places, outputs, strict=True):
            self._outputs[row][path] = output
        self.note(module.over_target(module.logits(outputs), self._vocab_size), places)

    def _write(
        self, feeds: dict[int, tuple[Tensor, Draft]]
    ) -> tuple[list[Draft], tuple[Tensor, Tensor, Tensor], Tensor, Tensor]:
        """Put keys and values after each row's end. Returns the trees, their inputs, the cache."""
        module, store = self._head.module, self._store
        states, trees = zip(
            *(feeds.get(r, (self._blank, Draft())) for r in self._rows), strict=True
        )
        width = max(map(len, trees))
        ids, depths = (
            torch.tensor([own + [0] * (width - len(own)) for own in rows])
            for rows in ([tree.tokens for tree in trees], [tree.depths() for tree in trees])
        )
        positions = (torch.tensor(store.lengths)[:, None] + depths).to(self._blank.device)
        inputs = pad_sequence(list(states), batch_first=True), self._head.embed(ids), positions
        store.begin(width)
        first = first_visible(store.lengths, module.config.window)
        keys, values = module.keys_and_values(*inputs)
        return list(trees), inputs, store.write(0, keys, first), store.write(1, values, first)
