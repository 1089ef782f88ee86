"""Word probabilities on a fixed text, stored as one byte each."""

import numpy as np

from mapdiff.stats.arrays import Array

END = "<end of answer>"
LEAST = 1e-9
STEP = -np.log(LEAST) / 255  # 0.08 nats


def quantised(chances: Array) -> Array:
    return np.rint(-np.log(chances.clip(LEAST, 1)) / STEP).astype(np.uint8)


def log_chances(stored: Array, floor: float = 0) -> Array:
    """log(chance + floor), from `quantised` values."""
    return np.log(np.exp(-STEP * np.arange(256)) + floor).astype(np.float32)[stored]
