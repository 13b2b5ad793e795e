"""The frozen target's features and predictions for each text, kept on disk between epochs."""

import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from hf_hybrid_spec.drafters.eagle3.config import HeadConfig
from hf_hybrid_spec.drafters.eagle3.matching import tap_for
from hf_hybrid_spec.storage.files import write_file
from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.training.eagle3.texts import Text

TOP = 64  # of the target's distribution over the draft vocabulary, the tokens that are kept
_FREE_BYTES = 10 * 2**30  # with less disk than this left, examples are recomputed


class Teacher:
    def __init__(
        self, target: Any, config: HeadConfig, vocabulary: Tensor, folder: Path | None
    ) -> None:
        self._tap = tap_for(config, target)
        self._model = CausalLM(target, tap=self._tap)
        self._vocabulary = vocabulary.to(self._model.device)
        self._folder = folder

    @torch.no_grad()
    def example(self, number: int, text: Text) -> dict[str, Tensor]:
        """What the head is given for one text, and what it is to predict.

        Row t has the features at t and the embedding of token t + 1.
        `tokens` and `shares` are the target's view of token t + 2, for the last rows only.
        """
        device = self._model.device
        ids = torch.from_numpy(text.ids).long()[:-1]
        path = None if self._folder is None else self._folder / f"{number}.safetensors"
        if path and path.exists():
            example = safetensors.torch.load_file(path)
        else:
            example = self._compute(ids, len(text.ids) - text.start)
            if path and shutil.disk_usage(path.parent).free > _FREE_BYTES:
                write_file(path, safetensors.torch.save(example))
        embedded = self._model.module.get_input_embeddings()(ids[1:].to(device))
        example = {name: tensor.to(device) for name, tensor in example.items()}
        return example | {"features": example["features"].float(), "embedded": embedded.float()}

    def _compute(self, ids: Tensor, predicted: int) -> dict[str, Tensor]:
        model = self._model
        positions = torch.arange(len(ids))[None]
        logits = model([0], ids[None], None, positions, model.new_cache(), predicted)[0]
        features = self._tap.take()
        assert features is not None
        top = logits[:, self._vocabulary].topk(min(TOP, len(self._vocabulary)))
        return {
            "features": features[0, :-1].to("cpu", torch.bfloat16),
            "tokens": top.indices.cpu(),
            "shares": top.values.float().softmax(1).cpu(),
        }
