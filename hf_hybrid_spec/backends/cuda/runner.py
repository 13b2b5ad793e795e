"""Rows whose keys and values lie in a pool. To keep a path or to share a prefix moves none."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from hf_hybrid_spec.backends.contract import HandBack, Runner
from hf_hybrid_spec.backends.cuda.packing import Nodes, RowPiece
from hf_hybrid_spec.backends.cuda.passes import Passes
from hf_hybrid_spec.backends.cuda.prefix import SlotText
from hf_hybrid_spec.backends.cuda.slots import Claim
from hf_hybrid_spec.backends.passes import feed, joined
from hf_hybrid_spec.backends.ragged import fill_cache, take_rows
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.policy.draft import Draft, Id
from hf_hybrid_spec.prefixes.prefix import common_length
from hf_hybrid_spec.target.caches import widened
from hf_hybrid_spec.target.kv import KV
from hf_hybrid_spec.target.model import CausalLM, Prefilled

PREFILL_TOKENS = 8192  # in one pass, of all rows together
_MOST_EXPECTED = 1024  # new tokens of a row, for which the pool grows in advance


@dataclass
class _SlotRow:
    claim: Claim  # of its `length` tokens, and after those of the last pass's nodes
    length: int
    position: int  # of its next token


class GraphRunner(Runner):
    def __init__(self, model: CausalLM, passes: Passes, budget: int = 0) -> None:
        """`budget` is the most new tokens of a row."""
        self._model, self.passes, self._pool = model, passes, passes.pool
        self._expected = min(budget, _MOST_EXPECTED)
        self._rows: dict[Id, _SlotRow] = {}
        self._keeps_rows = False  # whether even those that are released are owed to a cache
        self._fed: list[Id] = []  # the rows whose nodes are yet to be kept or dropped
        # For each row of the call, what the model adds to a position on each of its axes.
        offsets, shift = model.extra.offsets, model.first_position or 0
        self._shifts = [[shift]] if offsets is None else (offsets[:, :, 0].T + shift).tolist()

    def room(self, id: Id) -> int:
        return self._model.position_limit - self._rows[id].position

    def prefill(
        self, prompts: dict[Id, list[int]], past: dict[Id, SlotText] | None = None
    ) -> Forward:
        new_rows = [id for id in prompts if id not in self._rows]
        for id in new_rows:
            shared = [(past[id].claim, slice(None))] if past and id in past else []
            claim = self._pool.table.claim(shared)
            self._rows[id] = _SlotRow(claim, claim.length, claim.length)
        unread = {id: prompt[self._rows[id].length :] for id, prompt in prompts.items()}
        self._pool.make_room(sum(map(len, unread.values())), len(new_rows) * self._expected)
        passes = []
        for chains in _prefill_passes(unread):
            forward = self._run(chains)
            self._fed = []
            for id, nodes in chains.items():
                self._advance(id, len(nodes.tokens))
                forward.starts[id] += nodes.skip
            passes.append(forward)
        result = joined(passes)  # a row's last pass has the last word
        for id in result.hidden:
            result.hidden[id] = torch.cat([part.hidden[id] for part in passes if id in part.hidden])
        return result

    def forward(self, feeds: dict[Id, Draft], skip: int = 0) -> Forward:
        return self._run({id: Nodes.of_tree(tree, skip) for id, tree in feeds.items()})

    def commit(self, paths: dict[Id, list[int]]) -> None:
        for id in self._fed:
            if (row := self._rows.get(id)) is not None:
                path = paths.get(id, [])
                self._pool.table.keep(row.claim, row.length, path)
                self._advance(id, len(path))
        self._fed = []

    def release(self, id: Id) -> None:
        if not self._keeps_rows:
            self._rows.pop(id, None)  # a long prompt may be cancelled after `clear`

    def stop_replaying(self) -> None:
        """From now on the model may be changed, and no graph would know."""
        self.passes = replace(self.passes, may_replay=False)

    def clear(self) -> None:
        self._rows.clear()

    def snapshot(self, id: Id) -> SlotText:
        row = self._rows[id]
        return SlotText(self._pool, row.claim).cut(0, row.length)

    def adopt(self, prefilled: Prefilled) -> None:
        """The columns that a window has dropped get zeros, which no token sees."""
        pool, rows = self._pool, take_rows(prefilled)
        pool.make_room(sum(kv.length for kv in rows.values()), len(rows) * self._expected)
        for id, kv in rows.items():
            claim = pool.table.claim()
            pool.extend({claim: kv.length})
            with pool.held():
                index = pool.index(claim.slots)
                for tensor, states in zip(pool.tensors, kv.tensors, strict=True):
                    by_token = widened(states, kv.length).transpose(0, 1)
                    tensor.index_copy_(0, index, by_token.to(tensor.dtype))
            self._rows[id] = _SlotRow(claim, kv.length, kv.position)

    def hand_back(self, given: Prefilled) -> HandBack:
        self._keeps_rows = True
        return _SlotHandBack(self, given, self._model.dtype)

    def cut_back(self, id: Id, count: int) -> None:
        """Forget a row's last `count` tokens, whose slots a prefix may share."""
        row = self._rows[id]
        self._advance(id, -count)
        row.claim = self._pool.table.claim([(row.claim, slice(row.length))])

    def export(self, id: Id) -> KV:
        """A copy of a row, as the model's own cache would hold it."""
        kv = self.snapshot(id).as_kv(self.passes.survey.windows)
        return replace(kv, position=self._rows[id].position)

    def _advance(self, id: Id, count: int) -> None:
        self._rows[id].length += count
        self._rows[id].position += count

    def _run(self, feeds: dict[Id, Nodes]) -> Forward:
        self.commit({})  # a pass that failed may have left its nodes
        pool, rows = self._pool, self._rows
        pool.extend({rows[id].claim: len(nodes.tokens) for id, nodes in feeds.items()})
        self._fed = list(feeds)
        with pool.held():
            pieces = [
                RowPiece(nodes, rows[id].claim.slots, self._positions(id))
                for id, nodes in feeds.items()
            ]
            (logits, *states), is_cold = self.passes.run(self._model, pieces)
        starts, hidden, place, first = {}, {}, 0, 0
        for id, nodes in feeds.items():
            starts[id] = place - nodes.skip
            if states:
                hidden[id] = states[0][first : first + len(nodes.tokens)]
            place += max(len(nodes.tokens) - nodes.skip, 0)
            first += len(nodes.tokens)
        return Forward(logits[:place], starts, hidden, is_cold)

    def _positions(self, id: Id) -> list[int]:
        """A probe's rows wrap around, as in `ExtraInputs`."""
        shifts = self._shifts[id % len(self._shifts)]
        return [self._rows[id].position + shift for shift in shifts]


