"""The history and what a generator has learned, on their way into and out of a `state_dir`.

The prefixes and the 4-bit copy are saved by their own keepers.
"""

import platform
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch

from hf_hybrid_spec.backends.contract import Backend
from hf_hybrid_spec.policy.context import TargetState
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.sources.history import History, store_of
from hf_hybrid_spec.policy.sources.recycled import RecycledTokens
from hf_hybrid_spec.policy.sources.suffix_index import END
from hf_hybrid_spec.storage.state import HISTORY, LEARNED, Entry, StateDir, name_of


class WarmStart:
    """One generator's link to a folder. A history is filed by its tokenizer, so models share it."""

    def __init__(self, folder: StateDir, history: History | None) -> None:
        self.folder, self._history = folder, history
        self._loaded = set[str]()  # the names of the histories that have been read
        self._unsaved = defaultdict[str, list[list[int]]](list)  # outputs, by those names
        if history is not None:
            store_of(history).dependents.add(self)
            store_of(history).folders[folder.folder] = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return WarmStart, (self.folder, self._history)

    def clear(self) -> None:
        self._unsaved.clear()
        self.folder.clear()

    def load(self, backend: Backend, state: TargetState, sample: bool) -> None:
        """Fill the `state` of a model that the generator meets for the first time."""
        use = backend.use
        if use.lasting_identity is None:
            return
        # The machine, and the predictor that the calibration corrects, may have changed. That only
        # costs time until the next passes have corrected both.
        machine = platform.node(), psutil.cpu_count()
        state.saved_as[LEARNED] = name_of(LEARNED, use.lasting_identity, machine, sample)
        if (entry := self.folder.read(state.saved_as[LEARNED])) is not None:
            state.restore(entry.facts["policy"])
            for key, learner in backend.lasting().items():
                if key in entry.facts["backend"]:
                    learner.restore(entry.facts["backend"][key])
        name = state.saved_as[HISTORY] = name_of(HISTORY, state.tokenizer or use.checksum)
        if self._history is not None and name not in self._loaded:
            self._loaded.add(name)
            _merge(self.folder.read(name), self._history)

    def save(self, backend: Backend, state: TargetState, request: Request, length: int) -> None:
        """Save, soon, what has been learned up to the end of a row with `length` new tokens."""
        if not state.saved_as:
            return
        learners = backend.lasting()

        def write() -> None:
            learned = {key: learner.export() for key, learner in learners.items()}
            facts = {"policy": state.export(), "backend": learned}
            self.folder.write(state.saved_as[LEARNED], Entry({}, facts))

        self.folder.later(state.saved_as[LEARNED], write)
        # A row with a salt has a history of its own, and one that was cleared has a new table.
        if self._history is not None and request.recycled is store_of(self._history).recycled:
            name = state.saved_as[HISTORY]
            self._unsaved[name].append(request.output[:length])
            self.folder.later(name, partial(self._write_history, name, request.recycled))

    def _write_history(self, name: str, recycled: RecycledTokens) -> None:
        """Other processes may have added to the stored one, so ours is added to it."""
        assert self._history is not None
        merged = History(self._history.max_tokens)
        store = store_of(merged)
        waiting = self._unsaved[name]
        texts = [waiting.pop(0) for _ in range(len(waiting))]
        with self.folder.locked():
            _merge(self.folder.read(name), merged)
            store.add(texts)
            if len(self._loaded) == 1:  # otherwise it mixes the tokens of several tokenizers
                store.recycled.load(recycled.records())
            records = np.frombuffer(store.recycled.records(), np.uint8)
            arrays = {"tokens": store.index.tokens, "recycled": records}
            tensors = {key: torch.from_numpy(array.copy()) for key, array in arrays.items()}
            self.folder.write(name, Entry(tensors))


def _merge(entry: Entry | None, history: History) -> None:
    if entry is not None:
        store, tokens = store_of(history), entry.tensors["tokens"].numpy()
        texts = np.split(tokens, np.flatnonzero(tokens == END) + 1)
        store.add(text[:-1].tolist() for text in texts)
        store.recycled.load(entry.tensors["recycled"].numpy().tobytes())
