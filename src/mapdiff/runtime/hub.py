"""Finding the files of models, SAEs and stored captures, on the Hugging Face hub or in a folder.

Relative paths start from `base`, the plan's folder.
"""

from collections.abc import Sequence
from pathlib import Path

from mapdiff.errors import Refusal
from mapdiff.files import file_sha256
from mapdiff.plan.section import Source, Stored
from mapdiff.runtime import remote

# Weights are read from safetensors only: the other formats are pickles.
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
WEIGHTS = ["*.safetensors"]
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The files of each supported SAE format, weights first.
SAE_FILES = (("sae_weights.safetensors", "cfg.json", "activation_scaler.json"), ("ae.pt", "config.json"))


def named_source(model: str) -> Source:
    """`name`, `name@revision` or a folder, pinned to a commit or made absolute."""
    if (folder := Path(model).expanduser()).is_dir():
        return Source(model=str(folder.resolve()))
    name, _, revision = model.partition("@")
    return Source(model=name, revision=remote.latest_revision(name, revision or None))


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
    return local_folder(source, base) or remote.download(
        as_stored(source), model_files(source, weights=weights)
    )


def model_files(source: Source, *, weights: bool = True) -> list[str]:
    """Names of the files to download for a hub model or adapter, without a trainer's extra files."""
    present = [Path(name) for name in remote.sizes(as_stored(source), ["*"])]
    patterns = SMALL_FILES + WEIGHTS * weights + ["*.py"] * source.trust_remote_code
    if Path(ADAPTER_CONFIG) in present:
        patterns = [ADAPTER_CONFIG] + [ADAPTER_WEIGHTS] * weights
    if any(path.match("model*.safetensors") for path in present):  # some also hold a consolidated copy
        patterns = [pattern.replace("*.safetensors", "model*.safetensors") for pattern in patterns]
    if not (names := [path.name for path in present if any(map(path.match, patterns))]):
        raise Refusal(f"{name_of(source)} holds no model. Give the subfolder that has its config.")
    return names


def require_weights(source: Source, base: Path) -> None:
    """Refuse a model that has no safetensors weights, without downloading it."""
    folder = local_folder(source, base)
    names = [path.name for path in folder.iterdir()] if folder else model_files(source)
    if not any(name.endswith(".safetensors") for name in names):
        raise Refusal(
            f"{folder or name_of(source)} lacks safetensors weights, and pickles are not opened. "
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


def fetch_sae(stored: Stored, base: Path) -> Path:
    """The folder of an SAE, downloaded if need be and checked against the plan's SHA-256 hashes."""
    folder = local_folder(stored, base) or remote.download(stored, sae_files(stored))
    for name, wanted in stored.sha256.items():
        if not (folder / name).is_file():
            raise Refusal(
                f"The plan has a hash for {name}, which the SAE {name_of(stored)} lacks. Correct it."
            )
        if (found := file_sha256(folder / name)) != wanted:
            raise Refusal(
                f"{folder / name} has the SHA-256 {found}, and the plan pins {wanted}. "
                "Fetch the file again, or correct the plan's revision or hash."
            )
    return folder


def sae_files(stored: Stored) -> list[str]:
    """Names of the files to download for an SAE on the hub."""
    present = remote.sizes(stored, ["*"])
    for names in SAE_FILES:
        if names[0] in present:
            return [name for name in present if name in names or name in stored.sha256]
    weights = " or ".join(names[0] for names in SAE_FILES)
    raise Refusal(f"{name_of(stored)} holds no SAE. Give the subfolder that has {weights}.")


def folder_hashes(folder: Path) -> dict[str, str]:
    """The hashes of the files that a model in `folder` is loaded from."""
    paths = {path for pattern in [*SMALL_FILES, *WEIGHTS, "*.py"] for path in folder.glob(pattern)}
    return {path.name: file_sha256(path) for path in sorted(paths)}
