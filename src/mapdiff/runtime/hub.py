"""Finding the files of models, SAEs and stored captures, on the Hugging Face hub or in a folder.

Relative paths start from `base`, the plan's folder.
"""

import fnmatch
import re
from collections.abc import Collection, Container, Sequence
from pathlib import Path

from mapdiff.errors import Refusal, SettingRefusal
from mapdiff.files import file_sha256, input_sha256
from mapdiff.plan.section import Source, Stored
from mapdiff.runtime import remote

# A model's weights are read from safetensors only. An adapter's pickle is opened with `weights_only`.
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
WEIGHTS = ["*.safetensors"]
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
BESIDE_ADAPTER = [
    "tokenizer*",
    "*_tokens*.json",
    "vocab.json",
    "merges.txt",
    "*.jinja",
    "generation_config.json",
]
FULL_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
IN_SUBFOLDER = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(\w[\w.-]*(?:/\w[\w.-]*)*)/?")
# The files of each supported SAE format, weights first. Qwen Scope keeps every layer's in one folder.
SAE_FILES = (
    ("sae_weights.safetensors", "cfg.json", "activation_scaler.json"),
    ("ae.pt", "config.json"),
    ("params.npz",),
    ("params.safetensors", "config.json"),
    ("checkpoints/final.safetensors", "hyperparams.json"),
    ("sae.safetensors", "cfg.json"),
    ("layer{layer}.sae.pt", "config.json"),
)


def named_source(model: str) -> Source:
    """A folder, made absolute, or `owner/name/subfolder@revision` or less, pinned to a commit."""
    if (folder := Path(model).expanduser()).is_dir():
        return Source(model=str(folder.resolve()))
    if folder.is_file():
        raise Refusal(f"{model} is a file. Give the folder that holds the model's config and weights.")
    name, _, revision = model.partition("@")
    inside = IN_SUBFOLDER.fullmatch(name)
    repo = inside[1] if inside else name
    commit = remote.latest_revision(repo, revision or None)
    return Source(model=repo, revision=commit, subfolder=inside[2] if inside else None)


def as_stored(where: Source | Stored) -> Stored:
    if isinstance(where, Stored):
        return where
    return Stored(repo=where.model, repo_type="model", revision=where.revision, subfolder=where.subfolder)


def name_of(where: Source | Stored) -> str:
    return remote.name_of(as_stored(where))


def local_folder(where: Source | Stored, base: Path) -> Path | None:
    stored = as_stored(where)
    root = base / Path(stored.repo).expanduser()
    if not root.is_dir():
        return None
    if not (folder := root / (stored.subfolder or "")).is_dir():
        raise Refusal(f"{root} has no subfolder {stored.subfolder}. Correct it in the plan.")
    return folder


def fetch(source: Source, base: Path, *, weights: bool = True) -> Path:
    """The folder with the model's files, downloaded if need be."""
    if folder := local_folder(source, base):
        _check_unambiguous(source, list(folder.iterdir()))
        _check_not_in_subfolders(source, folder)
    return folder or remote.download(as_stored(source), model_files(source, weights=weights))


def _check_unambiguous(source: Source, present: Sequence[Path]) -> None:
    full = sorted(path.name for path in present if any(map(path.match, FULL_WEIGHTS)))
    if full and any(path.name == ADAPTER_CONFIG for path in present):
        raise Refusal(
            f"{name_of(source)} holds both an adapter and full weights ({full[0]}), which may be different "
            "models. Copy the one that you mean into a folder of its own."
        )


def _check_not_in_subfolders(source: Source, folder: Path) -> None:
    """A trainer's output folder has a model in each of its `checkpoint-N`. The last need not be the best."""
    patterns = (*FULL_WEIGHTS, *ADAPTER_WEIGHTS)
    if any(any(folder.glob(pattern)) for pattern in (*WEIGHTS, *patterns)):
        return
    saved = (path for depth in ("*", "*/*") for name in patterns for path in folder.glob(f"{depth}/{name}"))
    if subfolders := {path.parent.relative_to(folder).as_posix() for path in saved}:
        raise _in_subfolders(source, subfolders)


def _in_subfolders(source: Source, subfolders: Collection[str]) -> Refusal:
    latest_first = sorted(subfolders, key=lambda name: (len(name), name), reverse=True)
    shown = ", ".join(latest_first[:5]) + (" and more" if len(subfolders) > 5 else "")
    return SettingRefusal(
        f"{name_of(source)} holds no model's weights itself, but has the subfolders {shown}.",
        "Name the one that you mean as the model's subfolder.",
        f"Give the one that you mean, such as {name_of(source)}/{latest_first[0]}.",
    )


