"""Finding a model's files, on the Hugging Face hub or in a folder."""

from pathlib import Path
from typing import Any

from mapdiff.errors import Refusal
from mapdiff.files import file_sha256
from mapdiff.settings.base import Source

# Weights are read from safetensors only: the other formats are pickles.
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
WEIGHTS = ["*.safetensors"]


def local_folder(source: Source, base: Path) -> Path | None:
    folder = base / Path(source.model).expanduser()
    return folder if folder.is_dir() else None


def fetch(source: Source, base: Path, *, weights: bool = True) -> Path:
    """The folder with the model's files, downloaded if need be. `base` is the plan's folder."""
    if folder := local_folder(source, base):
        return folder
    if source.revision is None:
        raise Refusal(
            f'{source.model} has no pinned revision. Add revision = "{latest_revision(source.model)}" '
            "(its latest commit) to the plan."
        )
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Late(tqdm):
        """Shows no bar for files that are already in the cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 3})

    patterns = SMALL_FILES + WEIGHTS * weights + ["*.py"] * source.trust_remote_code
    try:
        return Path(
            snapshot_download(
                source.model,
                revision=source.revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                tqdm_class=Late,
            )
        )
    except (OSError, ValueError) as error:
        raise _unreachable(f"{source.model} at revision {source.revision}", error) from error


def latest_revision(model: str, branch: str | None = None) -> str:
    from huggingface_hub import model_info

    try:
        return str(model_info(model, revision=branch).sha)
    except (OSError, ValueError) as error:
        raise _unreachable(model, error) from error


def folder_hashes(folder: Path) -> dict[str, str]:
    """The hashes of the files that a model or an SAE in `folder` is loaded from."""
    paths = {path for pattern in [*SMALL_FILES, *WEIGHTS, "*.py"] for path in folder.glob(pattern)}
    return {path.name: file_sha256(path) for path in sorted(paths)}


def _unreachable(what: str, error: Exception) -> Refusal:
    cause = str(error).strip().partition("\n")[0]
    return Refusal(
        f"{what} is not a local folder, and the Hugging Face hub did not serve it ({cause}). "
        "Check its name and revision and the network; for a private or gated model, run `hf auth login`."
    )
