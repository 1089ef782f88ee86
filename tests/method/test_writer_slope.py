"""Reader and writer effects, and the test on the writer slope."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

from mapdiff.method.arms.hybrids import Hybrids
from mapdiff.method.test.writer import assess, swap_slopes

ITEMS, FAMILIES = (labels.ravel().astype(str) for labels in np.indices((40, 12)))
PAIRS = pd.DataFrame({"sensitivity": [1.0], "searched": [100]})


@given(st.integers(0, 10**6))
def test_the_effects_recover_a_two_by_two_design(seed):
    pre, reader, writer, interaction = np.random.default_rng(seed).normal(size=(4, 7, 3))
    hybrids = Hybrids(pre_post=pre + writer, post_pre=pre + reader)
    effects = hybrids.effects(pre, pre + reader + writer + interaction)
    np.testing.assert_allclose(effects["reader"], reader + interaction / 2, atol=1e-12)
    np.testing.assert_allclose(effects["writer"], writer + interaction / 2, atol=1e-12)
    np.testing.assert_allclose(effects["interaction"], interaction, atol=1e-12)


def evidence(writer, reader, seed=0, shift=0.0):
    """Post's reader doubles the context feature. `shift` is a constant writer effect under post's reader."""
    rng = np.random.default_rng(seed)
    z = rng.exponential(size=(len(ITEMS), 1)) * (rng.random((len(ITEMS), 1)) < 0.4)
    noise = 0.3 * rng.normal(size=(3, *z.shape))
    under_pre, under_post = writer * z + noise[0], writer * 2 * z + noise[1] + shift
    raw = (under_pre + under_post) / 2 + reader * 1.5 * z + noise[2]
    swapped = {
        "activation_pre": z,
        "activation_post": 2 * z,
        "writer_pre": under_pre,
        "writer_post": under_post,
    }
    shared = {"shared_variance": 0 * z, "shared_degrees": 0 * z + 30}
    return {"activation": 1.5 * z, "raw": raw, "adjusted": raw, "gated": raw} | shared | swapped


@pytest.mark.parametrize(
    ("writer", "reader", "site", "replicated"),
    [
        (0.4, 0, "writer", True),
        (0, 0.4, "reader", False),
        (0.4, 0.4, "both", True),
        (0, 0, "unclear", False),
        (0.4, -0.4, "writer", False),
    ],
)
def test_only_a_writer_effect_that_shows_in_the_answers_replicates(writer, reader, site, replicated):
    (row,) = assess(PAIRS, evidence(writer, reader), ITEMS, FAMILIES, 0.05).itertuples()
    assert (row.site, row.replicated) == (site, replicated)
    assert (row.writer, row.reader) == pytest.approx((writer, reader), abs=0.05)


def test_the_writer_slope_is_two_stage_least_squares_with_an_intercept_for_each_reader():
    found = evidence(0.2, 0.1, shift=3.0)
    z, y = (
        np.vstack([found[f"{name}_{c}"] for c in ("pre", "post")])[:, 0] for name in ("activation", "writer")
    )
    readers = np.repeat(np.eye(2), len(ITEMS), axis=0)
    first = sm.OLS(z, np.column_stack([np.sqrt(z), readers])).fit().fittedvalues
    wanted = sm.OLS(y, np.column_stack([first, readers])).fit().params[0]
    assert swap_slopes(found, ITEMS, FAMILIES)["writer"][0].value == pytest.approx(wanted)
    assert wanted == pytest.approx(0.2, abs=0.05)


def test_rows_without_a_hybrids_state_are_left_out_of_its_slopes_alone():
    found = evidence(0.4, 0)
    found["writer_pre"][:12] = np.nan
    slopes = swap_slopes(found, ITEMS, FAMILIES)
    assert slopes["reader"][0].n == len(ITEMS) - 12 and np.isfinite(slopes["writer"][0].low)
