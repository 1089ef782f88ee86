"""Loading an SAE from a folder in any supported format, and serialising it for SAELens."""

from pathlib import Path

from mapdiff.errors import Refusal
from mapdiff.files import read_json_object
from mapdiff.runtime.hub import sae_layouts
from mapdiff.saes import dictionary_learning, qwen_study, saelens, sites, suites
from mapdiff.saes.tensors import read_safetensors
from mapdiff.stats.sae import Sae

SUITES = {
    "params.npz": suites.gemma_scope,
    "params.safetensors": suites.gemma_scope,
    "final.safetensors": suites.llama_scope,
    "sae.safetensors": suites.sparsify,
}


def sae_files(sae: Sae) -> dict[str, bytes]:
    """File names and contents of a folder that SAELens loads. The same SAE gives the same bytes."""
    return saelens.write(sae)


def stated_kind(folder: Path) -> str | None:
    """The config's `vector_kind` (context or answer), or None. Only the Qwen study's format has it."""
    return (
        read_json_object(folder / saelens.CONFIG).get("vector_kind")
        if (folder / saelens.WEIGHTS).is_file()
        else None
    )


def _weights_file(folder: Path, layer: int | None) -> Path:
    if folder.name.endswith(".sae.pt") and folder.is_file():
        return folder
    for names in sae_layouts(layer):
        if len(matches := sorted(folder.glob(names[0]))) > 1:
            raise Refusal(
                f"{folder} holds an SAE for each of {len(matches)} layers. Name one file, as {matches[0]}."
            )
        if matches:
            return matches[0]
    weights = ", ".join(names[0] for names in sae_layouts(layer))
    raise Refusal(f"{folder} holds no SAE. Name the folder that has one of {weights}.")


def load_sae(folder: Path, layer: int | None = None) -> Sae:
    """Read an SAE in any supported layout. With `layer`, refuse one that was trained anywhere else."""
    path = _weights_file(folder, layer)
    if layer is not None and (site := sites.stated_site(path)) and not sites.is_output_of(str(site), layer):
        raise Refusal(
            f"The SAE in {folder} was trained on {site}, and the states are the output of block {layer}. "
            "Supply the SAE of that block's residual stream, or none, to have one trained."
        )
    if path.name == saelens.WEIGHTS:
        config = read_json_object(folder / saelens.CONFIG)
        return (qwen_study.read if "act_dim" in config else saelens.read)(
            folder, config, read_safetensors(path)
        )
    if path.name == dictionary_learning.WEIGHTS:
        return dictionary_learning.read(folder)
    return SUITES.get(path.name, suites.qwen_scope)(path)
