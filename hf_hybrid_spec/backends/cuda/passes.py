"""One pass over packed tokens: one upload, and one replay once its shape has a graph."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.backends.contract import Unrolling
from hf_hybrid_spec.backends.cuda.attention import Attention, PooledLayers, power_of_two
from hf_hybrid_spec.backends.cuda.forward import packed_forward, with_kernels
from hf_hybrid_spec.backends.cuda.graphs import BUCKETS, Work, bucket_of
from hf_hybrid_spec.backends.cuda.packing import Fields, PassShape, RowPiece, fields_of, pack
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
        shape, packed = self._laid_out(pieces)
        buffer = self._load(model, packed)
        model.passes += 1
        return self._launch(
            model, [shape], None, lambda: self._forward(model, fields_of(buffer, shape), shape)
        )

    def unroll(
        self, model: CausalLM, pieces: list[list[RowPiece]], plan: Unrolling
    ) -> tuple[list[Tensor], bool]:
        """As `Runner.unroll`. After the first pass, the pieces' tokens are only placeholders."""
        rows = bucket_of(len(plan.settings))
        shapes, arrays = zip(*(self._laid_out(each, rows) for each in pieces), strict=True)
        stride = power_of_two(max(map(len, arrays)))  # a graph holds where each pass starts
        packed = np.zeros((len(arrays), stride), np.int32)
        for line, array in zip(packed, arrays, strict=True):
            line[: len(array)] = array
        settings = plan.settings[np.arange(rows).clip(max=len(plan.settings) - 1)]
        buffer = self._load(
            model, np.concatenate([packed.ravel(), settings.view(np.int32).ravel()])
        )

        def work() -> list[Tensor]:
            on_device = (
                buffer[packed.size :].view(torch.int64)[: settings.size].view(settings.shape)
            )
            tokens, choices = None, []
            for number, shape in enumerate(shapes):
                fields = fields_of(buffer[number * stride :][:stride], shape)
                if tokens is not None:
                    fields = fields._replace(ids=tokens)
                tokens, choice = plan.choose(
                    self._forward(model, fields, shape)[0], number, on_device
                )
                choices.append(choice)
            return plan.outputs(choices)

        model.passes += 1
        return self._launch(model, shapes, (stride, settings.shape, plan.key), work)

    def _laid_out(
        self, pieces: Sequence[RowPiece], logits: int = 0
    ) -> tuple[PassShape, np.ndarray]:
        """Without a number of `logits`, the pass gets one that many passes share."""
        tokens = bucket_of(sum(len(piece.nodes.tokens) for piece in pieces))
        has_bucket = tokens <= BUCKETS[-1]
        if not logits:
            wanted = sum(len(piece.nodes.tokens[piece.nodes.skip :]) for piece in pieces)
            logits = tokens if has_bucket else max(wanted, 1)
            if has_bucket and wanted <= _FEW_LOGITS < tokens // 4:
                logits = _FEW_LOGITS
        tiling, parts = self.attention.divide(pieces, tokens)
        rows = 0 if self.survey.memory is None else tokens if has_bucket else len(pieces)
        shape = PassShape(tokens, logits, len(pieces[0].positions), tiling, rows)
        return shape, pack(pieces, shape, parts)

    def _load(self, model: CausalLM, packed: np.ndarray) -> Tensor:
        upload = Upload(packed.view(np.int64), model.device)
        return self.pool.graphs.load(upload.get().view(torch.int32), self.fingerprint)

    def _forward(self, model: CausalLM, fields: Fields, shape: PassShape) -> list[Tensor]:
        layers = PooledLayers(self.survey, self.pool.tensors, self.attention, fields, shape)
        with with_kernels(model, self.plan, self.survey.memory, fields):
            return packed_forward(model, self.survey.blank_cache, fields, layers)

    def _launch(
        self, model: CausalLM, shapes: Sequence[PassShape], detail: Hashable, work: Work
    ) -> tuple[list[Tensor], bool]:
        """`work` runs passes of these shapes. `detail` is all else that its graph would hold."""
        if not self.may_replay or any(shape.tokens > BUCKETS[-1] for shape in shapes):
            return work(), False
        plan, graphs = self.plan, self.pool.graphs
        kernels = plan and (*(plan.covers[band_of(s.tokens)] for s in shapes), plan.tile_bands)
        tapped = None if model.tap is None else model.tap.names
        key = *shapes, detail, self.attention.name, kernels, tapped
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
