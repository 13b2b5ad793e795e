"""Which published drafters there are for a model, by its name or the name of its base.

published.json lists them, with each model's best first, and with the page that names each.
"""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import metadata_load

from hf_hybrid_spec.storage import hub

# What the name of a quantized copy has after its model's, such as "-unsloth-bnb-4bit".
_FORMATS = r"awq|gptq|bnb|unsloth|quantized|dynamic|\d+bit|int\d|(nv|mx)?fp\d+|bf16|w\d+a\d+"
_OF_A_COPY = re.compile(rf"^meta-|([-_.]({_FORMATS}))+$")
_IN_THE_CACHE = re.compile(r"models--.+?--([^/\\]+)[/\\]snapshots")
_MOST_BASES = 4  # of a quantized copy of a fine-tune of a fine-tune, say


def drafters_for(name_or_path: str, may_download: bool) -> list[str]:
    """The Hub ids for the model itself, or else for its nearest base that has any."""
    for name in _lineage(name_or_path, may_download):
        if drafters := _table().get(_short_name(name)):
            return drafters
    return []


@functools.cache
def _table() -> dict[str, list[str]]:
    table = dict[str, list[str]]()
    for entry in json.loads(Path(__file__).with_suffix(".json").read_bytes()):
        table.setdefault(_short_name(entry["model"]), []).append(entry["drafter"])
    return table


def _short_name(name: str) -> str:
    """Without its owner or its parent folders, since mirrors and downloads keep only the rest."""
    cached = _IN_THE_CACHE.search(name)
    return _OF_A_COPY.sub("", (cached[1] if cached else Path(name).name).lower())


def _lineage(name: str, may_download: bool) -> Iterator[str]:
    """The name, and then each base that a model card gives."""
    base: str | None = name
    for _ in range(1 + _MOST_BASES):
        if not base:
            return
        yield base
        base = _base_in_card(base, may_download)


def _base_in_card(name: str, may_download: bool) -> str | None:
    try:
        card = hub.download(name, [hub.CARD], local_files_only=not may_download) / hub.CARD
        bases = (metadata_load(card) or {}).get("base_model")
    except Exception:  # there is no card, or it is not as the Hub wants it
        return None
    base = bases[0] if isinstance(bases, list) and len(bases) == 1 else bases  # a merge has several
    return base if isinstance(base, str) else None
