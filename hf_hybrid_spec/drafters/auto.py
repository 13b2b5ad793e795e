"""Finding a drafter for a target whose user has named none. That is never an error."""

import logging
from dataclasses import dataclass, field
from typing import Any

from hf_hybrid_spec.drafters import published
from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.kind import ASSISTANT, Pairing
from hf_hybrid_spec.drafters.loading import kind_of, open_drafter, resolve_drafter
from hf_hybrid_spec.drafters.mtp.kind import MTP
from hf_hybrid_spec.drafters.mtp.stored import bytes_on_disk
from hf_hybrid_spec.machine import memory
from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.target.knowledge import Knowledge, knowledge_of
from hf_hybrid_spec.target.notices import Refusal, log_once

AUTO = "auto"  # as `assistant_model`
MEMORY_SHARE = 0.25  # of what is free, that a drafter may take if nobody has named it
_SAFE_FILES = "model*.safetensors"
_TOO_LARGE = (
    "The model's MTP layers did not draft, since they would take too much of the free memory. "
    f'To use them anyway, pass `{ASSISTANT}="{MTP}"`.'
)
_logger = logging.getLogger(__name__)


@dataclass
class Search:
    """What one look for a drafter has come to. It is not repeated while the model is attached."""

    drafter: Any = None
    advice: list[str] = field(default_factory=list)


def is_auto(drafter: Any) -> bool:
    return isinstance(drafter, str) and drafter == AUTO


def open_found(pairing: Pairing, may_download: bool, advice: list[str]) -> BaseDrafter | None:
    """The best published drafter if that may be downloaded, or else the target's MTP layers."""
    target = pairing.target
    if target is None or target.has_encoder:
        return None
    knowledge = knowledge_of(target.module)
    for look in [_published, _stored_layers] if may_download else [_stored_layers]:
        searches = knowledge.once(Search, dict[Any, Search])
        key = look, target.device, target.dtype
        if key not in searches:
            searches[key] = look(pairing)
        search = searches[key]
        if search.drafter is not None:
            try:
                return open_drafter(search.drafter, pairing)
            except Refusal:  # it cannot take this one call
                continue
            except Exception as error:  # such as a lack of memory on the target's device
                _logger.debug("A drafter could not be opened.", exc_info=True)
                search.drafter = None
                search.advice.append(f"A drafter for this model was left out: {error}")
        advice += search.advice
    return None


def let_go(knowledge: Knowledge) -> None:
    """Free the drafters that were found for a model. A later call looks again."""
    for key in Search, MTP:
        knowledge.made.pop(key, None)


def _stored_layers(pairing: Pairing) -> Search:
    if not (needed := bytes_on_disk(pairing.target)):
        return Search()
    if not _fits(needed, pairing):
        return Search(advice=[_TOO_LARGE])
    return Search(MTP)


def _published(pairing: Pairing) -> Search:
    names = published.drafters_for(pairing.target.module.name_or_path, may_download=True)
    search = Search() if names else Search(advice=["No published drafter is known for this model."])
    for name in names:
        try:
            search.drafter = _download(name, pairing)
        except Exception as error:  # it may be out of reach, damaged, or for another model
            _logger.debug("%s could not be loaded.", name, exc_info=True)
            cause = str(error).partition("\n")[0]
            search.advice.append(f"The drafter {name} was left out: {cause}")
        else:
            log_once(f"{name} drafts for this model.")
            break
    return search


def _download(name: str, pairing: Pairing) -> Any:
    """It is loaded from its folder, so that nothing else is fetched, such as a pickle."""
    folder = hub.download(name, [hub.CONFIG, _SAFE_FILES, f"{_SAFE_FILES}.index.json"])
    size = sum(file.stat().st_size for file in folder.glob(_SAFE_FILES))
    if not size:
        raise ValueError("it has no safetensors.")
    if not _fits(size, pairing):
        raise MemoryError("it would take too much of the free memory. To use it, name it.")
    drafter = resolve_drafter(folder, ASSISTANT)
    kind_of(drafter).check(drafter, pairing)
    return drafter


def _fits(nbytes: int, pairing: Pairing) -> bool:
    return nbytes <= MEMORY_SHARE * memory.free_bytes(pairing.target.device)
