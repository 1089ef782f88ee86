"""Write `format_1.tar.xz`: studies and runs as commit 1a6a0ea stored them.

Run it with that commit's `mapdiff` installed and its `tests/` on PYTHONPATH. For a simulated `bundle` and for
tiny `models`, the archive holds a study that is only `sealed`, one `frozen` and one `finished`, and the last
two's runs. The bundle `unsplit` has no split column: one study of it is `frozen`, and `leaked` went on after
its seed was amended.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from studies import bundle_study, edit_plan, mapdiff, tiny_study

STATES = {"sealed": None, "frozen": "freeze", "finished": "claims"}


def advance(draft: Path, states: dict) -> None:
    for name, until in states.items():
        study = shutil.copytree(draft, draft.with_name(name))
        mapdiff("lock", study)
        if until:
            mapdiff("run", study, "--out", f"{study}-run", "--until", until)
    shutil.rmtree(draft)


with TemporaryDirectory() as scratch, TemporaryDirectory() as other:
    root = Path(scratch)
    advance(bundle_study(root / "bundle")[0], STATES)

    # The SAEs are supplied: training would amplify the rounding of another processor.
    trained = tiny_study(Path(other))
    mapdiff("lock", trained)
    mapdiff("run", trained, "--out", Path(other, "run"), "--until", "answer-sae")
    (root / "models").mkdir()
    draft = tiny_study(root / "models")
    shutil.copytree(Path(other, "run/saes"), root / "models/saes")
    edit_plan(draft, saes={kind: f"../saes/{kind}" for kind in ("context", "answer")})
    advance(draft, STATES)

    draft, bank = bundle_study(root / "unsplit")[0], root / "unsplit/bundle/prompts.jsonl"
    prompts = pd.read_json(bank, lines=True, dtype=str).drop(columns="split")
    prompts.to_json(bank, orient="records", lines=True)
    advance(draft, {"frozen": "freeze", "leaked": "freeze"})
    edit_plan(root / "unsplit/leaked", seed=1)
    mapdiff("amend", root / "unsplit/leaked", "--reason", "another seed")
    mapdiff("run", root / "unsplit/leaked", "--out", root / "unsplit/leaked-run")

    for path in [*root.rglob("*.lock"), *root.rglob(".cache"), *root.rglob(".work")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.make_archive(str(Path(__file__).with_name("format_1")), "xztar", root)
