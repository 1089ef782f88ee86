"""Files that ship with the package: plans, Quarto sources and validation records."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel carries them inside the package; a checkout has them at its root.
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parents[1]


def folder(name: str) -> Path:
    return _ROOT / name
