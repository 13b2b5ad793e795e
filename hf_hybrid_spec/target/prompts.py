"""The prompts of one prefill as generate() prepares them, with their padding and their media."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig

from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.inputs import ExtraInputs, Names

_PIXELS = ("pixel_values", "pixel_values_images", "pixel_values_videos", "image_patches")
_PLACEHOLDER = re.compile(r".*(image|img|video|audio|vision|patch).*_(id|index)")


class MediaKey(NamedTuple):
    digest: bytes  # of the media, and of the prompt up to `end`
    start: int  # this many tokens come before them, which are run as in a prompt of text alone
    end: int  # only text follows this many tokens
    can_be_cut: bool  # whether we know all the inputs that have a value for each token


@dataclass
class Prompts:
    ids: Tensor
    config: Any  # the call's GenerationConfig
    inputs: dict[str, Any]  # the model's other inputs, with the cache
    names: Names
    source: Tensor | None = None  # what an encoder was given
    media: dict[str, Any] = field(default_factory=dict)  # as the caller passed them
    has_raw_images: bool = False  # whether generate() was kept from encoding those in `inputs`

    @cached_property
    def mask(self) -> Tensor:
        """The boolean mask, on the CPU. It is wider than the ids if they leave out cached text."""
        mask = self.inputs.get(self.names.mask)
        return (torch.ones_like(self.ids) if mask is None else mask).cpu() != 0

    @cached_property
    def positions(self) -> Tensor | None:
        positions = self.inputs.get(self.names.positions)
        return None if positions is None else positions.cpu()

    @property
    def is_padded(self) -> bool:
        return not self.mask.all()

    @property
    def has_holes(self) -> bool:
        """Whether any padding comes after a token."""
        return bool((self.mask[:, :-1] > self.mask[:, 1:]).any())

    @property
    def has_usual_positions(self) -> bool:
        """Whether each row's tokens are numbered from 0."""
        mask, positions = self.mask, self.positions
        return positions is None or (
            positions.shape[-1] == mask.shape[1]
            and not ((positions != positions_of(mask)) & mask).any()
        )

    def wants_cache(self, keyword: str) -> bool:
        """Whether the caller will see the cache, which is the input of this name."""
        cache = self.inputs[keyword]
        return bool(self.config.return_dict_in_generate or compat.is_users_cache(cache))

    def rows(self) -> list[list[int]]:
        """The ids without their padding."""
        masks = self.mask[:, self.mask.shape[1] - self.ids.shape[1] :]
        return [ids[mask].tolist() for ids, mask in zip(self.ids.cpu(), masks, strict=True)]

    def source_texts(self, vocab_size: int) -> list[list[int]]:
        """For each row, the tokens that an encoder has read. They are none if it read no text."""
        source = self.source
        mask = self.inputs.get("attention_mask")
        rows = len(self.ids)
        if source is None or source.is_floating_point() or source.ndim > 2:
            return [[]] * rows
        source = source.repeat_interleave(rows // len(source), 0).cpu()
        known = (source >= 0) & (source < vocab_size)
        if mask is not None and mask.shape == known.shape:
            known &= mask.cpu() != 0
        return [ids[is_known].tolist() for ids, is_known in zip(source, known, strict=True)]

    def encode_images(self, module: Any) -> None:
        """Do to the inputs what generate() would have done, had it seen the images."""
        if self.has_raw_images:
            encoded = compat.encode_media(module, self.media | self.inputs)
            self.inputs.clear()
            self.inputs.update(encoded)
            self.has_raw_images = False

    def cut(self, first: int, stop: int, extra: ExtraInputs, has_media: bool) -> "Prompts":
        """These columns of one row as a prompt of their own, on the same cache."""
        left_out = () if has_media else extra.prompt
        inputs = {name: value for name, value in self.inputs.items() if name not in left_out}
        # Encoding the images fills a dictionary that is already there.
        inputs |= {name: dict(value) for name, value in inputs.items() if type(value) is dict}
        if inputs.get(self.names.mask) is None and stop - first < self.ids.shape[1]:
            # A prefill tells by the mask whether the ids include those that are cached.
            inputs[self.names.mask] = torch.ones_like(self.ids)
        for name in self.names.mask, self.names.positions, *extra.types:
            if inputs.get(name) is not None:
                inputs[name] = inputs[name][..., first:stop]
                if first and name == self.names.positions:
                    inputs[name] = inputs[name] - first
        is_raw = self.has_raw_images and has_media
        return replace(self, ids=self.ids[:, first:stop], inputs=inputs, has_raw_images=is_raw)

    def media_key(self, marks: set[int], extra: ExtraInputs) -> MediaKey | None:
        """The key of one row's media, or None unless only text follows the last placeholder.

        `marks` are the placeholders' tokens.
        """
        tokens = self.ids[0].tolist()
        end = max((index + 1 for index, token in enumerate(tokens) if token in marks), default=0)
        if not 0 < end < len(tokens) or "inputs_embeds" in self.media:
            return None
        if any((types[:, end:] != types[:, -1:]).any() for types in extra.types.values()):
            return None
        inputs = self.media | {name: types[:, : end + 1] for name, types in extra.types.items()}
        if self.positions is not None:
            if (self.positions[..., end:].diff() != 1).any():
                return None
            inputs["positions"] = self.positions[..., : end + 1]
        digest = hashlib.sha256(repr(tokens[:end]).encode())
        for part in tree_leaves(sorted(inputs.items())):
            if isinstance(part, Tensor):
                data = part.detach().cpu().contiguous().view(-1).view(torch.uint8)
                digest.update(data.numpy().data)
                part = part.dtype, part.shape
            digest.update(repr(part).encode())
        media = [value for name, value in self.media.items() if name not in extra.types]
        shapes = (getattr(leaf, "shape", ()) for leaf in tree_leaves(media))
        can_be_cut = all(shape[:2] != self.ids.shape for shape in shapes)
        start = next(index for index, token in enumerate(tokens) if token in marks)
        is_text = all((types[:, :start] == types[:, -1:]).all() for types in extra.types.values())
        if is_text and self.positions is not None:
            is_text = bool((self.positions[..., :start] == torch.arange(start)).all())
        return MediaKey(digest.digest(), start if is_text and can_be_cut else 0, end, can_be_cut)


def images_to_withhold(module: Any, config: Any, media: dict[str, Any]) -> dict[str, Any]:
    """The images to keep from generate(), so that they are encoded only if they are needed.

    Newer Transformers encodes images before it decodes, but a known prefix needs no encoding.
    """
    can_wait = (
        not module.config.is_encoder_decoder
        and config.num_return_sequences == 1
        and "mm_encoder_outputs" not in media
        and module.main_input_name not in _PIXELS
    )
    images = {name: media[name] for name in _PIXELS if name in media}
    return images if images and can_wait and compat.encodes_media_first(module) else {}


def placeholders(config: PreTrainedConfig) -> set[int]:
    """The tokens that stand for media, or mark where they begin and end."""
    found = set[int]()
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            found |= placeholders(value)
        elif type(value) is int and _PLACEHOLDER.fullmatch(name):
            found.add(value)
    return found


def positions_of(mask: Tensor) -> Tensor:
    return (mask.long().cumsum(1) - 1).clamp(min=0)
