"""A real model against itself with its residual stream permuted: the same function, and no usable hybrid."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import tomlkit
import torch

from mapdiff import shipped
from mapdiff.cli.lock import lock
from mapdiff.method.pipeline import PIPELINE
from mapdiff.plan.toml import PLAN_FILE
from mapdiff.record.run import Run
from mapdiff.runner.runner import run_study
from mapdiff.runner.study import Study
from validation.result_rows import checked, reported, result_table

ITEMS = 16  # in each split: a failing hybrid needs few prompts to show


def permute_states(model: Any) -> None:
    """For Llama's layout."""
    order = torch.arange(model.config.hidden_size).roll(5)
    for name, weight in model.named_parameters():
        writes = name.endswith(("o_proj.weight", "down_proj.weight"))
        weight.data = weight.data.index_select(0 if writes else -1, order)


def run_control(folder: Path) -> pd.DataFrame:
    study = _study(folder / "study")
    lock(study)
    run_study(PIPELINE, study, folder / "run", until="freeze")
    run = Run(folder / "run")
    failing = run.table("tables/hybrid_gate.csv").query("status == 'fail'").reader.nunique()
    slope = run.json("frozen/test.json")["slope"]
    same = run.table("answers/development.parquet").groupby("id").tokens.nunique().eq(1).mean()
    rows = [
        reported("prompts on which both checkpoints give one answer", f"{same:.0%}", value=same),
        checked("hybrids that fail their gate", f"{failing} of 2", "some", failing > 0),
        checked("the slope that the freeze seals", slope, "adjusted", slope == "adjusted"),
    ]
    return result_table("Re-encoded states", rows)


def _study(folder: Path) -> Study:
    quickstart = Study(shipped.folder("prereg") / "quickstart")
    assert quickstart.pair
    model = replace(quickstart.pair, plain=True).load("post").model  # prepacked weights cannot be saved
    permute_states(model)
    model.save_pretrained(folder / "post")
    quickstart.pair.prompter.tokenizer.save_pretrained(folder / "post")
    plan = tomlkit.parse((quickstart.folder / PLAN_FILE).read_text(encoding="utf-8")).unwrap()
    plan["checkpoints"] |= {"pre": plan["checkpoints"]["post"], "post": {"model": "post"}}
    plan |= {"title": "Planted control: re-encoded states", "planted": True, "caveats": []}
    plan |= {"intervention": {"arms": []}, "restore": {"enabled": False}, "demonstration": False}
    (folder / PLAN_FILE).write_text(tomlkit.dumps(plan), encoding="utf-8")
    prompts = pd.read_csv(quickstart.folder / "prompts.csv", dtype=str, keep_default_na=False)
    kept = prompts.drop_duplicates("item").groupby("split").head(ITEMS).item
    prompts[prompts.item.isin(kept)].to_csv(folder / "prompts.csv", index=False)
    return Study(folder)
