"""One pass over packed tokens: one upload, and one replay once its shape has a graph."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.attention import Attention, PooledLayers
from hf_hybrid_spec.backends.cuda.forward import packed_forward, with_kernels
from hf_hybrid_spec.backends.cuda.graphs import BUCKETS, bucket_of
from hf_hybrid_spec.backends.cuda.packing import PassShape, RowPiece, fields_of, pack
from hf_hybrid_spec.backends.cuda.plan import KernelPlan, band_of
from hf_hybrid_spec.backends.cuda.pool import Pool
from hf_hybrid_spec.backends.cuda.survey import Survey
from hf_hybrid_spec.engine.transfer import Upload
from hf_hybrid_spec.target.identity import Structure, has_parts, tensors_of
from hf_hybrid_spec.target.model import CausalLM, allows_tf32

# Switches of PyTorch that choose other kernels. Each release has only some of them.
_MATMUL_SWITCHES = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_FEW_LOGITS = 16  # as a prompt needs; its graph would otherwise hold a row for each of its tokens


@dataclass(frozen=True)
class Passes:
    """All that a model's passes need beside their tokens."""

    survey: Survey
    pool: Pool
    attention: Attention
    fingerprint: Hashable  # see `fingerprint_of`
    plan: KernelPlan | None = None  # None: without Triton
    may_replay: bool = True
    must_replay: bool = False  # for the check, which is to see what a graph gives

    def run(self, model: CausalLM, pieces: Sequence[RowPiece]) -> tuple[list[Tensor], bool]:
        """What `packed_forward` gives, and whether the pass was cold. The caller holds the pool."""
        tokens = bucket_of(sum(len(piece.nodes.tokens) for piece in pieces))
        has_bucket = tokens <= BUCKETS[-1]
        wanted = sum(len(piece.nodes.tokens[piece.nodes.skip :]) for piece in pieces)
        tiling, parts = self.attention.divide(pieces, tokens)
        logits = tokens if has_bucket else max(wanted, 1)
        if has_bucket and wanted <= _FEW_LOGITS < tokens // 4:
            logits = _FEW_LOGITS
        rows = 0 if self.survey.memory is None else tokens if has_bucket else len(pieces)
        shape = PassShape(tokens, logits, len(pieces[0].positions), tiling, rows)
        upload = Upload(pack(pieces, shape, parts).view(np.int64), model.device)
        graphs = self.pool.graphs
        buffer = graphs.load(upload.get().view(torch.int32), self.fingerprint)

        def work() -> list[Tensor]:
            fields = fields_of(buffer, shape)
            layers = PooledLayers(self.survey, self.pool.tensors, self.attention, fields, shape)
            with with_kernels(model, self.plan, self.survey.memory, fields):
                return packed_forward(model, self.survey.blank_cache, fields, layers)

        model.passes += 1
        if not (has_bucket and self.may_replay):
            return work(), False
        kernels = self.plan and (self.plan.covers[band_of(tokens)], self.plan.tile_bands)
        key = shape, self.attention.name, kernels, None if model.tap is None else model.tap.names
        return graphs.run_recorded(key, work) if self.must_replay else graphs.run(key, work)


def fingerprint_of(model: CausalLM, structure: Structure) -> Hashable:
    """All that a graph holds of a model: its code, its settings, and where its tensors lie."""
    matmul = torch.backends.cuda.matmul
    parts: list[Any] = [structure.key, torch.are_deterministic_algorithms_enabled()]
    parts += [getattr(matmul, switch, None) for switch in _MATMUL_SWITCHES]
    parts.append(allows_tf32())
    for tensor in filterfalse(has_parts, tensors_of(model.module, structure.tensors)):
        if tensor.device == model.device:
            parts += tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        elif not tensor.ndim:  # a kernel takes a number on the host by its value
            parts.append(tensor.item())
    return hash(tuple(parts))
