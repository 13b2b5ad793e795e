"""The EAGLE-3 source: one layer that continues the target's hidden states."""

import torch
from torch import Tensor

from hf_hybrid_spec.backends.eager.masks import TreeMask, visible_slots
from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head
from hf_hybrid_spec.drafters.eagle3.matching import beside, embed, logits_for, tap_for
from hf_hybrid_spec.drafters.kind import Pairing
from hf_hybrid_spec.drafters.row_cache import RowCache
from hf_hybrid_spec.drafters.state_drafter import Level, StateDrafter
from hf_hybrid_spec.engine.transfer import Upload, rows_of
from hf_hybrid_spec.policy.draft import Draft, Id, Path


class HeadDrafter(StateDrafter):
    """A cache slot pairs a state with the token after it, and predicts the token after that.

    The cache holds only slots made from the target's real states, up to but not with the last,
    which is the tree's root. A node's state is its parent's output, so a pass reaches one level
    deeper. With a single layer, catching up needs only keys and values, and is nearly free:
    it is done in the root's pass.
    """

    def __init__(self, head: Eagle3Head, pairing: Pairing) -> None:
        target = pairing.target
        head = beside(head, target)
        super().__init__(head, head.fc.weight, tap_for(head.config, target.module), pairing)
        self._store = RowCache(head.fc.weight)
        self._uncached: dict[Id, Tensor] = {}  # each row's last states, of which the root's is last
        self._outputs: dict[Id, dict[Path, Tensor]] = {}

    def begin(self, id: Id, states: Tensor) -> None:
        tokens = self.sequences[id].request.tokens[-len(states) :]
        ids, positions = Upload([[tokens], [list(range(len(tokens)))]], self.device).get()
        states = self._project(states)
        pair = self.network.keys_and_values(states[None], self._embed(ids), positions)
        self._store.join(id, [tensor[0, :, :-1] for tensor in pair])
        self._uncached[id] = states[:0]

    def catch_up(self, states: dict[Id, Tensor]) -> None:
        for id, row in states.items():
            self._uncached[id] = torch.cat([self._uncached[id], self._project(row)])
            self._outputs[id] = {}

    def end(self, id: Id) -> None:
        self._store.leave(id)
        del self._uncached[id], self._outputs[id]

    def expand(self, level: Level) -> None:
        """Only the new nodes go through the layer. Their ancestors just lend keys and values."""
        rows = self._store.ids
        feeds = {id: self._feed(id, new) for id, new in level.items()}
        places = [(id, path) for id, new in level.items() for path in new]
        self.expect(places)
        count = max(map(len, level.values()))
        ends = {id: (index + 1) * count for index, id in enumerate(rows)}
        outputs = rows_of(
            self._forward(feeds, count).flatten(0, 1),
            (ends[id] - back for id, new in level.items() for back in range(len(new), 0, -1)),
        )
        counts = [len(self._uncached[id]) - 1 if id in level else 0 for id in rows]
        if any(counts):
            self._store.append(counts)
            self._uncached |= {id: self._uncached[id][-1:] for id in level}
        for (id, path), output in zip(places, outputs, strict=True):
            self._outputs[id][path] = output
        self.note(logits_for(self.network, self.target, outputs), places)

    def _feed(self, id: Id, new: list[Path]) -> tuple[Tensor, Draft]:
        """The states and the tree of a row's pass, which ends with the `new` nodes."""
        states, tokens = self._uncached[id], self.sequences[id].request.tokens
        if new == [()]:
            return states, Draft.chain(tokens[-len(states) :])
        ancestors = dict.fromkeys(path[:depth] for path in new for depth in range(1, len(path)))
        paths = [*ancestors, *new]
        parents = [self._outputs[id][path[:-1]] for path in paths]
        return torch.stack([states[-1], *parents]), Draft.tree(paths).after(tokens[-1:])

    def _forward(self, feeds: dict[Id, tuple[Tensor, Draft]], count: int) -> Tensor:
        """Put keys and values after each row's end, and run its last `count` nodes."""
        head, store, device = self.network, self._store, self.device
        states, _ = store.padded({id: row for id, (row, _) in feeds.items()})
        trees = [feeds[id][1] if id in feeds else Draft() for id in store.ids]
        width, window = states.shape[1], head.config.window
        ids = [tree.tokens for tree in trees]
        depths = [
            [length + depth for depth in tree.depths()]
            for length, tree in zip(store.lengths, trees, strict=True)
        ]
        table = [[row + [0] * (width - len(row)) for row in rows] for rows in (ids, depths)]
        # Each row's last nodes, after as many repeats of its root as it takes to make up the count.
        last = [[max(len(tree) - back, 0) for back in range(count, 0, -1)] for tree in trees]
        table_upload, last_upload = Upload(table, device), Upload(last, device)
        mask = TreeMask(trees, width, store.lengths, window, device)
        visible = visible_slots(store.lengths, width, window, device)
        store.begin(width, visible.stop)
        tokens, positions = table_upload.get()
        nodes = last_upload.get()
        embedded = self._embed(tokens)
        keys, values = head.keys_and_values(states, embedded, positions)
        keys = store.write(0, keys, visible.start)
        values = store.write(1, values, visible.start)
        chosen = torch.arange(len(trees), device=device)[:, None], nodes
        inputs = states[chosen], embedded[chosen], positions[chosen]
        return head(*inputs, keys, values, mask.build(visible, keys.dtype, nodes))

    def _project(self, states: Tensor) -> Tensor:
        return self.network.project(states.to(self.device, self.dtype))

    def _embed(self, ids: Tensor) -> Tensor:
        return embed(self.network, self.target, ids)
