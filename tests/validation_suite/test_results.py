"""Counting trials, resuming them, and the figures that the manual quotes."""

import pandas as pd
import pytest

from mapdiff.record.run import Run
from mapdiff.record.table_io import load_table
from mapdiff.runner.study import Study
from validation.__main__ import RESULTS, run_trials, write_results
from validation.known_truths import KNOWN_TRUTHS
from validation.measures import RARE, Measure
from validation.sae_seeds import verdicts_trial, with_other_saes
from validation.series import Series, adopt, waiting

REPLICATES = Measure("it replicates", lambda trials: trials.replicated, RARE)


def committed(name):
    return load_table(f"validation/{name}.csv", RESULTS / f"{name}.csv")


@pytest.mark.parametrize(
    ("count", "status", "high"), [(0, "met", 0.0881), (2, "met", 0.1692), (3, "missed", 0.2039)]
)
def test_a_count_of_forty_has_its_exact_interval_and_no_allowance_for_chance(count, status, high):
    row = REPLICATES.row(pd.DataFrame({"replicated": [1] * count + [0] * (40 - count)}))
    assert (row["count"], row["trials"], row["status"]) == (count, 40, status)
    assert row["value_high"] == pytest.approx(high, abs=1e-4)


def test_a_stopped_validation_reports_what_it_ran_and_resumes_with_the_rest(tmp_path):
    ran = []

    def work(seed):
        if len(ran) == 3:
            ran.append("stopped")
            raise KeyboardInterrupt
        ran.append(seed)
        return {"replicated": 0}

    sizes = {"long": ("tiny", 4), "short": ("tiny", 2), "costly": ("smollm2", 1)}
    series = [Series(part, truth, work, range(seeds), [REPLICATES]) for truth, (part, seeds) in sizes.items()]
    with pytest.raises(KeyboardInterrupt):
        run_trials(series, tmp_path)
    targets = write_results(series, tmp_path, tmp_path)
    assert targets.trials.tolist() == [2, 1, 0] and targets.status.iloc[-1] == "not_run"
    recorded = load_table("validation/trials.csv", tmp_path / "trials.csv")
    run_trials(series, tmp_path)
    assert ran == [0, 0, 1, "stopped", 2, 1, 3, 0] and not waiting(series, tmp_path)

    assert write_results(series, tmp_path, tmp_path).trials.tolist() == [4, 2, 1]
    assert write_results(series, tmp_path / "no cache", tmp_path, keep=True).trials.tolist() == [4, 2, 1]

    adopt(recorded, series, tmp_path / "new cache")
    assert [(one.truth, seed) for one, seed in waiting(series, tmp_path / "new cache")] == [
        ("long", 2),
        ("short", 1),
        ("long", 3),
        ("costly", 0),
    ]


def test_the_targets_follow_from_the_trials_and_the_manual_quotes_them():
    trials = committed("trials").query("part == 'tiny'")
    targets = committed("targets").query("part == 'tiny'").set_index(["truth", "measure"])
    manual = (RESULTS.parents[1] / "docs/validation.md").read_text("utf-8").splitlines()
    for known in KNOWN_TRUTHS.values():
        [line] = [line for line in manual if line.startswith(f"| {known.words} |")]
        for measure in known.measures:
            row = measure.row(trials[trials.truth == known.words].astype(object).infer_objects())
            recorded = targets.loc[known.words, measure.words]
            assert row["status"] == recorded.status and row["trials"] == recorded.trials
            if measure.target:
                assert f"{recorded['count']:.0f} of {recorded.trials}" in line
                assert row["count"] == recorded["count"]


def test_a_finished_run_analysed_again_in_memory_keeps_its_verdicts_and_another_seed_moves_its_saes(
    finished_run,
):
    study = Study(finished_run.parent / "study")
    run = Run(finished_run)
    sealed = {claim["id"]: claim["verdict"] for claim in run.json("claims.json")["claims"]}
    assert verdicts_trial(study, finished_run, 0).items() >= sealed.items()
    name = "saes/context/sae_weights.safetensors"
    for seed in (0, 1):
        again = with_other_saes(study, run, seed)
        assert ((again.folder / name).read_bytes() == run.path(name).read_bytes()) == (seed == 0)
