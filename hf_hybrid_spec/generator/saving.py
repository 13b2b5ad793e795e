"""A generator's folder: its predictor's files, its settings and, if asked for, its history."""

import json
import warnings
from pathlib import Path
from typing import Any, Unpack

from hf_hybrid_spec.drafters.companion.memory import CompanionTables
from hf_hybrid_spec.generator.arguments import resolve_sources
from hf_hybrid_spec.policy.estimation.card import GENERATOR_USAGE
from hf_hybrid_spec.policy.estimation.predictor import PayoffPredictor, parts_of
from hf_hybrid_spec.policy.sources.history import History, store_of
from hf_hybrid_spec.session.setup import Setup
from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.storage.files import PathLike, check_version

FORMAT_VERSION = 1
SETTINGS, HISTORY = "generator_config.json", "history.safetensors"
COMPANION = "companion.safetensors"
_PLAIN = (
    "sources",
    "policy",
    "threshold",
    "max_draft_tokens",
    "fast_linear",
    "assistant_early_exit",
)


def files(setup: Setup, name: str, include_history: bool) -> dict[str, bytes]:
    policy, speculator = setup.policy, setup.speculator
    history, tables = speculator.history, setup.companion_tables
    if include_history and history is None:
        raise ValueError("`include_history` needs a history, and this generator keeps none.")
    available = resolve_sources(None, setup.assistant is not None or bool(setup.early_exit))
    is_default = not setup.names_self and policy.sources == available
    config = {
        "format_version": FORMAT_VERSION,
        "sources": None if is_default else sorted(policy.sources),
        "policy": policy.policy,
        "threshold": float(policy.threshold),
        "max_draft_tokens": int(policy.max_draft_tokens),
        "fast_linear": setup.fast_linear,
        "assistant_early_exit": setup.early_exit,
        "cost": policy.cost and policy.cost.points,
        "history_max_tokens": history and history.max_tokens,
        "history_included": bool(include_history),
        "companion_included": bool(tables),
    }
    result = parts_of(speculator.predictor).files(name, GENERATOR_USAGE)
    if include_history and history is not None:
        result[HISTORY] = store_of(history).to_bytes(setup.tokenizer)
    if tables:
        result[COMPANION] = tables.to_bytes()
    return result | {SETTINGS: hub.as_json(config)}


def save(setup: Setup, folder: Path, include_history: bool) -> None:
    hub.save(folder, files(setup, folder.resolve().name, include_history))
    if not include_history and (folder / HISTORY).exists():
        warnings.warn(
            f"{folder / HISTORY} is left from an earlier save. It will not be loaded, but it holds "
            "generated text: delete it before you share the folder.",
            stacklevel=3,
        )


def load(
    name_or_path: PathLike, given: dict[str, Any], **download: Unpack[hub.Download]
) -> tuple[dict[str, Any], CompanionTables]:
    """The saved arguments, of which a predictor's folder has only one, and companion tables."""
    names = [hub.CONFIG, hub.WEIGHTS, SETTINGS, HISTORY, COMPANION]
    folder = hub.fetch(name_or_path, names, **download)
    options: dict[str, Any] = {"predictor": PayoffPredictor.from_pretrained(folder)}
    tables = CompanionTables()
    if not (folder / SETTINGS).exists():
        return options, tables
    try:
        config = json.loads((folder / SETTINGS).read_bytes())
        check_version(config["format_version"], FORMAT_VERSION)
        options |= {key: config[key] for key in _PLAIN}
        options["cost"] = config["cost"] and {int(k): time for k, time in config["cost"].items()}
        most, included = config["history_max_tokens"], config["history_included"]
        has_tables = config["companion_included"]
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / SETTINGS} is cut short or damaged ({error!r}).") from error
    except ValueError as error:
        raise ValueError(f"Cannot load {folder / SETTINGS}: {error}.") from error
    if included and "history" not in given:
        options["history"] = History.load(folder / HISTORY, given.get("tokenizer"))
    else:
        options["history"] = History(most) if most else False
    if has_tables:
        tables.read(folder / COMPANION)
    return options, tables
