import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from saes.examples import write_folder

from mapdiff.errors import Refusal
from mapdiff.saes.formats import load_sae, sae_files
from mapdiff.saes.train import train_sae


def planted(n, seed=0):
    """Rows of width 16 that each mix about two of 12 fixed directions."""
    directions = np.random.default_rng(0).standard_normal((12, 16))
    rng = np.random.default_rng(seed + 1)
    return (rng.random((n, 12)) < 1 / 6) * rng.uniform(1, 2, (n, 12)) @ directions + rng.normal(
        0, 0.05, (n, 16)
    )


def small(states, **changes):
    return train_sae(states, **{"width": 32, "k": 4, "steps": 30, "seed": 0} | changes)


def explained(sae, states):
    return 1 - np.mean((states - sae.decode(sae.encode(states))) ** 2) / states.var(axis=0).mean()


def test_training_explains_new_rows_far_from_the_origin():
    offset = np.r_[3000, -500, np.zeros(14)]
    states, new = planted(400) + offset, planted(400, seed=1) + offset
    assert explained(small(states, steps=300), new) > 0.9 > explained(small(states, steps=1), new)


@settings(max_examples=8)
@given(k=st.integers(1, 8), steps=st.integers(1, 30), seed=st.integers(0, 2**64))
def test_l0_is_near_k_however_short_the_run(k, steps, seed):
    sae = small(planted(300), k=k, steps=steps, seed=seed)
    assert sae.encode(planted(300)).nnz / 300 == pytest.approx(k, abs=0.02)
    assert sae.encode(planted(300, seed=1)).nnz / 300 == pytest.approx(k, rel=0.25)


def test_a_row_encodes_the_same_alone_and_in_a_batch():
    states = planted(50).astype(np.float32)
    sae = small(states)
    alone = np.vstack([sae.encode(row[None]).toarray() for row in states])
    assert_allclose(sae.encode(np.vstack([states, 100 * states])).toarray()[:50], alone, atol=1e-4)


def test_scale_and_mean_are_folded_into_the_saved_weights(tmp_path):
    states = planted(300)
    moved = 100 * states + 10_000
    plain, folded = small(states), load_sae(write_folder(tmp_path, small(moved)))
    codes = folded.encode(moved)
    assert_allclose(codes.toarray(), plain.encode(states).toarray(), atol=2e-3)
    assert_allclose(folded.decode(codes), 100 * plain.decode(plain.encode(states)) + 10_000, atol=0.5)


def test_a_seed_fixes_every_bit_and_no_global_state_is_used(tmp_path, monkeypatch, capfd):
    states = planted(100)
    first = small(states)
    torch.rand(1), np.random.rand(), random.random()
    before = torch.get_rng_state(), np.random.get_state(), random.getstate()
    monkeypatch.chdir(tmp_path)
    capfd.readouterr()
    with torch.no_grad():
        second = small(states)

    assert sae_files(first) == sae_files(second) != sae_files(small(states, seed=1))
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_equal(np.random.get_state(), before[1])
    assert random.getstate() == before[2]
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())
    assert_array_equal(states, planted(100))
    assert {array.dtype.name for array in vars(first).values() if array is not None} == {"float32"}


@pytest.mark.parametrize(
    "states",
    [
        planted(3),
        np.float16(1000 * planted(50)),
        np.vstack([np.eye(16), -np.eye(16), np.zeros((16, 16))]),
        np.repeat(planted(10), 20, axis=0),
    ],
    ids=["fewer rows than features", "squares overflow float16", "rows at the mean", "repeated rows"],
)
def test_awkward_states_give_a_working_sae(states):
    sae = small(states, steps=100)
    assert explained(sae, states.astype(np.float32)) > 0.3


def test_k_as_large_as_the_width_gives_a_relu():
    assert not small(planted(50), width=4, k=4).threshold.any()


@pytest.mark.parametrize(
    ("states", "changes", "message"),
    [
        (planted(50), {"k": 33}, "k from 1 to its width"),
        (planted(50), {"k": 0}, "k from 1 to its width"),
        (planted(50), {"steps": 0}, "at least one step"),
        (planted(50)[0], {}, "two or more rows"),
        (planted(1), {}, "two or more rows"),
        (np.full((50, 16), 0.1), {}, "all the same"),
        (np.r_[planted(5), np.full((1, 16), np.nan)], {}, "NaN"),
    ],
)
def test_impossible_requests_are_refused(states, changes, message):
    with pytest.raises(Refusal, match=message):
        small(states, **changes)