def model_files(source: Source, *, weights: bool = True) -> list[str]:
    """Names of the files to download for a hub model or adapter, without a trainer's extra files."""
    present = [Path(name) for name in remote.sizes(as_stored(source), ["*"])]
    _check_unambiguous(source, present)
    has_weights = any(
        path.suffix in (".safetensors", ".bin") and path.stem != "training_args" for path in present
    )
    if not has_weights and (saved := fnmatch.filter(remote.subfolders(as_stored(source)), "checkpoint*")):
        raise _in_subfolders(source, saved)
    patterns = SMALL_FILES + WEIGHTS * weights + ["*.py"] * source.trust_remote_code
    if Path(ADAPTER_CONFIG) in present:
        saved = [name for name in ADAPTER_WEIGHTS if Path(name) in present]
        patterns = [ADAPTER_CONFIG, *BESIDE_ADAPTER, *saved[:weights]]
    if any(path.match("model*.safetensors") for path in present):  # some also hold a consolidated copy
        patterns = [pattern.replace("*.safetensors", "model*.safetensors") for pattern in patterns]
    if not (names := [path.name for path in present if any(map(path.match, patterns))]):
        raise Refusal(f"{name_of(source)} holds no model. Give the subfolder that has its config.")
    return names


def require_weights(source: Source, base: Path) -> None:
    """Refuse a model that has no weights that can be read, without downloading it."""
    folder = local_folder(source, base)
    if folder:
        _check_not_in_subfolders(source, folder)
    names = [path.name for path in folder.iterdir()] if folder else model_files(source)
    if not any(name.endswith(".safetensors") or name in ADAPTER_WEIGHTS for name in names):
        raise Refusal(
            f"{folder or name_of(source)} lacks safetensors weights, and a model's pickles are not opened. "
            f"Save the {'adapter' if ADAPTER_CONFIG in names else 'model'} again."
        )


def at_hand(stored: Stored, names: Sequence[str]) -> bool:
    """Whether the hub's cache holds these files."""
    return all((remote.cached(stored) / name).is_file() for name in names)


def fetch_files(stored: Stored, names: Sequence[str], base: Path) -> Path:
    """The folder that holds `names`, which are paths or globs under the subfolder. Hashes are not checked."""
    if folder := local_folder(stored, base):
        if missing := [name for name in names if not any(path.is_file() for path in folder.glob(name))]:
            raise Refusal(f"{folder} lacks {', '.join(missing)}. Copy it again, or correct the plan.")
        return folder
    return remote.download(stored, names)


def fetch_sae(stored: Stored, base: Path, layer: int | None = None) -> Path:
    """The folder of an SAE, downloaded if need be and checked against the plan's SHA-256 hashes."""
    folder = local_folder(stored, base) or remote.download(stored, sae_files(stored, layer))
    for name, wanted in stored.sha256.items():
        if not (folder / name).is_file():
            raise Refusal(
                f"The plan has a hash for {name}, which the SAE {name_of(stored)} lacks. Correct it."
            )
        if (actual := file_sha256(folder / name)) != wanted:
            raise Refusal(
                f"{folder / name} has the SHA-256 {actual}, and the plan pins {wanted}. "
                "Fetch the file again, or correct the plan's revision or hash."
            )
    return folder


def sae_layouts(layer: int | None) -> list[list[str]]:
    """`SAE_FILES`, for an SAE of this layer, or with a glob for any."""
    return [[name.format(layer="*" if layer is None else layer) for name in names] for names in SAE_FILES]


def sae_files(stored: Stored, layer: int | None = None) -> list[str]:
    """Names of the files to download for an SAE on the hub."""
    present = remote.sizes(stored, ["*"])
    if "hyperparams.json" in present:
        present |= remote.sizes(stored, ["checkpoints/final.safetensors"])
    for names in sae_layouts(layer):
        if names[0] in present:
            return [name for name in present if name in names or name in stored.sha256]
    weights = ", ".join(names[0] for names in sae_layouts(layer))
    raise Refusal(f"{name_of(stored)} holds no SAE. Give the subfolder that has one of {weights}.")


def local_sae_files(folder: Path, layer: int | None) -> dict[str, Path]:
    """Every file that an SAE in `folder` may be loaded from, by name."""
    if folder.is_file():
        return {folder.name: folder}
    paths = (path for names in sae_layouts(layer) for name in names for path in sorted(folder.glob(name)))
    return {path.relative_to(folder).as_posix(): path for path in paths}


def folder_hashes(folder: Path, sealed: Container[str] = ()) -> dict[str, str]:
    """The hashes of the files that a model in `folder` is loaded from. `sealed` is as for `input_sha256`."""
    pickled = ADAPTER_WEIGHTS[1:] * (not (folder / ADAPTER_WEIGHTS[0]).exists())
    paths = {path for pattern in [*SMALL_FILES, *WEIGHTS, *pickled, "*.py"] for path in folder.glob(pattern)}
    return {path.name: input_sha256(path, sealed) for path in sorted(paths)}
