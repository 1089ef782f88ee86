"""Write `method_3.tar.xz`: studies, runs and an exploration as release 0.3.0 stores them.

Run it with that release installed and its `tests/` on PYTHONPATH. The layout is that of make_method_2.py.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from archiving import add_exploration, advance, pack, with_supplied_saes
from studies import bundle_study, tiny_study

with TemporaryDirectory() as scratch:
    root = Path(scratch)
    advance(bundle_study(root / "bundle")[0])
    advance(with_supplied_saes(tiny_study, root / "models"))
    add_exploration(root / "explored")
    pack(root, "method_3")
