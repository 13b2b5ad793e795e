"""A generator's folder: its predictor's files, its settings and, if asked for, its history."""

import json
import warnings
from pathlib import Path
from typing import Any, Unpack

from hf_hybrid_spec.drafting.history import History
from hf_hybrid_spec.estimation.card import GENERATOR_USAGE
from hf_hybrid_spec.estimation.predictor import PayoffPredictor
from hf_hybrid_spec.integration.settings import Settings, resolve_sources
from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.storage.files import PathLike, check_version

FORMAT_VERSION = 1
SETTINGS, HISTORY = "generator_config.json", "history.safetensors"
_PLAIN = ("sources", "policy", "threshold", "max_draft_tokens", "fast_linear")


def files(settings: Settings, name: str, include_history: bool) -> dict[str, bytes]:
    history = settings.history
    if include_history and history is None:
        raise ValueError("`include_history` needs a history, and this generator keeps none.")
    available = resolve_sources(None, settings.assistant is not None)
    config = {
        "format_version": FORMAT_VERSION,
        "sources": None if settings.sources == available else sorted(settings.sources),
        "policy": settings.policy,
        "threshold": float(settings.threshold),
        "max_draft_tokens": int(settings.max_draft_tokens),
        "fast_linear": settings.fast_linear,
        "cost": settings.cost and settings.cost.points,
        "history_max_tokens": history and history.max_tokens,
        "history_included": bool(include_history),
    }
    result = settings.predictor._files(name, GENERATOR_USAGE)
    if include_history and history is not None:
        result[HISTORY] = history._to_bytes(settings.tokenizer)
    return result | {SETTINGS: hub.as_json(config)}


def save(settings: Settings, folder: Path, include_history: bool) -> None:
    hub.save(folder, files(settings, folder.resolve().name, include_history))
    if not include_history and (folder / HISTORY).exists():
        warnings.warn(
            f"{folder / HISTORY} is left from an earlier save. It will not be loaded, but it holds "
            "generated text: delete it before you share the folder.",
            stacklevel=3,
        )


def load(
    name_or_path: PathLike, given: dict[str, Any], **download: Unpack[hub.Download]
) -> dict[str, Any]:
    """The generator's arguments, apart from those `given`. A predictor's folder has only one."""
    folder = hub.fetch(name_or_path, [hub.CONFIG, hub.WEIGHTS, SETTINGS, HISTORY], **download)
    options: dict[str, Any] = {"predictor": PayoffPredictor.from_pretrained(folder)}
    if not (folder / SETTINGS).exists():
        return options
    try:
        config = json.loads((folder / SETTINGS).read_bytes())
        check_version(config["format_version"], FORMAT_VERSION)
        options |= {key: config[key] for key in _PLAIN}
        options["cost"] = config["cost"] and {int(k): time for k, time in config["cost"].items()}
        most, included = config["history_max_tokens"], config["history_included"]
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / SETTINGS} is cut short or damaged ({error!r}).") from error
    except ValueError as error:
        raise ValueError(f"Cannot load {folder / SETTINGS}: {error}.") from error
    if included and "history" not in given:
        options["history"] = History.load(folder / HISTORY, given.get("tokenizer"))
    else:
        options["history"] = History(most) if most else False
    return options
