"""The prefix cache's texts in a `state_dir`. Only prefixes that are plain tensors go there.

A text is cut into blocks, and each is named by a hash of all the tokens up to its end. So texts
share the blocks of their common start, and processes need no index to find them. A model with
windows or recurrent layers also needs a checkpoint, which is named by its place in the same way.
Hidden states are stored as one more tensor, after the keys and values.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from xxhash import xxh3_128

from hf_hybrid_spec.prefixes.cache import Lease, Owner, PrefixCache
from hf_hybrid_spec.prefixes.prefix import Snapshot
from hf_hybrid_spec.storage.state import PREFIX, Entry, StateDir, name_of
from hf_hybrid_spec.target.kv import KV, Recurrence

BLOCK = 32  # tokens


class DiskPrefixes:
    """The stored prefixes of one owner, for whom `identity` stands in every process."""

    def __init__(
        self, folder: StateDir, cache: PrefixCache, lease: Lease, owner: Owner, identity: object
    ) -> None:
        self._folder, self._cache, self._owner = folder, cache, owner
        self._lease = lease  # a script may free its model before the texts are written
        self._seed = name_of(PREFIX, identity).encode()
        self._loaded: list[str] = []  # the names of the entries that have been read

    def load(self, tokens: list[int], forgets: bool, has_hidden: bool) -> int:
        """Put the longest stored prefix into the cache. Returns how many tokens have run before.

        `forgets` says whether the model has windows or recurrent layers.
        """
        names, folder = self._names(tokens), self._folder
        known = 0
        while known + BLOCK <= len(tokens) and folder.has(names[known + BLOCK]):
            known += BLOCK
        held = self._cache.length(self._owner, tokens)
        places = range(min(known + BLOCK - 1, len(tokens)), held, -1) if forgets else ()
        checkpoints = (place for place in places if folder.has(_checkpoint_name(names[place])))
        if (place := next(checkpoints, None)) is not None:
            kv = self._read_to_checkpoint(names, place)
        else:
            kv = self._read_whole_blocks(names, known) if known > held else None
        if kv is not None:
            snapshot = partial(_split_off_hidden if has_hidden else Snapshot, kv)
            text = tokens[: kv.length]
            self._cache.write(self._owner, text, snapshot, torch.device("cpu"), is_shared=False)
        return known

    def discard(self) -> None:
        """Remove what `load` has read, since it has proved wrong."""
        for name in self._loaded:
            self._folder.remove(name)

    def save(self, tokens: list[int]) -> None:
        """Write a text soon, if the cache then still holds it."""
        self._folder.later((self._seed, *tokens), partial(self._write, tokens))

    def _read_whole_blocks(self, names: list[str], end: int) -> KV | None:
        blocks = self._read_blocks(names, end, whole_only=True)
        if not blocks:
            return None
        length = BLOCK * len(blocks)
        tensors = [_joined(blocks, index) for index in range(len(blocks[0].tensors))]
        return KV(length, tensors, position=length)

    def _read_to_checkpoint(self, names: list[str], place: int) -> KV | None:
        blocks = self._read_blocks(names, place, whole_only=False)
        if len(blocks) < place // BLOCK:
            return None
        name = _checkpoint_name(names[place])
        self._loaded.append(name)
        checkpoint = self._folder.read(name)
        return None if checkpoint is None else _at_checkpoint(place, blocks, checkpoint)

    def _read_blocks(self, names: list[str], end: int, whole_only: bool) -> list[Entry]:
        """The blocks up to `end`, as far as they can be read.

        With `whole_only`, a block that needs a checkpoint ends them too.
        """
        chain, blocks = names[BLOCK : end + 1 : BLOCK], list[Entry]()
        self._loaded += chain
        for name in chain:
            block = self._folder.read(name)
            if block is None:  # those after it are then written again too
                for later in chain[len(blocks) :]:
                    self._folder.remove(later)
                break
            if whole_only and not block.facts["is_whole"]:
                break
            blocks.append(block)
        return blocks

    def _write(self, tokens: list[int]) -> None:
        found = self._cache.read(self._owner, tokens, 0)
        if found is None or not isinstance(kv := found.prefix, KV):
            return
        if not all(isinstance(state, Recurrence) for state in kv.states.values()):
            return  # the layers of Transformers' own cache are objects, and not plain data
        if found.hidden is not None:
            kv = replace(kv, tensors=[*kv.tensors, found.hidden[None]])
        names, folder = self._names(tokens), self._folder
        is_whole = not (kv.states or any(kv.windows))
        checkpoint_name = _checkpoint_name(names[kv.length])
        if not (is_whole or folder.has(checkpoint_name)):
            folder.write(checkpoint_name, _checkpoint_entry(kv))
        # From the end, so that a text's start is the last to be dropped.
        for end in range(kv.length // BLOCK * BLOCK, 0, -BLOCK):
            if not folder.has(names[end]):
                folder.write(names[end], _block_entry(kv, end, is_whole))
            folder.touch(names[end])

    def _names(self, tokens: list[int]) -> list[str]:
        """The names of the text's first 0, 1, 2... tokens."""
        digest, names = xxh3_128(self._seed), [""]
        for token in tokens:
            digest.update(b"%d," % token)
            names.append(f"{PREFIX}-{digest.hexdigest()}")
        return names


def _checkpoint_name(name: str) -> str:
    return f"{name}-checkpoint"


def _joined(entries: list[Entry], index: int) -> Tensor:
    return torch.cat([entry.tensors[str(index)] for entry in entries], 1)


def _split_off_hidden(kv: KV) -> Snapshot:
    *tensors, hidden = kv.tensors
    return Snapshot(replace(kv, tensors=tensors, windows=kv.windows[: len(tensors)]), hidden[0])


def _block_entry(kv: KV, end: int, is_whole: bool) -> Entry:
    tensors = {
        str(index): tensor[:, end - BLOCK : end].clone()
        for index, (tensor, window) in enumerate(kv.windowed())
        if not window
    }
    return Entry(tensors, {"is_whole": is_whole})


def _checkpoint_entry(kv: KV) -> Entry:
    """The windows and the states, and of the other tensors what comes after the last block."""
    start, tensors = kv.length // BLOCK * BLOCK, {}
    for index, (tensor, window) in enumerate(kv.windowed()):
        tensors[str(index)] = tensor if window else tensor[:, start:]
    for layer, recurrence in kv.states.items():
        for part, tensor in recurrence._asdict().items():
            if tensor is not None:
                tensors[f"{layer} {part}"] = tensor
    copies = {key: tensor.clone() for key, tensor in tensors.items()}  # a file holds no views
    windows = [window for _, window in kv.windowed()]
    return Entry(copies, {"position": kv.position, "windows": windows, "layers": [*kv.states]})


def _at_checkpoint(length: int, blocks: list[Entry], checkpoint: Entry) -> KV:
    facts, stored = checkpoint.facts, checkpoint.tensors
    tensors = [
        _joined([checkpoint] if window else [*blocks, checkpoint], index)
        for index, window in enumerate(facts["windows"])
    ]
    states = {
        layer: Recurrence(stored[f"{layer} inputs"], stored.get(f"{layer} state"))
        for layer in facts["layers"]
    }
    return KV(length, tensors, facts["position"], states, facts["windows"])
