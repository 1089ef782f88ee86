"""Reading SAEs saved by the dictionary_learning library: a state dict, and a config that names its class."""

from pathlib import Path
from typing import NamedTuple

from mapdiff.errors import Refusal
from mapdiff.files import read_json_object
from mapdiff.saes.tensors import (
    SUPPORTED,
    check_k,
    check_tensors,
    fold,
    read_state_dict,
    unit_decoder,
)
from mapdiff.stats.sae import Sae

CONFIG = "config.json"
WEIGHTS = "ae.pt"

LINEAR = {"encoder.weight": "Fd", "encoder.bias": "F", "decoder.weight": "dF"}
MATRICES = {"W_enc": "dF", "b_enc": "F", "W_dec": "Fd"}
BUFFERS = {"k": "", "threshold": ""}


class DictClass(NamedTuple):
    layout: dict[str, str]
    decoder_bias: str
    centres: bool  # whether the encoder subtracts the decoder bias from its input


CLASSES = {
    "AutoEncoder": DictClass(LINEAR, "bias", centres=True),
    "AutoEncoderNew": DictClass(LINEAR, "decoder.bias", centres=False),
    "AutoEncoderTopK": DictClass(LINEAR, "b_dec", centres=True),
    "BatchTopKSAE": DictClass(LINEAR | BUFFERS, "b_dec", centres=True),
    "MatryoshkaBatchTopKSAE": DictClass(MATRICES | BUFFERS | {"group_sizes": "G"}, "b_dec", centres=True),
    "JumpReluAutoEncoder": DictClass(MATRICES | {"threshold": "F"}, "b_dec", centres=False),
}


def read(folder: Path) -> Sae:
    path = folder / WEIGHTS
    # TopK and BatchTopK save the same tensors and encode differently, so the class cannot be guessed.
    trainer = read_json_object(folder / CONFIG).get("trainer") if (folder / CONFIG).exists() else None
    if not isinstance(trainer, dict) or "dict_class" not in trainer:
        raise Refusal(
            f"{path} does not say which class saved it. Put the {CONFIG} from its training beside it, "
            'or write one such as {"trainer": {"dict_class": "BatchTopKSAE"}}.'
        )
    name = str(trainer["dict_class"])
    if name not in CLASSES:
        raise Refusal(f"{folder / CONFIG}: the class `{name}` is not supported. {SUPPORTED}")
    kind = CLASSES[name]

    tensors = read_state_dict(path)
    # TopK's encoder does not use these buffers' threshold, and its older files lack them.
    optional = {key: "" for key in BUFFERS if key in tensors and name == "AutoEncoderTopK"}
    sizes = {"d": trainer.get("activation_dim"), "F": trainer.get("dict_size")}
    check_tensors(path, tensors, kind.layout | optional | {kind.decoder_bias: "d"}, sizes)
    if "BatchTopK" in name and tensors["threshold"].item() < 0:
        raise Refusal(
            f"{path}: this {name} has no threshold yet, so its codes would not be sparse. "
            "Use a checkpoint from after the trainer's `threshold_start_step`."
        )

    if "W_enc" in tensors:
        encoder = tensors["W_enc"].T
        bias = tensors["b_enc"]
        decoder = tensors["W_dec"]
    else:
        encoder, bias, decoder = (tensors[key] for key in LINEAR)
        decoder = decoder.T
    if name == "AutoEncoder":
        # The library does this when it loads this class, so these are the codes that its users know.
        encoder, bias, decoder = unit_decoder(encoder, bias, decoder)
    top_k = None
    if name == "AutoEncoderTopK":
        top_k = check_k(path, tensors["k"].item() if "k" in tensors else trainer.get("k"), len(bias))
        if trainer.get("k", top_k) != top_k:
            raise Refusal(
                f"{folder}: k is {trainer['k']!r} in {CONFIG} and {top_k} in {WEIGHTS}. "
                "Take the configuration and the weights from the same SAE."
            )
    return fold(
        encoder,
        bias,
        decoder,
        tensors[kind.decoder_bias],
        centre=tensors[kind.decoder_bias] if kind.centres else None,
        threshold=tensors["threshold"] if "threshold" in kind.layout else 0.0,
        top_k=top_k,
    )
