"""All that a generator keeps of its companion, and the one way in from the rest of the package."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.companion.blend import CompanionBlend
from hf_hybrid_spec.drafters.companion.model import ModelCompanion
from hf_hybrid_spec.drafters.companion.reviser import CompanionReviser
from hf_hybrid_spec.drafters.companion.table import AgreementTable
from hf_hybrid_spec.policy.protocols import Reviser

_STORED_NAMES = {False: "greedy", True: "sampled"}


class CompanionTables(dict[bool, CompanionBlend]):
    """What the companion's agreement has meant, by whether the calls sampled."""

    def __missing__(self, sample: bool) -> CompanionBlend:
        return self.setdefault(sample, CompanionBlend())

    def reviser(self, drafter: BaseDrafter, companion: BaseDrafter, sample: bool) -> Reviser:
        """The companion as one call's policy sees it."""
        return CompanionReviser(ModelCompanion(drafter, companion), self[sample])

    def fit(self, sample: bool, samples: np.ndarray) -> AgreementTable:
        """Start a table afresh from `samples` [n, 3] of S, A and acceptance, and return it."""
        table = AgreementTable(samples)
        self[sample] = CompanionBlend(table)
        return table

    def to_bytes(self) -> bytes:
        arrays = {name: self[sample].table.samples.copy() for sample, name in _STORED_NAMES.items()}
        return safetensors.numpy.save(arrays)

    def read(self, path: Path) -> None:
        """Take the tables from a file that holds `to_bytes`."""
        try:
            tensors = safetensors.numpy.load(path.read_bytes())
            arrays = {sample: tensors[name] for sample, name in _STORED_NAMES.items()}
        except (safetensors.SafetensorError, KeyError) as error:
            raise ValueError(f"{path} is cut short or damaged ({error}).") from error
        for sample, samples in arrays.items():
            if samples.shape[1:] != (3,) or not ((samples >= 0) & (samples <= 1)).all():
                raise ValueError(f"{path} is damaged: it must hold rows of three shares.")
            self.fit(sample, samples)
