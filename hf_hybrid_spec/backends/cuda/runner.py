"""Rows whose keys and values lie in a pool. To keep a path or to share a prefix moves none."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hf_hybrid_spec.backends.contract import HandBack, Runner, Unrolling
from hf_hybrid_spec.backends.cuda.memories import MemoryLayout, Step
from hf_hybrid_spec.backends.cuda.packing import Nodes, RowPiece
from hf_hybrid_spec.backends.cuda.passes import Passes
from hf_hybrid_spec.backends.cuda.prefix import SlotText
from hf_hybrid_spec.backends.cuda.slots import Claim
from hf_hybrid_spec.backends.passes import joined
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
    memory: Tensor | None = None  # of its recurrent layers, after those `length` tokens
    step: Step | None = None  # of the last pass, until its nodes are kept or dropped


class GraphRunner(Runner):
    def __init__(self, model: CausalLM, passes: Passes, budget: int = 0) -> None:
        """`budget` is the most new tokens of a row."""
        self._model, self.passes, self._pool = model, passes, passes.pool
        self._layout = passes.survey.memory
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
            self._rows[id] = self._new_row((past or {}).get(id))
        unread = {id: prompt[self._rows[id].length :] for id, prompt in prompts.items()}
        self._pool.make_room(sum(map(len, unread.values())), len(new_rows) * self._expected)
        passes = self.read(unread)
        result = joined(passes)  # a row's last pass has the last word
        for id in result.hidden:
            result.hidden[id] = torch.cat([part.hidden[id] for part in passes if id in part.hidden])
        return result

    def read(self, texts: dict[Id, list[int]]) -> list[Forward]:
        """Add tokens to the rows' texts. In each pass, node 0 is a row's last token."""
        passes = []
        for chains in _prefill_passes(texts):
            forward = self._run(chains)
            self._fed = []
            for id, nodes in chains.items():
                self._advance(id, len(nodes.tokens))
                forward.starts[id] += nodes.skip
            passes.append(forward)
        return passes

    def forward(self, feeds: dict[Id, Draft], skip: int = 0) -> Forward:
        return self._run({id: Nodes.of_tree(tree, skip) for id, tree in feeds.items()})

    def unroll(self, texts: dict[Id, list[int]], plan: Unrolling) -> tuple[list[Tensor], bool]:
        self.commit({})
        counts = {self._rows[id].claim: len(text) + plan.passes - 1 for id, text in texts.items()}
        self._pool.extend(counts)
        self._fed = list(texts)
        with self._pool.held():
            by_row = [self._chain_of_pieces(id, text, plan.passes) for id, text in texts.items()]
            pieces = [list(of_pass) for of_pass in zip(*by_row, strict=True)]
            result = self.passes.unroll(self._model, pieces, plan)
        self.commit({id: list(range(len(text))) for id, text in texts.items()})
        return result

    def commit(self, paths: dict[Id, list[int]]) -> None:
        kept = {id: paths.get(id, []) for id in self._fed if id in self._rows}
        if self._layout is not None:
            self._remember({id: path for id, path in kept.items() if path}, self._layout)
        for id, path in kept.items():
            row = self._rows[id]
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
        return replace(SlotText(self._pool, row.claim).cut(0, row.length), memory=row.memory)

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
                memory = self._layout and self._layout.memory_of(kv.states, pool.device)
            self._rows[id] = _SlotRow(claim, kv.length, kv.position, memory)

    def hand_back(self, given: Prefilled) -> HandBack:
        self._keeps_rows = True
        return _SlotHandBack(self, given, self._model.dtype)

    def cut_back(self, id: Id, count: int, memory: Tensor | None) -> None:
        """Forget a row's last `count` tokens, whose slots a prefix may share.

        `memory` is the one that it had before them.
        """
        row = self._rows[id]
        self._advance(id, -count)
        row.claim = self._pool.table.claim([(row.claim, slice(row.length))])
        row.memory = memory

    def export(self, id: Id) -> KV:
        """A copy of a row, as the model's own cache would hold it."""
        kv = self.snapshot(id).as_kv(self.passes.survey)
        return replace(kv, position=self._rows[id].position)

    def _new_row(self, prefix: SlotText | None) -> _SlotRow:
        claim = self._pool.table.claim([] if prefix is None else [(prefix.claim, slice(None))])
        row = _SlotRow(claim, claim.length, claim.length)
        if self._layout is not None:
            with self._pool.held():
                memory = None if prefix is None else prefix.memory
                row.memory = self._layout.blank(self._pool.device) if memory is None else memory
                if row.memory.is_cuda:  # another thread may have made it, and may free it
                    row.memory.record_stream(torch.cuda.current_stream())
        return row

    def _advance(self, id: Id, count: int) -> None:
        """If that keeps any of the last pass's nodes, their memory must have been written."""
        row = self._rows[id]
        row.length += count
        row.position += count
        if row.step is not None and count > 0:
            row.memory = row.step.after
        row.step = None

    def _remember(self, paths: dict[Id, list[int]], layout: MemoryLayout) -> None:
        from hf_hybrid_spec.backends.cuda.kernels.recurrent import keep

        if steps := [step for id in paths if (step := self._rows[id].step) is not None]:
            with self._pool.held():
                keep(steps, list(paths.values()), layout)

    def _piece(self, id: Id, nodes: Nodes) -> RowPiece:
        """A probe's rows wrap around, as in `ExtraInputs`."""
        row, shifts = self._rows[id], self._shifts[id % len(self._shifts)]
        piece = RowPiece(nodes, row.claim.slots, [row.position + shift for shift in shifts])
        if self._layout is None or row.memory is None:
            return piece
        row.step = self._layout.step(
            row.memory, None if nodes.parents is None else len(nodes.tokens)
        )
        return piece._replace(addresses=row.step.addresses)

    def _chain_of_pieces(self, id: Id, text: list[int], passes: int) -> list[RowPiece]:
        """One for `text`, and then one for each further pass, whose token is not yet known."""
        whole = self._piece(id, Nodes(text, None, len(text) - 1))
        end = self._rows[id].length + len(text)
        pieces = [whole._replace(slots=whole.slots[:end])]
        for step in range(passes - 1):
            positions = [position + len(text) + step for position in whole.positions]
            pieces.append(RowPiece(Nodes([0], None, 0), whole.slots[: end + step + 1], positions))
        return pieces

    def _run(self, feeds: dict[Id, Nodes]) -> Forward:
        self.commit({})  # a pass that failed may have left its nodes
        pool, rows = self._pool, self._rows
        pool.extend({rows[id].claim: len(nodes.tokens) for id, nodes in feeds.items()})
        self._fed = list(feeds)
        with pool.held():
            pieces = [self._piece(id, nodes) for id, nodes in feeds.items()]
            (logits, *states), is_cold = self.passes.run(self._model, pieces)
        starts, hidden, place, first = {}, {}, 0, 0
        for id, nodes in feeds.items():
            starts[id] = place - nodes.skip
            if states:
                hidden[id] = states[0][first : first + len(nodes.tokens)]
            place += max(len(nodes.tokens) - nodes.skip, 0)
            first += len(nodes.tokens)
        return Forward(logits[:place], starts, hidden, is_cold)


class _SlotHandBack:
    def __init__(self, runner: GraphRunner, given: Prefilled, dtype: torch.dtype) -> None:
        self._runner, self._given, self._dtype = runner, given, dtype
        self._memories = {id: runner.snapshot(id).memory for id in given.rows}  # after the prompts

    def set_aside(self, id: Id) -> None:
        """The runner holds on to the row's slots."""

    def finish(self, fed: list[list[int]], wanted: list[list[int]]) -> None:
        """A row with recurrent layers that has run ahead starts again from its prompt."""
        runner, ids = self._runner, self._given.rows
        runner.stop_replaying()
        missing = {}
        for id, row_fed, row_wanted in zip(ids, fed, wanted, strict=True):
            kept = common_length(row_fed, row_wanted)
            if kept < len(row_fed):
                kept = kept if self._memories[id] is None else 0
                runner.cut_back(id, len(row_fed) - kept, self._memories[id])
            missing[id] = row_wanted[kept:]
        runner.read(missing)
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
            chains[id] = Nodes(piece, None, len(piece) if text else len(piece) - 1)
            room -= len(piece)
            if not room:
                yield chains
                chains, room = {}, PREFILL_TOKENS
    if chains:
        yield chains
