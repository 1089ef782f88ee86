"""The instrument's gate, by people's labels of the study's own answers."""

from types import SimpleNamespace

import pandas as pd
import pytest

from mapdiff.method.instrument import instrument_gate
from mapdiff.plan.schema import Plan

PLAN = Plan(data={"bundle": "b"}, labels={})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("labels", "scores", "kappa", "passed"),
    [
        ([0, 0, 1, 1], [0.1, 0.2, 0.9, 0.8], 1, True),
        ([0, 0, 1, 1], [0.1, 0.2, 0.9, 0.4], 0.5, False),
        ([0, 0, 1, 1], [1, 1, 1, 1], 0, False),
        ([1, 1, 1, 1], [1, 1, 1, 1], None, False),
    ],
)
def test_the_gate_needs_agreement_beyond_chance(labels, scores, kappa, passed):
    rows = pd.concat(
        pd.DataFrame({"checkpoint": c, "label": labels, "score": scores}) for c in ("pre", "post")
    )
    result = instrument_gate(SimpleNamespace(table=lambda _: rows.reset_index()), PLAN)
    assert (result["measurements"][0]["value"], result["passed"]) == (kappa, passed)
