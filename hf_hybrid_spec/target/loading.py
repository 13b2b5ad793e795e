"""Loading tokenizers and models by name. `argument` is what an error calls the name.

A name may also be that of a PEFT adapter, or of a checkpoint that was saved quantized.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    GenerationMixin,
)
from xxhash import xxh3_128

from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.storage.extras import import_extra
from hf_hybrid_spec.target.adapters import add_adapter, check_keys
from hf_hybrid_spec.target.vocabulary import has_vocabulary

ADAPTER_CONFIG, _QUANTO_MAP = "adapter_config.json", "quanto_qmap.json"
_WEIGHTS = "model*.safetensors", "pytorch_model*"
_WEIGHT_FILES = (
    ("model*.safetensors", "adapter_model.safetensors"),
    ("pytorch_model*.bin", "adapter_model.bin"),
)
_TOKENIZER, _GENERATION = "tokenizer_config.json", "generation_config.json"


class LoadError(OSError, ValueError):
    """Transformers raises either for a name that it cannot load, and callers catch either."""


@contextmanager
def loading(argument: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged or foreign folder fails in many ways
        raise LoadError(
            f"Cannot load {argument} {name!r}, as a Hub id or a folder: {error}"
        ) from error


def load_tokenizer(name: str, argument: str = "--model") -> Any:
    with loading(argument, name):
        home = name if stored_config(name, _TOKENIZER) else (base_of(name) or name)
        tokenizer = AutoTokenizer.from_pretrained(home, trust_remote_code=False)
        if not has_vocabulary(tokenizer):
            raise ValueError("it has no tokenizer")
        return tokenizer


def load_config(name: str) -> Any:
    with loading("--model", name):
        config = AutoConfig.from_pretrained(base_of(name) or name, trust_remote_code=False)
        return config.get_text_config(decoder=True)


def stored_config(name: str, file: str = hub.CONFIG) -> dict[str, Any]:
    """One of a checkpoint's JSON files. It is empty if unreadable, and loading then says why."""
    try:
        return dict(json.loads((hub.download(name, [file]) / file).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def base_of(name: str) -> str | None:
    """The model that an adapter adapts, or None if the name is a model's.

    A folder that holds both an adapter and a model's weights is one that Transformers loads whole.
    """
    has_weights = any(any(Path(name).glob(pattern)) for pattern in _WEIGHTS)
    if has_weights:
        return None
    adapter = stored_config(name, ADAPTER_CONFIG)
    if not adapter:
        return None
    base = adapter.get("base_model_name_or_path")
    if not base:
        raise ValueError(f"its {ADAPTER_CONFIG} has no `base_model_name_or_path`; add it")
    if not stored_config(base):
        raise ValueError(f"it adapts {base!r}, which cannot be found; correct its {ADAPTER_CONFIG}")
    return str(base)


def load_model(
    name: str, argument: str, dtype: str | None, device: str | None, auto: Any = None
) -> Any:
    """Loads a model or an adapter, by the class `auto` or else by the checkpoint's own."""
    place = pick_device(device)
    with loading(argument, name):
        base = base_of(name)
        model = _checkpoint(base or name, pick_dtype(dtype, str(place)), place, auto)
        if base is not None:
            add_adapter(model, name)
            with_generation_config(model, name)
        return model


def weights_digest(name: str) -> str:
    """A hash of the files that hold a model's weights, and its base's if it is an adapter."""
    with loading("--model", name):
        digest = xxh3_128()
        for home in filter(None, [name, base_of(name)]):
            for path in _weight_files(home):
                with open(path, "rb") as file:
                    hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()


def _weight_files(name: str) -> list[Path]:
    """The files that Transformers reads, which are `.bin` only where there are no safetensors."""
    for patterns in _WEIGHT_FILES:
        folder = hub.download(name, list(patterns))
        if paths := sorted(path for pattern in patterns for path in folder.glob(pattern)):
            return paths
    return []


def _class_of(name: str) -> Any:
    """The class that the checkpoint was saved from, so that every command runs the same model."""
    saved = next(iter(stored_config(name).get("architectures") or ()), "")
    kind = getattr(transformers, str(saved), None)
    generates = isinstance(kind, type) and issubclass(kind, GenerationMixin)
    return kind if generates else AutoModelForCausalLM


def _checkpoint(name: str, dtype: str, place: torch.device, auto: Any) -> Any:
    if stored_config(name, _QUANTO_MAP):  # Transformers cannot read these; they keep their dtype
        quanto = import_extra("optimum.quanto", "quanto")
        model = quanto.QuantizedModelForCausalLM.from_pretrained(name, trust_remote_code=False)
        return with_generation_config(model._wrapped, name).to(place)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": False}
    is_quantized = bool(stored_config(name).get("quantization_config"))
    if is_quantized:  # such a model may refuse to be moved
        options["device_map"] = place
    kind = auto or _class_of(name)
    model, report = kind.from_pretrained(name, output_loading_info=True, **options)
    if stored_config(
        name, ADAPTER_CONFIG
    ):  # it lies beside the weights, and Transformers has loaded it
        check_keys(report["unexpected_keys"], ())
    return model if is_quantized else model.to(place)


def with_generation_config(model: Any, name: str) -> Any:
    if stored_config(name, _GENERATION):
        model.generation_config = GenerationConfig.from_pretrained(name)
    return model


def pick_dtype(name: str | None, device: str) -> str:
    return name or ("float32" if device.startswith("cpu") else "auto")


def pick_device(name: str | None) -> torch.device:
    if name is None:
        if not torch.accelerator.is_available():
            return torch.device("cpu")
        return torch.accelerator.current_accelerator() or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"--device {name!r} is not available: {str(error).splitlines()[0]}"
        ) from None
