"""Hashes of the analysis code, and the versions of the libraries under it."""

import ast
from functools import cache
from importlib.metadata import version
from pathlib import Path

from mapdiff.files import digest, sha256

_SOURCE = Path(__file__).parents[1]
LIBRARIES = ("mapdiff", "numpy", "pandas", "sae-lens", "scipy", "torch", "transformers")


def analysis_hash() -> str:
    """Of all the code that can change a result. The command line and the report cannot."""
    return module_hash("mapdiff.engine.runner")


@cache
def module_hash(module: str) -> str:
    """Of a module and of every module of this package that it imports, however indirectly."""
    hashes, waiting = {}, [module]
    while waiting:
        name = waiting.pop()
        if name not in hashes:
            hashes[name], imports = _read(name)
            waiting += imports
    return digest(hashes)


@cache
def _read(module: str) -> tuple[str, list[str]]:
    text = _path(module).read_text(encoding="utf-8")
    imports = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom))
    names = (
        name for n in imports for alias in n.names for name in (str(n.module), f"{n.module}.{alias.name}")
    )
    return sha256(text), [name for name in names if name.startswith("mapdiff.") and _is_module(name)]


def _path(module: str) -> Path:
    return _SOURCE.joinpath(*module.split(".")).with_suffix(".py")


def _is_module(name: str) -> bool:
    return name == name.lower() and _path(name).is_file()


@cache
def library_versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}
