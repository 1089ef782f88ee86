import pytest

from mapdiff.method.outcomes import Outcome, with_enough_evidence
from mapdiff.plan.hypotheses import HYPOTHESES


@pytest.mark.parametrize(
    ("verdict", "rows", "clusters", "wanted"),
    [
        ("no_effect", 30, 4, "no_effect"),
        ("no_effect", 29, 20, "inconclusive"),
        ("no_effect", 500, 3.9, "inconclusive"),
        ("no_effect", 500, float("nan"), "inconclusive"),
        ("supported", 20, 3, "supported"),
    ],
)
def test_no_effect_needs_the_rows_and_clusters_that_the_sealed_rules_state(verdict, rows, clusters, wanted):
    assert with_enough_evidence(Outcome(verdict, "", n=rows, g_star=clusters)).verdict == wanted
    assert all("30 prompts and 4 effective clusters" in claim.rule for claim in HYPOTHESES)
