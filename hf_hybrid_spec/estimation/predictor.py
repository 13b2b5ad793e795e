"""The payoff predictor, and the folder that stores one."""

import functools
import json
import os
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from hf_hybrid_spec.estimation.chain_features import CHAIN_FEATURES
from hf_hybrid_spec.estimation.network import Network
from hf_hybrid_spec.estimation.node_features import NODE_FEATURES

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
_FEATURES = {"chain": list(CHAIN_FEATURES), "node": list(NODE_FEATURES)}


class PayoffPredictor:
    """Predicts how much of a free draft the target will accept. Make one with `from_pretrained`.

    One network, the paper's, gives the accepted length of a suffix chain. Another gives the
    log-odds that a single node is accepted once its parent is, which is what a tree needs.
    """

    def __init__(self, chain: Network, node: Network) -> None:
        self._chain, self._node = chain, node

    @classmethod
    @functools.cache
    def default(cls) -> "PayoffPredictor":
        """The predictor that ships in the package."""
        return cls.from_pretrained(Path(__file__).with_name("default"))

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str]) -> "PayoffPredictor":
        """Load from a folder, or from a repository on the Hugging Face Hub."""
        folder = Path(name_or_path)
        if not folder.is_dir():
            try:
                folder = Path(
                    snapshot_download(str(name_or_path), allow_patterns=[CONFIG, WEIGHTS])
                )
            except Exception as error:
                raise OSError(
                    f"`predictor` {str(name_or_path)!r} is neither a folder nor a Hub repository "
                    f"that can be read: {error}"
                ) from error
        try:
            config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
            _check(config)
            tensors = load_file(folder / WEIGHTS)
            return cls(*(Network.from_tensors(tensors, n, len(f)) for n, f in _FEATURES.items()))
        except (FileNotFoundError, SafetensorError, ValueError) as error:
            raise ValueError(f"Cannot load a `predictor` from {name_or_path}: {error}.") from error

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write config.json and model.safetensors. Each file is replaced whole or not at all."""
        config = {"format_version": FORMAT_VERSION, "features": _FEATURES}
        files = {
            WEIGHTS: save(self._chain.tensors("chain") | self._node.tensors("node")),
            CONFIG: json.dumps(config, indent=2).encode() + b"\n",
        }
        check_destination(Path(folder))
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            for name, data in files.items():
                Path(staging, name).write_bytes(data)
                os.replace(Path(staging, name), Path(folder, name))


def check_destination(folder: Path) -> None:
    """A language model's folder has the same file names, and must not be overwritten."""
    config = folder / CONFIG
    if folder.is_file() or (config.exists() and b'"format_version"' not in config.read_bytes()):
        raise ValueError(f"{folder} holds something that is not a predictor; choose a new folder.")


def _check(config: object) -> None:
    if not isinstance(config, dict) or "format_version" not in config:
        raise ValueError(f"its {CONFIG} is not a predictor's")
    if config["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"this release reads format {FORMAT_VERSION}, not {config['format_version']!r}; "
            "upgrade hf-hybrid-spec"
        )
    if config.get("features") != _FEATURES:
        raise ValueError("it was trained on other features; train it again")
