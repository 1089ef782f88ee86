"""What is refused whatever the format, and what loading may import."""

import subprocess
import sys

import numpy as np
import pytest
from saes.examples import WIDTH, D, random_sae, write_folder
from safetensors.numpy import load_file, save_file

from mapdiff.errors import Refusal
from mapdiff.saes.formats import load_sae


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path, random_sae())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b_enc": np.full(WIDTH, np.nan)}, "b_enc holds NaN"),
        ({"W_dec": np.full((WIDTH, D), np.inf)}, "W_dec holds NaN or infinite"),
        ({"W_dec": np.ones((D, WIDTH))}, "W_dec has shape"),
        ({"b_dec": np.ones((1, D))}, "b_dec has shape"),
        ({"threshold": np.ones(WIDTH - 1)}, "threshold has shape"),
        ({"W_skip": np.ones((D, D))}, "holds `W_skip`"),
        ({"scaling_factor": np.full(WIDTH, 2.0)}, "holds `scaling_factor`"),
        ({"W_enc": np.ones((D, WIDTH), np.int8)}, "I8 tensors"),
    ],
)
def test_bad_tensors_are_refused_by_name(folder, change, message):
    path = folder / "sae_weights.safetensors"
    save_file(load_file(path) | change, path)
    with pytest.raises(Refusal, match=message):
        load_sae(folder)


@pytest.mark.parametrize("name", ["cfg.json", "sae_weights.safetensors"])
@pytest.mark.parametrize("kept", [0, 20, -4])
def test_truncated_files_are_refused_by_name(folder, name, kept):
    (folder / name).write_bytes((folder / name).read_bytes()[:kept])
    with pytest.raises(Refusal, match=f"{name}.*copy (it|the SAE) again"):
        load_sae(folder)


@pytest.mark.parametrize("name", ["cfg.json", "sae_weights.safetensors"])
def test_missing_files_are_refused_by_name(folder, name):
    (folder / name).unlink()
    with pytest.raises(Refusal, match=name):
        load_sae(folder)


def test_loading_safetensors_imports_no_heavy_library(folder):
    script = (
        "import pathlib, sys, mapdiff.saes.train; from mapdiff.saes.formats import load_sae;"
        "print(load_sae(pathlib.Path(sys.argv[1])).bias.size, {'torch', 'sae_lens'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, folder], text=True)
    assert output.split() == [str(WIDTH), "set()"]
