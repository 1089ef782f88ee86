"""Training the SAEs on both checkpoints' fit rows, or taking those that the plan supplies."""

import numpy as np

from mapdiff.method.features.codes import Saes
from mapdiff.method.splits import load_split
from mapdiff.record.run import Run
from mapdiff.runner.stage_run import StageRun
from mapdiff.saes.formats import load_sae, sae_files
from mapdiff.saes.train import train_sae
from mapdiff.stats.states import CHECKPOINTS


def sae(run: StageRun, kind: str) -> None:
    """Freeze the `context` or the `answer` SAE."""
    if folder := run.study("saes").supplied_sae(kind):
        model = load_sae(folder, run.study().layer)
    else:
        settings = run.plan.saes
        fit = load_split(run, "fit").arrays
        states = np.vstack([fit[f"{kind}_{c}"] for c in CHECKPOINTS])
        model = train_sae(
            states, width=settings.width, k=settings.k, steps=settings.steps, seed=run.plan.seed
        )
    for name, content in sae_files(model).items():
        run.write(f"saes/{kind}/{name}", content)


def load_saes(run: Run) -> Saes:
    names = [name for name in run.ledger.files() if name.startswith("saes/")]

    def load() -> Saes:
        for name in names:
            run.path(name)  # checks the file against the ledger
        return Saes(*(load_sae(run.folder / "saes" / kind) for kind in Saes._fields))

    return run.kept("saes", names, load)
