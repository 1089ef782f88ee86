"""Stored runs with other rows or settings, to reach the rules that no stored run does.

Run as a script with release 0.2.0 (commit 87acdb1) installed, it writes `variants.json`: what that release
decided for each.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

HERE = Path(__file__).parent
JUDGMENTS = "judgments/heldout.parquet"
EDITED = ("rows/intervention.parquet", "rows/restore.parquet", "rows/sensitivity.parquet")


def every(rows, step):
    return np.arange(len(rows)) % step == 0


def unfinished(step):
    def change(rows):
        cut_off = every(rows, step)
        return rows.assign(
            score=rows.score.mask(cut_off), raw=rows.raw.mask(cut_off, '{"rule": "unfinished"}')
        )

    return {JUDGMENTS: change}


def working_edits(unscored_step=10**6, harmless=True):
    """Every real edit takes the score from 0 to 1, which is the sealed direction, and no control does."""

    def change(rows):
        edited = (rows.control == 0) & ~rows.arm.isin(["none", "zero"])
        score = (edited * 1.0).mask((rows.arm != "none") & every(rows, unscored_step))
        empty = edited & (rows.task == "ordinary") & (not harmless)
        return rows.assign(score=score, correct=1.0, length=5, empty=empty, repeating=False)

    return dict.fromkeys(EDITED, change) | {
        "rows/fixed_text.csv": lambda rows: rows.assign(unedited=0.0, edited=0.0),
        "rows/restore_fixed_text.csv": lambda rows: rows.assign(unedited=0.0, edited=0.0),
        "frozen/choices.json": lambda choices: choices | {"undo_direction": 1, "restore_direction": 1},
    }


def planted_writer(rows):
    effects = {"raw": "activation", "gated": "activation", "writer_pre": "activation_pre"}
    effects |= {"writer_post": "activation_post"}
    return rows.assign(**{name: 0.01 * rows[name] + rows[cause] for name, cause in effects.items()})


def no_slopes(rows):
    return rows.assign(**{name: rows[name] / 1000 for name in ("raw", "adjusted", "gated")})


def labelled(_):
    score = np.arange(50) % 2
    label = np.where(np.arange(50) < 3, 1, score)
    return pd.DataFrame({"checkpoint": ["pre"] * 25 + ["post"] * 25, "score": score, "label": label})


def with_keys(**tables):
    return {"plan": lambda plan: plan | tables}


NO_SCORES = {JUDGMENTS: lambda rows: rows.assign(score=np.nan)}
NO_PAIRS = dict.fromkeys(("frozen/candidates.csv", "rows/relationships.parquet"), lambda rows: rows[:0])
NO_SLOPES = {"rows/relationships.parquet": no_slopes}
FEW_FIT_ROWS = {"frozen/fit_size.json": lambda size: size | {"rows_per_dimension": 1.0}}
CLAUDE = {"frozen/instrument.json": lambda instrument: instrument | {"identity": "Claude"}}
LABELS = {"frozen/labels.csv": labelled} | with_keys(labels={"rows": 50})
EXACT = with_keys(instrument={"kind": "python", "function": "scorer.py:score", "exact": True})
# The archive, its kind of study, and a change to each of some files.
VARIANTS = {
    "nothing to test": ("method_2", "bundle", NO_SCORES | NO_PAIRS),
    "a few unfinished answers, and no slopes": ("method_2", "bundle", unfinished(101) | NO_SLOPES),
    "many unfinished answers, and few fit rows": ("method_2", "bundle", unfinished(3) | FEW_FIT_ROWS),
    "method 1 ignores unfinished answers": ("format_1", "bundle", unfinished(3) | CLAUDE),
    "working edits": ("method_2", "models", working_edits() | {"rows/relationships.parquet": planted_writer}),
    "harmful edits": ("method_2", "models", working_edits(harmless=False) | LABELS | NO_SLOPES),
    "edits that lose scores": ("method_2", "models", working_edits(unscored_step=2) | EXACT),
    "edits under method 1": ("format_1", "models", working_edits(unscored_step=29)),
}


def varied(kind_of_run, changes):
    """A subclass of `kind_of_run` that reads its files with these changes."""

    class Varied(kind_of_run):
        def table(self, name):
            rows = super().table(name) if self.has(name) else None
            return changes[name](rows) if name in changes else rows

        def json(self, name):
            return changes.get(name, lambda content: content)(super().json(name))

    return Varied


def without_gates(hypotheses):
    """Random models fail their gates, which would hide every other rule."""
    return tuple(hypothesis.model_copy(update={"gates": ()}) for hypothesis in hypotheses)


def summary(decided):
    claims = {
        claim["id"]: [claim["verdict"], claim["estimate"], claim["g_star"]] for claim in decided["claims"]
    }
    return claims | {
        gate["id"]: [gate["passed"], gate["measurements"][-1]["value"]] for gate in decided["gates"]
    }


if __name__ == "__main__":
    from mapdiff.record.run import Run
    from mapdiff.record.seals import latest_plan

    summaries = {}
    for variant, (archive, kind, changes) in VARIANTS.items():
        with TemporaryDirectory() as scratch:
            shutil.unpack_archive(HERE / f"{archive}.tar.xz", scratch)
            run = varied(Run, changes)(Path(scratch, kind, "finished-run"))
            seal = latest_plan(run.ledger)
            plan = seal.model_copy(update={"plan": changes.get("plan", dict)(seal.plan)}).settings()
            summaries[variant] = summary(run.rules.decide(run, plan, without_gates(seal.hypotheses), {}))
    lines = (f"{json.dumps(variant)}: {json.dumps(decided)}" for variant, decided in summaries.items())
    (HERE / "variants.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
