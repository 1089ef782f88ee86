import shutil
import subprocess
import sys

import numpy as np
import pytest
from studies import copy_of

import mapdiff


def test_an_exploration_gives_its_own_answers_and_a_named_feature(exploration):
    found = mapdiff.open_run(exploration[0])
    finding, prompts = found.table("findings").iloc[0], found.table("prompts").set_index("id").prompt
    for row in found.table("answers").sample(6, random_state=0).itertuples():
        assert found.generate(prompts[row.id], reader=row.checkpoint, writer=row.checkpoint) == row.text
    feature = found.feature("answer", finding.answer_feature)
    assert "q" in feature.name and feature.examples.answer.str.contains("q").all()
    assert found.predict("does Zed hide n999").change.abs().max() > 0
    assert found.generate("does ann see it", add=feature, dose=0) == found.generate("does ann see it")
    assert "qq" in found.generate("does ann see it", add=feature, dose=5)


def test_a_run_gives_its_tables_maps_and_hybrids(finished_run):
    run = mapdiff.open_run(finished_run)
    assert {"relationships", "map_fit", "answers/heldout"} <= set(run.tables)
    assert run.maps.operator_change.shape == (16, 16) and len(run.saes.context.bias) == 32
    prompts = run.table("plan/prompts").set_index("id").prompt
    hybrid = run.table("answers/swapped-development").query("arm == 'hybrid'")
    for row in hybrid.sample(4, random_state=0).itertuples():
        assert run.generate(prompts[row.id], reader="post", writer="pre") == row.text
    examples = run.feature("context", run.table("relationships").context_feature[0]).examples
    assert np.all(np.diff(examples.activation) <= 0) and not examples.prompt.str.startswith("new ").any()


def test_every_table_opens_in_a_new_process(finished_run):
    code = "import sys, mapdiff; r = mapdiff.open_run(sys.argv[1]); print(len([*map(r.table, r.tables)]))"
    assert int(subprocess.check_output([sys.executable, "-c", code, finished_run])) > 30


def test_what_cannot_be_given_is_refused(finished_run, bundle_run, tmp_path):
    study, folder = copy_of(finished_run, tmp_path)
    run = mapdiff.open_run(folder)
    shutil.copyfile(tmp_path / "pre" / "model.safetensors", tmp_path / "post" / "model.safetensors")
    for cause, call in {
        "not a run": lambda: mapdiff.open_run(study),
        "no table 'x'": lambda: run.table("x"),
        "features 0 to 31": lambda: run.feature("answer", -1),
        "'context' or 'answer'": lambda: run.feature("prompt", 1),
        "not those that were sealed": lambda: run.generate("Hm?"),
        "no models": lambda: mapdiff.open_run(bundle_run).predict("Hm?"),
    }.items():
        with pytest.raises(mapdiff.Refusal, match=cause):
            call()
