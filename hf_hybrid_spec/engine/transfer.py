"""Crossing to a device as seldom as can be: each crossing makes the host wait for it."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor


class _PendingUploads(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, list[Upload]] = defaultdict(list)


_pending = _PendingUploads()


class Upload:
    """Integers for a device. When one is first needed, all that wait go in one transfer.

    So whoever has a part in a pass makes their uploads before it starts.
    """

    def __init__(self, values: Any, device: torch.device) -> None:
        self._values, self._device = np.asarray(values, np.int64), device
        self._tensor = torch.from_numpy(self._values) if device.type == "cpu" else None
        if self._tensor is None:
            _pending.by_device[device].append(self)

    def get(self) -> Tensor:
        if self._tensor is None:
            uploads = list(dict.fromkeys([self, *_pending.by_device.pop(self._device, ())]))
            flat = [upload._values.ravel() for upload in uploads]
            sent = torch.from_numpy(np.concatenate(flat)).to(self._device)
            for upload, part in zip(uploads, sent.split(list(map(len, flat))), strict=True):
                upload._tensor = part.view(upload._values.shape)
        assert self._tensor is not None
        return self._tensor


def rows_of(tensor: Tensor, indices: Iterable[int]) -> Tensor:
    """`tensor[indices]`, by slices, which need no upload."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] == index:
            runs[-1][1] += 1
        else:
            runs.append([index, index + 1])
    return torch.cat([tensor[start:end] for start, end in runs or [[0, 0]]])
