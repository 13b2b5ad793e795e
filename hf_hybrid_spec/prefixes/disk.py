"""The prefix cache's texts in a `state_dir`.

A text is cut into blocks, and each is named by a hash of all the tokens up to its end. So texts
share the blocks of their common start, and processes need no index to find them. A model with
windows or recurrent layers also needs a checkpoint, which is named by its place in the same way.
"""

from functools import partial

import torch
from torch import Tensor
from xxhash import xxh3_128

from hf_hybrid_spec.prefixes.cache import Lease, Owner, PrefixCache
from hf_hybrid_spec.storage.state import PREFIX, Entry, StateDir, name_of
from hf_hybrid_spec.target.caches import KV, Recurrence

BLOCK = 32  # tokens


class DiskPrefixes:
    """Those of one owner, for whom `identity` stands in every process."""

    def __init__(
        self, state: StateDir, cache: PrefixCache, lease: Lease, owner: Owner, identity: object
    ) -> None:
        self._state, self._cache, self._owner = state, cache, owner
        self._lease = lease  # a script may free its model before the texts are written
        self._seed = name_of(PREFIX, identity).encode()
        self._loaded: list[str] = []

    def load(self, tokens: list[int], forgets: bool) -> int:
        """Put the longest stored prefix into the cache. Returns how many tokens have run before.

        `forgets` says whether the model has windows or recurrent layers.
        """
        names, state = self._names(tokens), self._state
        known = 0
        while known + BLOCK <= len(tokens) and state.has(names[known + BLOCK]):
            known += BLOCK
        held = self._cache.length(self._owner, tokens)
        places = range(min(known + BLOCK - 1, len(tokens)), held, -1) if forgets else ()
        place = next((own for own in places if state.has(f"{names[own]}-checkpoint")), None)
        if place is None and known <= held:
            return known
        blocks = list[Entry]()
        self._loaded += (chain := names[BLOCK : (place or known) + 1 : BLOCK])
        for name in chain:
            if (block := state.read(name)) is None:  # those after it are then written again too
                for later in chain[len(blocks) :]:
                    state.remove(later)
            if block is None or not (place or block.facts["is_whole"]):
                break
            blocks.append(block)
        kv = None
        if place is None and blocks:
            length = BLOCK * len(blocks)
            kv = KV(length, [_joined(blocks, i) for i in range(len(blocks[0].tensors))], length)
        elif place is not None and len(blocks) == place // BLOCK:
            self._loaded.append(name := f"{names[place]}-checkpoint")
            kv = (last := state.read(name)) and _at_checkpoint(place, blocks, last)
        if kv is not None:
            text, device = tokens[: kv.length], torch.device("cpu")
            self._cache.write(self._owner, text, lambda: kv, device, is_shared=False)
        return known

    def discard(self) -> None:
        """Remove what `load` has read, since it has proved wrong."""
        for name in self._loaded:
            self._state.remove(name)

    def save(self, tokens: list[int]) -> None:
        """Soon, if the cache then still holds the text."""
        self._state.later((self._seed, *tokens), partial(self._write, tokens))

    def _write(self, tokens: list[int]) -> None:
        if (found := self._cache.read(self._owner, tokens, 0)) is None:
            return
        kv, names, state = found.kv, self._names(tokens), self._state
        if not all(isinstance(own, Recurrence) for own in kv.states.values()):
            return  # the layers of Transformers' own cache are objects, and not plain data
        is_whole = not (kv.states or any(kv.windows))
        columns = {str(i): own for i, (own, window) in enumerate(kv.windowed()) if not window}
        if not (is_whole or state.has(name := f"{names[kv.length]}-checkpoint")):
            state.write(name, _checkpoint(kv))
        # From the end, so that a text's start is the last to be dropped.
        for end in range(kv.length // BLOCK * BLOCK, 0, -BLOCK):
            if not state.has(names[end]):
                block = {key: own[:, end - BLOCK : end].clone() for key, own in columns.items()}
                state.write(names[end], Entry(block, {"is_whole": is_whole}))
            state.touch(names[end])

    def _names(self, tokens: list[int]) -> list[str]:
        """Of the first 0, 1, 2... tokens."""
        digest, names = xxh3_128(self._seed), [""]
        for token in tokens:
            digest.update(b"%d," % token)
            names.append(f"{PREFIX}-{digest.hexdigest()}")
        return names


def _joined(entries: list[Entry], index: int) -> Tensor:
    return torch.cat([own.tensors[str(index)] for own in entries], 1)


def _checkpoint(kv: KV) -> Entry:
    """The windows and the states, and of the other tensors what comes after the last block."""
    start = kv.length // BLOCK * BLOCK
    tensors = {str(i): own if w else own[:, start:] for i, (own, w) in enumerate(kv.windowed())}
    for layer, parts in kv.states.items():
        tensors |= {f"{layer} {k}": own for k, own in parts._asdict().items() if own is not None}
    facts = {"position": kv.position, "windows": [w for _, w in kv.windowed()]}
    copies = {key: own.clone() for key, own in tensors.items()}  # a file cannot hold two views
    return Entry(copies, facts | {"layers": [*kv.states]})


def _at_checkpoint(length: int, blocks: list[Entry], last: Entry) -> KV:
    windows, own = last.facts["windows"], last.tensors
    tensors = [_joined([last] if w else [*blocks, last], i) for i, w in enumerate(windows)]
    layers = last.facts["layers"]
    states = {i: Recurrence(own[f"{i} inputs"], own.get(f"{i} state")) for i in layers}
    return KV(length, tensors, last.facts["position"], states, windows)
