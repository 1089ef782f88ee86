"""What a user is told when torch cannot use CUDA."""

import pytest
import torch

from mapdiff.errors import Refusal
from mapdiff.progress import console
from mapdiff.runtime.cuda import choose_device
from mapdiff.stats import algebra

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes torch raise one error as it starts CUDA, or another in its first kernel."""

    def raising(error):
        def call(*_, **__):
            if error:
                raise error

        return call

    def make(starting=None, running=None):
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: starting is None)
        monkeypatch.setattr(torch.cuda, "init", raising(starting))
        monkeypatch.setattr(torch, "ones", raising(running))

    return make


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs torch's CPU build")
def test_a_cpu_build_is_named_as_such():
    with pytest.raises(Refusal, match="asks for CUDA.*not compiled with CUDA.*pytorch.org/get-started"):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("when", "error"),
    [
        ("starting", "Found no NVIDIA driver on your system."),
        ("starting", OLD_DRIVER),
        ("running", "CUDA error: no kernel image is available for execution on the device"),
        ("running", "CUDA error: out of memory"),
    ],
)
def test_a_plan_that_asks_for_cuda_gets_torchs_cause_and_the_installer(machine, when, error):
    machine(**{when: RuntimeError(f"{error}\nadvice on debugging")})
    with pytest.raises(Refusal, match='pytorch.org/get-started.*device = "cpu"') as refusal:
        choose_device("cuda")
    assert error in str(refusal.value) and "debugging" not in str(refusal.value)


def test_a_hidden_card_is_named_as_such(machine, monkeypatch):
    machine(RuntimeError("No CUDA GPUs are available"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(Refusal, match="CUDA_VISIBLE_DEVICES is ''"):
        choose_device("cuda")


@pytest.mark.parametrize("card", [False, True])
def test_auto_says_when_it_leaves_a_card_unused(machine, tmp_path, card):
    machine(RuntimeError(OLD_DRIVER))
    if card:
        (tmp_path / "nvidia-smi").touch(0o755)
    with console.capture() as printed:
        assert choose_device("auto") == choose_device("cpu") == "cpu"
    assert ("running on the CPU" in printed.get()) == card


def test_the_algebra_stays_on_the_cpu_beside_a_card_that_torch_has_no_code_for(monkeypatch):
    def unfit(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", unfit)
    assert algebra._device.__wrapped__() is None
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
    assert algebra._device.__wrapped__() == "cuda"
