"""The three parts of a change, and the test on the writing slope."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

from mapdiff.method.test import adjusted
from mapdiff.method.test.writing import arm_slopes, assess

ITEMS, FAMILIES = (labels.ravel().astype(str) for labels in np.indices((40, 12)))
PAIRS = pd.DataFrame({"sensitivity": [1.0], "searched": [100]})


def evidence(steering, reading, writing, by_constants=0.0, seed=0):
    """These slopes, with noise. `by_constants` is what the constants add to the hybrid's."""
    rng = np.random.default_rng(seed)
    z = rng.exponential(size=(len(ITEMS), 1)) * (rng.random((len(ITEMS), 1)) < 0.4)
    steps = np.reshape([steering, reading, writing], (3, 1, 1)) * z + 0.2 * rng.normal(size=(3, *z.shape)) + 1
    twin, steered_hybrid, post = steps.cumsum(0)
    arms = {"twin": twin, "hybrid": steered_hybrid - by_constants * z, "steered_hybrid": steered_hybrid}
    return {"activation": z, "raw": post, "gated": post} | arms


@pytest.mark.parametrize(
    ("parts", "site", "replicated"),
    [
        ((0, 0, 0.4), "writer", True),
        ((0, 0.4, 0), "reader", False),
        ((0.4, 0, 0, 0.4), "steering", False),
        ((0.6, 0, 0.2, 0.6), "steering", True),
        ((0, 0, 0), "unclear", False),
        ((0, -0.4, 0.4), "unclear", False),  # the writer undoes the reader
        ((0, 0, 0.4, -0.4), "writer", False),  # poor constants, which post and the hybrid both lack
    ],
)
def test_only_writing_that_shows_in_the_answers_replicates(parts, site, replicated):
    (row,) = assess(PAIRS, evidence(*parts), ITEMS, FAMILIES, 0.05).itertuples()
    assert (row.site, row.replicated) == (site, replicated)
    assert (row.steering, row.reading, row.writing) == pytest.approx(parts[:3], abs=0.05)


@given(st.integers(0, 10**6), st.sampled_from(["twin", "hybrid", "steered_hybrid"]))
def test_the_parts_slopes_sum_to_the_raw_one_even_if_an_arm_lacks_some_states(seed, arm):
    rows = evidence(*np.random.default_rng(seed).normal(size=3), seed=seed)
    rows[arm] = np.where(np.arange(len(ITEMS))[:, None] < 12, np.nan, rows[arm])
    slopes = {name: slope for name, [slope] in arm_slopes(rows, ITEMS, FAMILIES).items()}
    assert sum(slopes[part].value for part in ("steering", "reading", "writing")) == pytest.approx(
        slopes["raw"].value
    )
    assert slopes["raw"].n == len(ITEMS) - 12


def test_the_writing_slope_is_two_stage_least_squares():
    rows = evidence(0.3, 0.1, 0.2)
    z, y = rows["activation"][:, 0], (rows["raw"] - rows["steered_hybrid"])[:, 0]
    first = sm.OLS(z, sm.add_constant(np.sqrt(z))).fit().fittedvalues
    wanted = sm.OLS(y, sm.add_constant(first)).fit().params[1]
    assert arm_slopes(rows, ITEMS, FAMILIES)["writing"][0].value == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("steering", "has_twin", "replicated"), [(0.4, False, True), (0.4, True, False), (0, True, True)]
)
def test_without_hybrids_the_twin_still_keeps_steering_out(steering, has_twin, replicated):
    rows = evidence(steering, 0, 0.4 - steering)
    rows |= {
        "adjusted": rows["raw"],
        "shared_variance": 0 * rows["raw"],
        "shared_degrees": 0 * rows["raw"] + 30,
    }
    rows["twin"] = rows["twin"] * (1 if has_twin else np.nan)
    assert adjusted.assess(PAIRS, rows, ITEMS, FAMILIES, 0.05).replicated[0] == replicated
