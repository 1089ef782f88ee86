"""Loading an SAE from a folder in any supported format, and serialising it for SAELens."""

from pathlib import Path

from mapdiff.errors import Refusal
from mapdiff.maths.sae import Sae
from mapdiff.runtime.hub import SAE_FILES
from mapdiff.saes import dictionary_learning, qwen_study, saelens
from mapdiff.saes.tensors import read_config, read_safetensors

# Every file that `load_sae` may read: what to hash for a seal.
FILE_NAMES = tuple(name for names in SAE_FILES for name in names)


def sae_files(sae: Sae) -> dict[str, bytes]:
    """File names and contents of a folder that SAELens loads. The same SAE gives the same bytes."""
    return saelens.write(sae)


def stated_kind(folder: Path) -> str | None:
    """The config's `vector_kind` (context or answer), or None. Only the Qwen study's format has it."""
    return (
        read_config(folder / saelens.CONFIG).get("vector_kind")
        if (folder / saelens.WEIGHTS).is_file()
        else None
    )


def load_sae(folder: Path) -> Sae:
    """Read a folder in the format of SAELens, of the Qwen study or of dictionary_learning."""
    if (folder / saelens.WEIGHTS).is_file():
        config = read_config(folder / saelens.CONFIG)
        read = qwen_study.read if "act_dim" in config else saelens.read
        return read(folder, config, read_safetensors(folder / saelens.WEIGHTS))
    if (folder / dictionary_learning.WEIGHTS).is_file():
        return dictionary_learning.read(folder)
    raise Refusal(
        f"{folder} holds no SAE. Name the folder that has {saelens.CONFIG} and {saelens.WEIGHTS}, "
        f"or {dictionary_learning.CONFIG} and {dictionary_learning.WEIGHTS}."
    )
