"""Each way in which torch and a machine can fail to fit, with a stand-in for `nvidia-smi`."""

import re
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from mapdiff.errors import Refusal
from mapdiff.maths import algebra
from mapdiff.progress import console
from mapdiff.runtime.cuda import choose_device

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nmore"
PINS = (Path(__file__).parents[2] / "requirements.txt").read_text().splitlines()
[PIN] = [Requirement(line) for line in PINS if line.startswith("torch==")]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(build, card=None, error=None):
        def ones(*_, **__):
            raise RuntimeError(error)

        if card:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{card}'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch, "__version__", str(PIN.specifier).removeprefix("==") + "+some")
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: error is not None)
        monkeypatch.setattr(torch, "ones", ones)

    return make


@pytest.mark.parametrize(
    ("build", "card", "error", "cause", "tag"),
    [
        ("13.0", None, None, "no NVIDIA driver", None),
        (None, None, None, "no NVIDIA driver.*CPU-only", None),
        (None, "NVIDIA H100, 580.65.06, 9.0", None, "CPU-only build", "cu130"),
        (None, "NVIDIA A100, 535.104.05, 8.0", None, "CPU-only build", "cu126"),
        ("13.0", "NVIDIA H100, 550.54.15, 9.0", None, r"driver \(550\) is too old.*needs 580", "cu126"),
        ("13.0", "NVIDIA B200, 575.57.08, 10.0", None, "too old", "cu129"),
        ("13.0", "NVIDIA A100, 520.61.05, 8.0", None, "too old.*Update the driver", None),
        ("13.0", "Tesla V100, 580.65.06, 7.0", NO_KERNEL, "no code for the Tesla V100", "cu126"),
        ("12.6", "NVIDIA B200, 580.65.06, 10.0", NO_KERNEL, "no code for the NVIDIA B200", "cu130"),
        ("13.0", "NVIDIA H100, 580.65.06, 9.0", "CUDA error: out of memory", "out of memory.*busy", None),
    ],
)
def test_a_plan_that_asks_for_cuda_gets_the_cause_and_the_fix(machine, build, card, error, cause, tag):
    machine(build, card, error)
    with pytest.raises(Refusal, match=cause) as refusal:
        choose_device("cuda")
    command = re.search(r"-m pip install torch==(\S+) --index-url \S+/whl/(\S+)$", str(refusal.value))
    assert (command and command[2]) == tag
    if command:
        assert command[1].endswith(f"+{tag}")
        assert command[1] in PIN.specifier  # so `make setup` leaves it in place


def test_a_hidden_card_is_named_as_such(machine, monkeypatch):
    machine("13.0", "NVIDIA H100, 580.65.06, 9.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(Refusal, match="CUDA_VISIBLE_DEVICES, which is ''"):
        choose_device("cuda")


@pytest.mark.parametrize("card", [None, "NVIDIA L4, 550.54.15, 8.9"])
def test_auto_says_when_it_leaves_a_card_unused(machine, card):
    machine("13.0", card)
    with console.capture() as printed:
        assert choose_device("auto") == choose_device("cpu") == "cpu"
    assert ("running on the CPU" in printed.get()) == bool(card)


def test_the_algebra_stays_on_the_cpu_beside_a_card_that_torch_has_no_code_for(monkeypatch):
    def unfit(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", unfit)
    assert algebra._device.__wrapped__() is None
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
    assert algebra._device.__wrapped__() == "cuda"
