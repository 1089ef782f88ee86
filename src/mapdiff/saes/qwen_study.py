"""Reading the Qwen study's SAEs, which have SAELens's file names but their own keys and tensor names."""

from pathlib import Path
from typing import Any

import numpy as np

from mapdiff.errors import Refusal
from mapdiff.saes.saelens import CONFIG, WEIGHTS
from mapdiff.saes.tensors import SUPPORTED, check_tensors, fold
from mapdiff.stats.arrays import Array
from mapdiff.stats.sae import Sae

LAYOUT = {"w_enc": "dF", "b_enc": "F", "w_dec": "Fd", "b_dec": "d", "threshold": ""}


def read(folder: Path, config: dict[str, Any], tensors: dict[str, Array]) -> Sae:
    if (architecture := config.get("architecture")) != "matryoshka_batchtopk":
        raise Refusal(f"{folder / CONFIG}: the architecture `{architecture}` is not supported. {SUPPORTED}")
    check_tensors(folder / WEIGHTS, tensors, LAYOUT, {"d": config["act_dim"], "F": config.get("dict_size")})
    threshold = tensors["threshold"].item()
    stated = config.get("threshold", threshold)
    # The configuration may hold a rounded copy.
    if not isinstance(stated, int | float) or not np.isclose(stated, threshold, rtol=1e-3, atol=1e-4):
        raise Refusal(
            f"{folder}: the threshold is {stated!r} in {CONFIG} and {threshold:.6g} in {WEIGHTS}. "
            "Take the configuration and the weights from the same SAE."
        )
    return fold(
        tensors["w_enc"].T,
        tensors["b_enc"],
        tensors["w_dec"],
        tensors["b_dec"],
        centre=tensors["b_dec"],
        threshold=threshold,
    )
