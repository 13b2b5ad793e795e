"""The draft-model source: a small language model with its own KV cache."""

import time
from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from hf_hybrid_spec.backends.contract import Unrolling
from hf_hybrid_spec.backends.passes import FEED_TOKENS, feed
from hf_hybrid_spec.backends.table import choose_backend
from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.guesses import Guesses, guess, read_trees, tree_of, warps_of
from hf_hybrid_spec.drafters.kind import Pairing
from hf_hybrid_spec.drafters.vocabulary import resized, within
from hf_hybrid_spec.engine.logits import top_k
from hf_hybrid_spec.engine.transfer import rows_of
from hf_hybrid_spec.policy.cost import knee_of
from hf_hybrid_spec.policy.draft import ROOT, Draft, Id, TopK
from hf_hybrid_spec.runners.model_runner import ModelRunner
from hf_hybrid_spec.target.notices import Refusal

TOP = 6


class ModelDrafter(BaseDrafter):
    """Its cache holds emitted tokens only, and falls behind while other sources draft.

    A pass catches up on those tokens and looks at the drafted nodes at once. The nodes are then
    forgotten: passes this narrow cost little more than one token, and no rollback is ever deep.
    On a GPU it may instead be told to `unroll`, and then writes a chain of its own in one replay.
    """

    def __init__(
        self, module: Any, pairing: Pairing, vocab_size: int | None = None, **needs: Any
    ) -> None:
        """Its scores have `vocab_size` columns: by default the target's, or else its own."""
        super().__init__()
        try:
            backend = choose_backend(module, replace(pairing.needs, **needs), pairing.stack)
        except Refusal as refusal:
            raise ValueError(
                f"`{pairing.argument}` ({type(module).__name__}) cannot take several tokens in one "
                "pass and then undo them. Choose another model, put this one in eval() mode if it "
                f"has dropout, or leave `{pairing.argument}` out."
            ) from refusal
        self._backend, self._model = backend, backend.use.model
        self.unrolls = backend.unrolls
        self._levels = 0
        self.trees = backend.takes_trees
        self.cost = backend.cost if backend.use.needs.measured else None
        self._vocab_size = vocab_size or (pairing.target or self._model).vocab_size
        self._runner = ModelRunner(backend, pairing.prefixes)
        self._prefixes = pairing.prefixes
        self._recurring: dict[Id, int] = {}  # how many tokens of each prompt earlier ones had too
        self._cached: dict[Id, int] = {}  # how many of each sequence's tokens

    @property
    def passes(self) -> int:
        return self._model.passes

    def remove(self, id: Id) -> None:
        super().remove(id)
        self._recurring.pop(id, None)
        if self._cached.pop(id, None) is not None:
            self._runner.release(id)

    def max_depth(self) -> int:
        lengths = list(map(len, self._tokens().values()))
        return max(self._model.position_limit - max(lengths) + 1, 0) if min(lengths) > 1 else 0

    def backlog(self) -> int:
        tokens = self._tokens()
        if self.cost is not None:
            self.cost.select(len(tokens), sum(map(len, tokens.values())) / len(tokens))
        return max(
            len(text) - (self._cached.get(id) or self._reusable(id)) for id, text in tokens.items()
        )

    def _reusable(self, id: Id) -> int:
        """What recurs in prompts is prefilled once for all, so it is not held against one."""
        if id not in self._recurring:
            prompt = self.sequences[id].request.tokens[: self.sequences[id].request.prompt_length]
            self._recurring[id] = self._prefixes.recurring(prompt) if self._prefixes else 0
        return self._recurring[id]

    def unroll(self, levels: int) -> None:
        if levels != self._levels:
            self._levels, self.blockwise = levels, True
            if self.cost is not None:
                knee = knee_of(self._model.device.type)
                self.cost = self._backend.cost_curves(f"{levels} unrolled passes", knee)

    def run(self, drafts: dict[Id, Draft]) -> None:
        began = time.perf_counter()
        pending = self._pending(drafts if self._levels else self.sequences)
        self.prefill_seconds += time.perf_counter() - began
        if not self._levels:
            self._look_at(drafts, pending)
        elif grown := {id: tokens for id, tokens in pending.items() if tokens}:
            self._write_chains(grown, max(map(len, drafts.values())))

    def _write_chains(self, pending: dict[Id, list[int]], asked: int) -> None:
        """Know each row's likeliest chain. The policy has priced this pass by `asked` nodes."""
        start, vocab_size = time.perf_counter(), self._vocab_size
        levels = min(self._levels, self.max_depth())
        warps = warps_of([self.sequences[id].sampler for id in pending], levels)

        def choose(logits: Tensor, depth: int, settings: Tensor) -> tuple[Tensor, Guesses]:
            logits = resized(logits, vocab_size)[:, None]
            guesses = guess(logits, None if warps is None else settings, slice(depth, depth + 1))
            return within(guesses.tokens[:, 0, 0], self._model.vocab_size), guesses

        settings = np.zeros((len(pending), 0), np.int64) if warps is None else warps
        texts = {id: self._in_vocabulary(tokens) for id, tokens in pending.items()}
        plan = Unrolling(levels, settings, choose, tree_of, vocab_size)
        tree, is_cold = self._runner.unroll(texts, plan)
        trees = read_trees(tree, len(pending), vocab_size if self.keeps_scores else None)
        self.known |= zip(pending, trees, strict=True)
        if is_cold:
            self.prefill_seconds += time.perf_counter() - start
        elif self.cost is not None:
            size = len(pending) * (asked + max(map(len, pending.values())))
            self.cost.observe(size, time.perf_counter() - start)

    def _look_at(self, drafts: dict[Id, Draft], pending: dict[Id, list[int]]) -> None:
        start = time.perf_counter()
        feeds = {}
        for id, tokens in pending.items():
            if tokens:
                self.known[id] = {}
            if tree := drafts.get(id, Draft()).after(tokens):
                feeds[id] = Draft(self._in_vocabulary(tree.tokens), tree.parents, tree.sources)
        if not feeds:
            return
        nodes = {
            (id, path): len(pending[id]) + node
            for id in feeds
            for node, path in enumerate(drafts.get(id, Draft()).paths(), ROOT)
            if path not in self.known[id]
        }
        places = list(nodes)
        self.expect(places)
        skip = max(min(len(pending[id]) for id in feeds) - 1, 0)
        forward = self._runner.forward(feeds, skip)
        self._runner.commit({id: list(range(len(pending[id]))) for id in feeds})
        if places:
            indices = (forward.starts[id] + node for (id, _), node in nodes.items())
            scores = rows_of(forward.logits, indices)
            self.note(resized(scores, self._vocab_size), places)
        if self.cost is not None and not forward.cold:
            size = len(pending) * max(map(len, feeds.values()))
            self.cost.observe(size, time.perf_counter() - start)

    def top_k(self, scores: Tensor) -> list[TopK]:
        return top_k(scores, TOP)[1]

    def _tokens(self) -> dict[Id, list[int]]:
        """The whole text of each row that is still being written."""
        return {id: row.request.tokens for id, row in self.sequences.items() if not row.finished}

    def _pending(self, rows: Container[Id]) -> dict[Id, list[int]]:
        """The tokens that these rows must catch up on. Any excess over one pass is fed here."""
        texts = {id: text for id, text in self._tokens().items() if id in rows}
        if prompts := {id: text[:-1] for id, text in texts.items() if id not in self._cached}:
            self._runner.prefill({id: self._in_vocabulary(text) for id, text in prompts.items()})
            self._cached |= {id: len(prompt) for id, prompt in prompts.items()}
        pending = {id: text[self._cached[id] :] for id, text in texts.items()}
        self._cached |= {id: len(text) for id, text in texts.items()}
        excess = {id: self._in_vocabulary(tokens[:-FEED_TOKENS]) for id, tokens in pending.items()}
        feed(self._runner, excess)
        return {id: tokens[-FEED_TOKENS:] for id, tokens in pending.items()}

    def _in_vocabulary(self, tokens: list[int]) -> list[int]:
        return [token if token < self._model.vocab_size else 0 for token in tokens]
