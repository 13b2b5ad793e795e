"""A backend that shares no code with ours, written against the contract alone.

Its cache is a list of tokens, and it runs a row's whole text again for each node.
"""

from dataclasses import dataclass

import torch

from hf_hybrid_spec.backends.contract import Backend, Runner
from hf_hybrid_spec.engine.runner import Forward


@dataclass(frozen=True)
class Tokens:
    """It is both the `Prefix` and the `Span`, and holds no tensor."""

    tokens: tuple[int, ...]
    forgets = False

    @property
    def length(self):
        return len(self.tokens)

    @property
    def nbytes(self):
        return 4 * len(self.tokens)

    def span(self, start, forgets):
        return Tokens(self.tokens[start:])

    def distance(self, start, stored):
        return float(self.tokens[start : start + stored.length] != stored.tokens)

    def cut(self, start, stop):
        return Tokens(self.tokens[start:stop])

    def join(self, later):
        return Tokens(sum((span.tokens for span in later), self.tokens))

    def copy(self):
        return self

    def as_prefix(self, checkpoint):
        return self


class ToyRunner(Runner):
    def __init__(self, model):
        self._model = model
        self._texts, self._feeds = {}, {}

    def room(self, id):
        return self._model.position_limit - len(self._texts[id])

    def prefill(self, prompts, past=None):
        """A row's first tokens come from its prefix, so a wrong prefix gives wrong logits."""
        for id, prefix in (past or {}).items():
            self._texts[id] = list(prefix.tokens)
        for id, prompt in prompts.items():
            text = self._texts.setdefault(id, [])
            text += prompt[len(text) :]
        return self._run({id: [()] for id in prompts})

    def forward(self, feeds, skip=0):
        self._feeds = feeds
        return self._run({id: tree.paths()[1:] for id, tree in feeds.items()})

    def commit(self, paths):
        for id, path in paths.items():
            self._texts[id] += [self._feeds[id].tokens[node] for node in path]

    def release(self, id):
        del self._texts[id]

    def snapshot(self, id):
        return Tokens(tuple(self._texts[id]))

    def _run(self, paths):
        self._model.passes += 1
        logits, starts = [], {}
        for id, row_paths in paths.items():
            starts[id] = len(logits)
            for path in row_paths:
                ids = torch.tensor([[*self._texts[id], *path]])
                logits.append(self._model.module(ids, use_cache=False).logits[0, -1])
        return Forward(torch.stack(logits), starts)


class ToyBackend(Backend):
    name = "toy"
    DECLINED = "The toy did not run, since it cannot fill a Transformers cache."

    @classmethod
    def accept(cls, use):
        needs_cache = use.wants_cache or use.needs.may_change or not use.is_text
        return cls.DECLINED if needs_cache else cls(use)

    def new_runner(self):
        return ToyRunner(self.use.model)
