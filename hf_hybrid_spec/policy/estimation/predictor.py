"""The payoff predictor, and the folder that stores one."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from safetensors import SafetensorError
from safetensors.numpy import load, save

from hf_hybrid_spec.policy.estimation.card import PREDICTOR_USAGE, card
from hf_hybrid_spec.policy.estimation.chain_features import CHAIN_FEATURES
from hf_hybrid_spec.policy.estimation.network import PayoffNetwork
from hf_hybrid_spec.policy.estimation.node_features import NODE_FEATURES
from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.storage.files import PathLike, check_version
from hf_hybrid_spec.storage.hub import CARD, CONFIG, WEIGHTS

FORMAT_VERSION = 1
_FEATURES = {"chain": list(CHAIN_FEATURES), "node": list(NODE_FEATURES)}


class Parts(NamedTuple):
    chain: PayoffNetwork
    node: PayoffNetwork
    about: dict[str, Any]  # its data and figures, for the card

    def files(self, name: str, usage: str = PREDICTOR_USAGE) -> dict[str, bytes]:
        config = {"library": hub.LIBRARY, "format_version": FORMAT_VERSION, "features": _FEATURES}
        return {
            WEIGHTS: save(self.chain.tensors("chain") | self.node.tensors("node")),
            CONFIG: hub.as_json(config | {"about": self.about}),
            CARD: card(self.about, _FEATURES, usage.format(name=json.dumps(name))).encode(),
        }


class PayoffPredictor:
    """Predicts how much of a free draft the target will accept. Make one with `from_pretrained`.

    One network, the paper's, gives the accepted length of a suffix chain. Another gives the
    log-odds that a single node is accepted once its parent is, which is what a tree needs.
    """

    def __init__(
        self, chain: PayoffNetwork, node: PayoffNetwork, about: dict[str, Any] | None = None
    ) -> None:
        self._parts = Parts(chain, node, about or {})

    @classmethod
    @functools.cache
    def default(cls) -> "PayoffPredictor":
        """The predictor that ships in the package."""
        return cls.from_pretrained(Path(__file__).with_name("default"))

    @classmethod
    def from_pretrained(
        cls, name_or_path: PathLike, **options: Unpack[hub.Download]
    ) -> "PayoffPredictor":
        """Load from a folder or the Hub: `revision`, `token`, `cache_dir`, `local_files_only`."""
        try:
            folder = hub.fetch(name_or_path, [CONFIG, WEIGHTS], **options)
        except OSError as error:
            raise OSError(f"`predictor`: {error}") from error
        try:
            config = _read_config(folder / CONFIG)
            tensors = load((folder / WEIGHTS).read_bytes())
            chain = PayoffNetwork.from_tensors(tensors, "chain", len(CHAIN_FEATURES))
            node = PayoffNetwork.from_tensors(tensors, "node", len(NODE_FEATURES))
            return cls(chain, node, config.get("about"))
        except (FileNotFoundError, SafetensorError, ValueError) as error:
            raise ValueError(f"Cannot load a `predictor` from {name_or_path}: {error}.") from error

    def save_pretrained(self, folder: PathLike) -> None:
        """Write config.json, model.safetensors and a model card: all of them, or none."""
        hub.save(folder, self._parts.files(Path(folder).resolve().name))

    def push_to_hub(self, repo_id: str, **options: Unpack[hub.PushOptions]) -> str:
        """Upload the same files: `revision`, `token`, `private`, `commit_message`."""
        return hub.push(repo_id, self._parts.files(repo_id), **options)


def parts_of(predictor: PayoffPredictor) -> Parts:
    return predictor._parts


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError:
        raise ValueError(f"its {CONFIG} is cut short or damaged") from None
    if not (isinstance(config, dict) and config.get("library") == hub.LIBRARY):
        raise ValueError(f"its {CONFIG} is not a predictor's")
    check_version(config.get("format_version"), FORMAT_VERSION)
    if config.get("features") != _FEATURES:
        raise ValueError("it was trained on other features; train it again")
    return config
