"""The Qwen study's sizing, and the code of `make gpu-check` at a tiny shape on the CPU."""

import re

import numpy as np
import pandas as pd
import pytest

from mapdiff.plan.toml import read_toml
from mapdiff.progress import console
from mapdiff.runner.workload import hours
from validation.qwen import gpu_check, sizes
from validation.qwen.shapes import PROMPT_TOKENS, STUDY, local_plan

TINY = {
    "vocab_size": 800,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def test_the_gpu_check_runs_every_step_on_a_cpu(tmp_path):
    plan = local_plan(
        checkpoints={"device": "cpu", "layer": 1, "batch_size": 40},
        generation={"max_tokens": 16},
        instrument={"device": "cpu"},
    )
    with console.capture() as captured:
        gpu_check.gpu_check(tmp_path, plan, TINY, TINY)
    printed = captured.get()
    for step in ("five arms", "Undo, to 16", "Restore, to 4", "judge", "explore", "ran on the CPU"):
        assert step in printed
    assert re.search(r"a decoding step +[\d.e+]+ +4\.5\n", printed)  # 3 blocks at 1.5 ms
    assert (tmp_path / "explored/tables/findings.csv").is_file()


@pytest.mark.parametrize(("heldout", "quoted"), [({}, 13.4), ({"pressure": sizes.FEWER_PROMPTS}, 3.8)])
def test_the_plan_takes_the_hours_that_the_manual_quotes(tmp_path, heldout, quoted):
    rows = read_toml(STUDY / "bank.toml")["rows"]
    rows["heldout"] |= heldout
    kinds = [(split, kind) for split in rows for kind, count in rows[split].items() for _ in range(count)]
    bank = pd.DataFrame(kinds, columns=["split", "kind"])
    costs = sizes.costs_of(tmp_path, local_plan(), bank, [PROMPT_TOKENS])
    assert sum(hours(costs.study, costs.assumed_rates(256)).values()) == pytest.approx(quoted, abs=0.1)


def test_the_simulated_undo_finds_a_move_and_not_its_absence():
    rows = np.arange(2400)
    prompts = pd.DataFrame({"item": rows % 301, "family": rows % 120})
    none, some = (sizes.undo_trials(local_plan(), prompts, moved, trials=20) for moved in (0, 0.5))
    assert sum(estimate.low > 0 for estimate in none) <= 1
    assert all(estimate.low > 0 for estimate in some)
