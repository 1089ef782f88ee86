"""Write `method_2.tar.xz`: studies, runs and an exploration as release 0.2.0 stored them.

Run it with that release installed and its `tests/` on PYTHONPATH. `bundle` and `models` are laid out as in
make_format_1.py. `explored` holds a tiny pair, its prompts and the exploration `found`.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from archiving import add_exploration, advance, pack, with_supplied_saes
from studies import bundle_study, edit_plan, swapped_study


def scored_by_entailment(folder: Path) -> Path:
    edit_plan(study := swapped_study(folder), instrument={"kind": "entailment"})
    return study


with TemporaryDirectory() as scratch:
    root = Path(scratch)
    advance(bundle_study(root / "bundle", method=2)[0])
    advance(with_supplied_saes(scored_by_entailment, root / "models"))
    add_exploration(root / "explored")
    pack(root, "method_2")
