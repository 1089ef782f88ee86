import shutil
from functools import cache

import pytest
from tiny import tiny_pair

from mapdiff.models.pair import Pair
from mapdiff.plan.schema import Checkpoints, Generation


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """An architecture's folder, with `pre` and `post` in it. Tests must leave it as it is."""
    return cache(
        lambda architecture: tiny_pair(tmp_path_factory.mktemp(architecture), architecture)[0].parent
    )


@pytest.fixture
def prepacked(monkeypatch):
    """Prepack even a tiny model's weights."""
    monkeypatch.setattr("mapdiff.runtime.products.LEAST_PACKED", 0)


@pytest.fixture
def folder(saved, tmp_path):
    """A private copy of the Llama pair."""
    return shutil.copytree(saved("llama"), tmp_path / "pair")


@pytest.fixture(scope="session")
def pair_in():
    def make(folder, post="post", generation=None, remote_code=False, **settings):
        pre, post = ({"model": name, "trust_remote_code": remote_code} for name in ("pre", post))
        checkpoints = Checkpoints(pre=pre, post=post, **{"layer": 1, "device": "cpu"} | settings)
        return Pair(checkpoints, Generation(**{"max_tokens": 6} | (generation or {})), 0, folder)

    return make
