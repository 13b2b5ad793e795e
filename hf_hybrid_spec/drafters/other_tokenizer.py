"""A draft model with another tokenizer: it reads the same text, and is read token by token."""

import functools
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.engine.sampler import Sampler, SamplingConfig
from hf_hybrid_spec.engine.sequence import Sequence, Stopping
from hf_hybrid_spec.policy.draft import Draft, Id, Path, TopK
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.target.vocabulary import Speller

_OPEN_TOKENS = 8  # the longest end of a text whose spelling later tokens may change
_BROKEN = "\ufffd"  # what a part of a character decodes as
_ENDLESS = 2**31
_LEADS = "a", "\n"  # a text may merge with the word, and then as a rule not with a line break


def _special(tokenizer: Any) -> set[int]:
    return {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}


class Translation:
    """The target's tokens as the draft model's, and the draft model's scores as the target's."""

    def __init__(self, tokenizer: Any, draft_tokenizer: Any, vocab_size: int) -> None:
        self._target, self._draft = Speller(tokenizer, *_LEADS), Speller(draft_tokenizer, *_LEADS)
        pieces = [self._target.decode([token]) for token in range(len(tokenizer))]
        draft_pieces = [self._draft.decode([token]) for token in range(len(draft_tokenizer))]
        self._pieces = pieces
        self._vocab_size = vocab_size
        self._spellings: dict[int, Path] = {}
        self.draft_vocab_size = len(draft_pieces)
        first = draft_tokenizer.encode("a")[:1]
        self.start = first if first == [draft_tokenizer.bos_token_id] else []
        special = _special(draft_tokenizer)
        shared = {draft_pieces[token] for token in special}
        self._silent = {token for token in _special(tokenizer) if pieces[token] not in shared}
        # Of two tokens with one text, the later wins: the earlier is as a rule a spare byte.
        tokens = {piece: token for token, piece in enumerate(pieces[:vocab_size])}
        table = []
        for token, piece in enumerate(draft_pieces):
            ends = [len(piece)] if token in special else range(len(piece), 0, -1)
            found = (tokens[piece[:end]] for end in ends if piece[:end] in tokens)
            table.append(vocab_size if _BROKEN in piece else next(found, vocab_size))
        if None not in (draft_tokenizer.eos_token_id, tokenizer.eos_token_id):
            table[draft_tokenizer.eos_token_id] = min(tokenizer.eos_token_id, vocab_size)
        self._table = torch.tensor(table)  # the longest token of the target that each begins with

    def text(self, tokens: list[int]) -> str:
        return self._target.decode([t for t in tokens if t >= 0 and t not in self._silent])

    def encode(self, tokens: list[int]) -> list[int]:
        return self._draft.encode(self.text(tokens)) if tokens else []

    def spell(self, path: Path) -> Path:
        """`path` in the draft model's tokens.

        It goes token by token, so that a longer path's spelling begins with a shorter one's.
        """
        for token in set(path) - self._spellings.keys():
            self._spellings[token] = tuple(self.encode([token]))
        return tuple(draft_token for token in path for draft_token in self._spellings[token])

    def settled(self, tokens: list[int], start: int) -> int:
        """Where the last word begins, or failing that a character, at or after `start`."""
        pieces = self._pieces
        first = max(start, len(tokens) - _OPEN_TOKENS)
        for index in reversed(range(first, len(tokens))):
            pair = tokens[max(index - 1, 0)], tokens[index]
            before, piece = (pieces[token] if token < len(pieces) else "" for token in pair)
            if piece.startswith(" ") and (piece.strip() or before[-1:].strip()):
                return index
        ends = range(first, max(first - 4, start - 1), -1)  # a character has up to four bytes
        return next((end for end in ends if self.text(tokens[start:end])[-1:] != _BROKEN), first)

    def over_target(self, scores: Tensor) -> Tensor:
        """Turn `scores` over the draft vocabulary into log-probabilities over the target's."""
        table = self._table = self._table.to(scores.device)
        shares = scores.new_zeros((len(scores), self._vocab_size + 1), dtype=torch.float32)
        return shares.index_add_(1, table, scores.float().softmax(1))[:, :-1].log()


translation = functools.lru_cache(maxsize=4)(Translation)


class TranslatingDrafter(BaseDrafter):
    """The draft model follows a twin of each sequence, which ends before the text's last word.

    That word's spelling may yet change, so it leads each drafted path instead of being cached.
    """

    def __init__(self, inner: BaseDrafter, translation: Translation) -> None:
        super().__init__()
        self._inner, self._translation = inner, translation
        self.trees, self.cost = inner.trees, inner.cost
        self._seen: dict[Id, tuple[int, int]] = {}  # the tokens read, and those in the twin
        self._open: dict[Id, Path] = {}

    @property
    def passes(self) -> int:
        return self._inner.passes

    def add(self, sequence: Sequence) -> None:
        super().add(sequence)
        tokens, translation = sequence.request.tokens, self._translation
        end = translation.settled(tokens, 0)
        prompt = translation.start + translation.encode(tokens[:end])
        request = Request(sequence.id, prompt, _ENDLESS, None)
        sampler = Sampler(request, sequence.sampler.prompt[:, :0], SamplingConfig())
        self._inner.add(Sequence(request, sampler, Stopping()))
        self._seen[sequence.id] = 0, end
        self._open[sequence.id] = ()

    def remove(self, id: Id) -> None:
        super().remove(id)
        self._inner.remove(id)
        del self._seen[id], self._open[id]

    def max_depth(self) -> int:
        if not self.trees and len(self.sequences) > 1:  # the twins do not grow in lockstep
            return 0
        self._read()
        return max(self._inner.max_depth() - max(map(len, self._open.values())), 0)

    def backlog(self) -> int:
        self._read()
        return self._inner.backlog() + max(map(len, self._open.values()))

    def run(self, drafts: dict[Id, Draft]) -> None:
        self._read()
        inner, translation = self._inner, self._translation
        room = inner.max_depth() - 1
        spelled: dict[tuple[Id, Path], Path] = {}
        trees = {}
        for id, draft in drafts.items():
            new = [path for path in draft.paths() if path not in self.known[id]]
            nodes: dict[Path, None] = {}  # in order, with parents first
            for path in new:
                spelling = (self._open[id] + translation.spell(path))[:room]
                spelled[id, path] = spelling
                nodes |= {spelling[: depth + 1]: None for depth in range(len(spelling))}
            trees[id] = Draft.tree(list(nodes))
        if spelled:
            inner.run(trees)
            self.prefill_seconds = inner.prefill_seconds
            scores = torch.stack([inner.scores(id, path) for (id, _), path in spelled.items()])
            self.note(translation.over_target(scores), list(spelled))

    def top_k(self, scores: Tensor) -> list[TopK]:
        return self._inner.top_k(scores)

    def _read(self) -> None:
        for id, sequence in self.sequences.items():
            tokens = sequence.request.tokens
            twin = self._inner.sequences[id]
            read, start = self._seen[id]
            if sequence.finished:
                twin.stop(0)
            elif read < len(tokens):
                end = self._translation.settled(tokens, start)
                twin.request.tokens += self._translation.encode(tokens[start:end])
                self._open[id] = tuple(self._translation.encode(tokens[end:]))
                self._seen[id] = len(tokens), end
                self.known[id] = {}
