"""Write `format_1.tar.xz`: studies and runs as commit 1a6a0ea stored them.

Run it with that commit's `mapdiff` installed and its `tests/` on PYTHONPATH. For a simulated `bundle` and for
tiny `models`, the archive holds a study that is only `sealed`, one `frozen` and one `finished`, and the last
two's runs. The bundle `unsplit` has no split column: one study of it is `frozen`, and `leaked` went on after
its seed was amended.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from archiving import advance, pack, with_supplied_saes
from studies import bundle_study, edit_plan, mapdiff, tiny_study

with TemporaryDirectory() as scratch:
    root = Path(scratch)
    advance(bundle_study(root / "bundle")[0])
    advance(with_supplied_saes(tiny_study, root / "models"))

    draft, bank = bundle_study(root / "unsplit")[0], root / "unsplit/bundle/prompts.jsonl"
    prompts = pd.read_json(bank, lines=True, dtype=str).drop(columns="split")
    prompts.to_json(bank, orient="records", lines=True)
    advance(draft, {"frozen": "freeze", "leaked": "freeze"})
    edit_plan(root / "unsplit/leaked", seed=1)
    mapdiff("amend", root / "unsplit/leaked", "--reason", "another seed")
    mapdiff("run", root / "unsplit/leaked", "--out", root / "unsplit/leaked-run")
    pack(root, "format_1")
