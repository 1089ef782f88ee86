"""Choosing the device, and saying what to do when CUDA cannot be used."""

import os
import shlex
import subprocess
import sys
from functools import cache
from typing import NamedTuple

from mapdiff.errors import Refusal
from mapdiff.maths.algebra import cuda_error
from mapdiff.progress import console

# The oldest driver for each major version of CUDA.
OLDEST_DRIVER = {12: 525, 13: 580}
# Builds of the pinned torch, newest first: the CUDA version, and the compute capabilities that it runs on.
BUILDS = {"13.0": (7.5, 12.1), "12.6": (5.0, 9.0), "12.9": (7.5, 12.1)}


class Card(NamedTuple):
    name: str
    driver: int
    capability: float


def choose_device(asked: str) -> str:
    """Either "cpu" or "cuda". With "auto", a card that goes unused is mentioned."""
    if asked == "cpu":
        return "cpu"
    if (error := cuda_error()) is None:
        return "cuda"
    card = _card()
    if asked == "cuda":
        raise Refusal(f"The plan asks for CUDA, and {_diagnosis(card, error)}")
    if card:
        _note(f"Note: running on the CPU, as {_diagnosis(card, error)}")
    return "cpu"


@cache
def _note(text: str) -> None:
    console.print(text)


def _card() -> Card | None:
    """The first card, as the driver reports it, whatever torch's build."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        reply = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
        name, driver, capability = reply.partition("\n")[0].rsplit(",", 2)
        return Card(name, int(driver.partition(".")[0]), float(capability))
    except (OSError, subprocess.SubprocessError, ValueError):
        return None


def _diagnosis(card: Card | None, error: str) -> str:
    import torch

    build, ours = torch.version.cuda, f"torch {torch.__version__}"
    if card is None:
        return (
            "no NVIDIA driver answers `nvidia-smi`. Use a machine with a GPU and its driver (a container "
            'needs `--gpus all`), or set device = "cpu".'
            + f" Also, {ours} is a CPU-only build: repeat this command there for the one to install."
            * (build is None)
        )
    if build is None:
        return f"{ours} is a CPU-only build. {_remedy(card)}"
    if card.driver < (oldest := OLDEST_DRIVER.get(int(float(build)), 0)):
        return (
            f"the driver ({card.driver}) is too old for {ours}, whose CUDA {build} needs {oldest} or newer. "
            f"{_remedy(card)}"
        )
    if "no kernel image" in error:
        return (
            f"{ours} has no code for the {card.name} (compute capability {card.capability}). {_remedy(card)}"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"{ours} cannot use the {card.name}: {error}. " + (
        "See with `nvidia-smi` whether it is busy."
        if visible is None
        else f"Check CUDA_VISIBLE_DEVICES, which is {visible!r}."
    )


def _remedy(card: Card) -> str:
    import torch

    for version, (lowest, highest) in BUILDS.items():
        fits = card.driver >= OLDEST_DRIVER[int(float(version))] and lowest <= card.capability <= highest
        if fits and version != torch.version.cuda:
            tag = f"cu{version.replace('.', '')}"
            # Without the tag pip would keep the build that is there. With it, `make setup`'s pin still holds.
            return (
                f"Install one that fits:\n  {shlex.quote(sys.executable)} -m pip install "
                f"torch=={torch.__version__.partition('+')[0]}+{tag} "
                f"--index-url https://download.pytorch.org/whl/{tag}"
            )
    return "No build of this version fits the card and its driver. Update the driver, or use another card."
