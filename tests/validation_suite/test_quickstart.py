"""The share of all features that get a name is counted by the rule that a study uses."""

from mapdiff.record.run import Run
from validation.quickstart import live_names


def test_a_feature_that_the_study_shows_gets_the_studys_name(finished_run):
    run = Run(finished_run)
    both = live_names(run).merge(
        run.table("tables/names.csv"), on=["sae", "feature"], suffixes=("", "_stored")
    )
    assert set(both.sae) == {"context", "answer"} and both["name"].notna().any()
    assert both.terms.fillna("").tolist() == both.terms_stored.fillna("").tolist()
    assert both["name"].isna().tolist() == both.name_stored.isna().tolist()
