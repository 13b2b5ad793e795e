"""A history's contents as one safetensors file."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from hf_hybrid_spec.policy.draft import TopK
from hf_hybrid_spec.policy.sources.suffix_index import END
from hf_hybrid_spec.storage.files import check_version

FORMAT_VERSION = 1
_KEY = "hf-hybrid-spec history"
_PAD = -2  # fills rows to one length


@dataclass(frozen=True)
class Contents:
    max_tokens: int
    tokenizers: list[str]  # fingerprints
    tokens: np.ndarray  # the texts, oldest first, each closed by END
    recycled: list[tuple[tuple[int, ...], TopK]]  # oldest first

    def to_bytes(self) -> bytes:
        tops = [top for _, top in self.recycled]
        tensors = {
            "tokens": np.ascontiguousarray(self.tokens),
            "contexts": _padded([list(context) for context, _ in self.recycled], "<i4"),
            "top_ids": _padded([list(top) for top in tops], "<i4"),
            "top_probs": _padded([list(top.values()) for top in tops], "<f4"),
        }
        header = {
            "format_version": FORMAT_VERSION,
            "max_tokens": self.max_tokens,
            "tokenizers": self.tokenizers,
        }
        return save(tensors, {_KEY: json.dumps(header)})

    @classmethod
    def read(cls, path: Path) -> "Contents":
        if path.is_dir():
            raise ValueError("it is a folder; name a saved history, such as history.safetensors")
        try:
            with safe_open(path, "np") as file:
                if _KEY not in (file.metadata() or {}):
                    raise ValueError("it holds something else")
                header = json.loads(file.metadata()[_KEY])
                check_version(header["format_version"], FORMAT_VERSION)
                tokens, contexts, ids, probs = map(
                    file.get_tensor, ("tokens", "contexts", "top_ids", "top_probs")
                )
            # There may be more than `max_tokens`, if an earlier release lowered that and saved.
            if not (
                (tokens >= END).all()
                and (tokens[-1:] == END).all()
                and (tokens.ndim, tokens.dtype.kind, ids.dtype.kind) == (1, "i", "i")
                and (contexts.ndim, contexts.dtype.kind) == (2, "i")
                and contexts.shape[1] <= 3
                and all(
                    (array == array.astype(np.int32)).all() for array in (tokens, contexts, ids)
                )
                and ((ids >= 0) == ((probs >= 0) & (probs <= 1))).all()
            ):
                raise ValueError("its tensors are damaged")
            rows = zip(*map(_unpadded, (contexts, ids, probs)), strict=True)
            recycled = [
                (tuple(context), dict(zip(top_ids, top_probs, strict=True)))
                for context, top_ids, top_probs in rows
            ]
            return cls(header["max_tokens"], list(header["tokenizers"]), tokens, recycled)
        except (SafetensorError, KeyError, TypeError) as error:
            raise ValueError(f"it is cut short, damaged or no history ({error})") from error


def _padded(rows: list[list], dtype: str) -> np.ndarray:
    width = max(map(len, rows), default=0)
    padded = [row + [_PAD] * (width - len(row)) for row in rows]
    return np.array(padded, dtype).reshape(len(rows), width)


def _unpadded(array: np.ndarray) -> list[list]:
    return [[value for value in row if value != _PAD] for row in array.tolist()]
