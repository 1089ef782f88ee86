"""Small SAEs and folders for the tests here."""

import json

import numpy as np

from mapdiff.saes.formats import sae_files
from mapdiff.stats.sae import Sae

D, WIDTH = 5, 12


def random_sae(top_k=None):
    rng = np.random.default_rng(0)
    return Sae(
        encoder=rng.standard_normal((WIDTH, D), np.float32),
        bias=rng.standard_normal(WIDTH, np.float32),
        threshold=rng.random(WIDTH, np.float32) * (top_k is None),
        decoder=rng.standard_normal((WIDTH, D), np.float32),
        decoder_bias=10 * rng.standard_normal(D, np.float32),
        top_k=top_k,
    )


def states_around(centre):
    """Rows near the centre and rows near zero, so that thresholds matter with and without centring."""
    states = np.random.default_rng(1).standard_normal((40, len(centre)), np.float32)
    states[:20] += centre
    return states


def write_folder(folder, sae):
    for name, content in sae_files(sae).items():
        (folder / name).write_bytes(content)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
