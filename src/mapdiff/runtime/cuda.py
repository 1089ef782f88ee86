"""Choosing between the CPU and CUDA."""

import os
import shutil
from functools import cache
from typing import Literal

from mapdiff.errors import SettingRefusal
from mapdiff.progress import console
from mapdiff.stats.algebra import cuda_error

INSTALLER = "https://pytorch.org/get-started/locally/"
_note_once = cache(console.print)


def choose_device(asked: str) -> str:
    """Resolve a plan's device to "cpu" or "cuda". With "auto", note a GPU that torch cannot use."""
    if asked == "cpu":
        return "cpu"
    if (error := cuda_error()) is None:
        return "cuda"
    if asked == "cuda":
        raise SettingRefusal(
            f"This work asks for CUDA, and {_diagnosis(error)}",
            'or set device = "cpu".',
            "or give --device cpu.",
        )
    if shutil.which("nvidia-smi"):
        _note_once(f"Note: running on the CPU, as {_diagnosis(error)} to use the GPU.")
    return "cpu"


def usual_dtype(asked_device: str) -> Literal["float32", "bfloat16"]:
    """bfloat16 on a card that multiplies it itself."""
    if choose_device(asked_device) == "cpu":
        return "float32"
    import torch

    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"


def card_bytes() -> int:
    import torch

    return int(torch.cuda.get_device_properties(0).total_memory)


def _diagnosis(error: str) -> str:
    import torch

    try:
        torch.cuda.init()  # raises the cause that `is_available` hides
    except (AssertionError, RuntimeError) as cause:
        error = str(cause).strip().partition("\n")[0]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        error += f" (CUDA_VISIBLE_DEVICES is {visible!r})"
    return (
        f"torch {torch.__version__} cannot use CUDA: {error.rstrip('.')}. Check the GPU with `nvidia-smi`, "
        f"and install the build of this version that fits its driver from {INSTALLER}"
    )
