"""Our folders, on disk and on the Hub."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack

import huggingface_hub as hub
from huggingface_hub.errors import RevisionNotFoundError

from hf_hybrid_spec.storage.files import PathLike, write_files

LIBRARY = "hf-hybrid-spec"
CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf", ".onnx", ".pt", ".pth")


class Download(TypedDict, total=False):
    revision: str | None
    token: str | bool | None
    cache_dir: str | Path | None
    local_files_only: bool


class PushOptions(TypedDict, total=False):
    revision: str | None
    token: str | bool | None
    private: bool | None
    commit_message: str


def as_json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def is_ours(config: Path) -> bool:
    """Whether this library wrote `config`. A language model's folder has the same file names."""
    return config.is_file() and f'"{LIBRARY}"'.encode() in config.read_bytes()


def fetch(name_or_path: PathLike, names: list[str], **options: Unpack[Download]) -> Path:
    """Like `download`, but it spares the download of a language model's weights."""
    folder = download(name_or_path, [CONFIG], **options)
    return download(name_or_path, names, **options) if is_ours(folder / CONFIG) else folder


def download(name_or_path: PathLike, names: list[str], **options: Unpack[Download]) -> Path:
    """The folder itself, or a cached copy of these files of a Hub repository."""
    check_names(options, Download)
    if Path(name_or_path).is_dir():
        return Path(name_or_path)
    repository = str(name_or_path)
    try:
        if len(names) == 1 and names[0].endswith(".json"):
            return Path(hub.hf_hub_download(repository, names[0], **options)).parent
        return Path(hub.snapshot_download(repository, allow_patterns=names, **options))
    except Exception as error:  # the client's errors share no base class
        raise OSError(
            f"{repository!r} is neither a folder nor a Hub repository that can be read: {error}"
        ) from error


def check_destination(folder: Path) -> None:
    taken = any((folder / name).exists() for name in (CONFIG, WEIGHTS, CARD))
    if folder.is_file() or (taken and not is_ours(folder / CONFIG)):
        raise ValueError(f"{folder} holds something that is not a predictor; choose a new folder.")


def save(folder: PathLike, files: Mapping[str, bytes]) -> None:
    check_destination(Path(folder))
    write_files(Path(folder), files)


def push(repo_id: str, files: Mapping[str, bytes], **options: Unpack[PushOptions]) -> str:
    """Upload in one commit, creating the repository and the branch if need be. Returns its URL."""
    check_names(options, PushOptions)
    api = hub.HfApi(token=options.get("token"))
    revision = options.get("revision")
    repo_id = api.create_repo(repo_id, private=options.get("private"), exist_ok=True).repo_id
    _check_repository(api, repo_id, revision or "main", bool(options.get("private")))
    if revision is not None and not revision.startswith("refs/pr/"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    operations = [hub.CommitOperationAdd(name, data) for name, data in files.items()]
    message = options.get("commit_message", f"Upload with {LIBRARY}")
    return api.create_commit(
        repo_id, operations, commit_message=message, revision=revision
    ).commit_url


def _check_repository(api: hub.HfApi, repo_id: str, revision: str, private: bool) -> None:
    """Refuse a repository that holds something else, or is public where `private` was asked for.

    Only the Hub's own answer counts: not a failed request, nor an older commit's copy.
    """
    try:
        try:
            info = api.model_info(repo_id, revision=revision)
        except RevisionNotFoundError:  # a new branch starts from this one
            info = api.model_info(repo_id, revision="main")
        if info.siblings is None or info.sha is None:
            raise OSError("the Hub did not list its files")
        names = [file.rfilename for file in info.siblings]
        if CONFIG in names:
            taken = not is_ours(Path(api.hf_hub_download(repo_id, CONFIG, revision=info.sha)))
        else:
            taken = any(name.endswith(_WEIGHT_SUFFIXES) for name in names)
    except Exception as error:  # the client's errors share no base class
        raise OSError(
            f"Cannot check what {repo_id} holds, so nothing was pushed: {error}"
        ) from error
    if taken:
        raise ValueError(f"{repo_id} holds something that is not a predictor; choose a new one.")
    if private and not info.private:
        raise ValueError(
            f"{repo_id} exists and is public, which `private=True` does not change, so nothing was "
            "pushed. Make it private on the Hub, or choose a new one."
        )


def check_names(options: Mapping[str, Any], known: type) -> None:
    if unknown := options.keys() - known.__annotations__:
        raise TypeError(
            f"Unknown argument `{min(unknown)}`. Choose from {', '.join(known.__annotations__)}."
        )