class _SlotHandBack:
    def __init__(self, runner: GraphRunner, given: Prefilled, dtype: torch.dtype) -> None:
        self._runner, self._given, self._dtype = runner, given, dtype

    def set_aside(self, id: Id) -> None:
        """The runner holds on to the row's slots."""

    def finish(self, fed: list[list[int]], wanted: list[list[int]]) -> None:
        runner, ids = self._runner, self._given.rows
        runner.stop_replaying()
        missing = {}
        for id, row_fed, row_wanted in zip(ids, fed, wanted, strict=True):
            right = common_length(row_fed, row_wanted)
            runner.cut_back(id, len(row_fed) - right)
            missing[id] = row_wanted[right:]
        feed(runner, missing)
        rows = [runner.export(id) for id in ids]
        runner.clear()
        fill_cache(self._given, rows, len(wanted[0]), self._dtype)


def _prefill_passes(texts: dict[Id, list[int]]) -> Iterator[dict[Id, Nodes]]:
    """The texts one after another, in full passes. Only a text's last token needs logits."""
    chains: dict[Id, Nodes] = {}
    room = PREFILL_TOKENS
    for id, text in texts.items():
        while text:
            piece, text = text[:room], text[room:]
            chains[id] = Nodes.of_chain(piece, len(piece) if text else len(piece) - 1)
            room -= len(piece)
            if not room:
                yield chains
                chains, room = {}, PREFILL_TOKENS
    if chains:
        yield chains
