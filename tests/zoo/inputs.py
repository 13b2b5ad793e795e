"""Random inputs for any model, with an image in each row for those that take one."""

import inspect
from contextlib import suppress

import torch
from torch.utils._pytree import tree_leaves

from tests import tiny


def text_or_speech(model, *lengths):
    name, config = model.main_input_name, model.config
    random = torch.Generator().manual_seed(1)
    if name == "pixel_values":
        size = (getattr(config, "vision_config", None) or config.encoder).image_size
        shape = 3, size, size
    elif name == "input_features" and config.is_encoder_decoder:
        shape = {"whisper": (80, 3000), "speech_to_text": (100, 80)}.get(config.model_type)
        bins = getattr(getattr(config, "encoder_config", None), "num_mel_bins", 160)
        shape = shape or (100, bins)
    elif name != "input_ids" and config.is_encoder_decoder:
        shape = (4000,)
    else:
        inputs = tiny.prompts(*lengths, vocab=190)
        return inputs | {"input_ids": (inputs["input_ids"] + 10) * inputs["attention_mask"]}
    return {name: torch.randn(len(lengths), *shape, generator=random)}


def with_images(model, *lengths, seed=0, text_seed=0):
    """The first layout of pixels that plain decoding accepts, or None. Text follows each image."""
    text = tiny.prompts(*lengths, vocab=190, seed=text_seed)
    for layout in _layouts(model.config, len(lengths), torch.Generator().manual_seed(seed)):
        with suppress(Exception), torch.no_grad():
            inputs = layout() | _around_placeholders(model, text, layout())
            model.generate(**inputs, max_new_tokens=2)
            return inputs
    return None


def _layouts(config, rows, random):
    vision = getattr(config, "vision_config", config)
    sizes = [getattr(vision, name, None) for name in ("image_size", "patch_size")]
    size, patch = (sides[0] if isinstance(sides, list | tuple) else sides for sides in sizes)
    seed = random.initial_seed()

    def pixels(*shape):
        return torch.rand(shape, generator=random.manual_seed(seed))

    def patches(*shape):
        grids = torch.tensor([[1, 4, 8]] * rows)
        return {"pixel_values": pixels(32 * rows, *shape), "image_grid_thw": grids}

    def sized(*tiles):
        sizes = torch.tensor([[size, size]] * rows)
        return {"pixel_values": pixels(rows, *tiles, 3, size, size), "image_sizes": sizes}

    def positioned():
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(rows, 1, 1)
        return {"pixel_values": pixels(rows, 36, 3 * patch**2), "image_position_ids": places}

    def tiled():
        tiles = vision.max_num_tiles
        return {
            "pixel_values": pixels(rows, 1, tiles, 3, size, size),
            "aspect_ratio_ids": torch.ones(rows, 1, dtype=torch.long),
            "aspect_ratio_mask": torch.ones(rows, 1, tiles, dtype=torch.long),
        }

    frames = getattr(vision, "temporal_patch_size", 1)
    return [
        lambda: patches(3 * frames * patch**2),
        lambda: patches(3, patch, patch),
        lambda: {"pixel_values": pixels(rows, 3, size, size)},
        lambda: {"pixel_values": pixels(rows, 1, 3, size, size)},
        lambda: {"pixel_values_images": pixels(rows, 3, size, size)},
        *(lambda tiles=tiles: sized(*tiles) for tiles in ((), (16,))),
        positioned,
        tiled,
    ]


def _around_placeholders(model, text, media):
    """Each row gets its placeholders after its first two tokens."""
    config, rows = model.config, len(text["input_ids"])
    token, count = getattr(config, "image_token_id", None), 1
    if token is None:
        count = 0
    elif "aspect_ratio_ids" not in media:
        encoder = model if hasattr(model, "get_image_features") else model.base_model
        features = tree_leaves(encoder.get_image_features(**media, return_dict=True).pooler_output)
        count = sum(feature[..., 0].numel() for feature in features) // rows
    texts = [(ids[mask > 0] + 10).tolist() for ids, mask in zip(*text.values(), strict=True)]
    start = getattr(config, "vision_start_token_id", 21)
    texts = [[20, start] + [token] * count + tokens for tokens in texts]
    width = max(map(len, texts))
    ids = torch.tensor([[0] * (width - len(tokens)) + tokens for tokens in texts])
    inputs, is_image = {"input_ids": ids, "attention_mask": (ids > 0).long()}, (ids == token) * 1
    takes = inspect.signature(model.forward).parameters
    inputs |= {name: is_image for name in ("token_type_ids", "mm_token_type_ids") if name in takes}
    if "aspect_ratio_ids" in media:  # the last tile is padding
        seen = torch.ones(*ids.shape, *media["aspect_ratio_mask"].shape[1:], dtype=torch.long)
        inputs["cross_attention_mask"] = seen * (torch.arange(seen.shape[-1], 0, -1) > 1)
    return inputs
