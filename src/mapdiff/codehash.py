"""Hashes of the analysis code, and the versions of the libraries under it.

Code is hashed by its syntax tree, so comments, docstrings and formatting do not count. Nor does code that
cannot change a number: messages, progress, downloads and workers.
"""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.metadata import version
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from mapdiff.files import digest

RELEASE = "0.3.0"
LIBRARIES = ("numpy", "pandas", "sae-lens", "scipy", "torch", "transformers")
# They cannot change a study's results, unless the analysis imports them.
FRONT_ENDS = {"__main__", "api", "cli", "explore", "legacy", "notebook", "report"}
# The analysis imports these, but only to fetch, check, spread or announce its work.
PLUMBING = {
    f"mapdiff.{name}"
    for name in (
        "codehash",
        "commit",
        "errors",
        "progress",
        "runner.jobs",
        "runner.old_studies",
        "runner.preflight",
        "runner.ray_cluster",
        "runner.ray_worker",
        "runner.stops",
        "runner.workload",
        "plan.migration",
        "record.packet",
        "record.timestamp",
        "runtime.cuda",
        "runtime.hub",
        "runtime.memory",
        "runtime.remote",
    )
}


def analysis_hash() -> str:
    """Hash of every module outside the front ends, and of all that those import."""
    analysis = (name for name in _paths() if not FRONT_ENDS & {*name.split(".")[1:2]})
    return hash_of(imported_by(*analysis))


def hash_of(modules: Iterable[str]) -> str:
    return digest({name: _parse(name)[0] for name in modules})


@cache
def imported_by(*modules: str) -> frozenset[str]:
    """The modules, their parent packages, and all of this package that they import, however indirectly."""
    reached = set()
    waiting = list(modules)
    while waiting:
        if (name := waiting.pop()) in _paths() and name not in reached and name not in PLUMBING:
            reached.add(name)
            waiting += [name.rpartition(".")[0], *_parse(name)[1]]
    return frozenset(reached)


@cache
def _paths() -> dict[str, Path]:
    package = Path(__file__).parent
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("[!.]*.py")
    }


@cache
def _parse(module: str) -> tuple[str, list[str]]:
    """A module's hash, and the names that it imports."""
    path = _paths()[module]
    tree = ast.parse(path.read_bytes())
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    return digest(_canonical(tree)), list(_imports(tree, package))


def _imports(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        source = resolve_name("." * node.level + (node.module or ""), package)
        yield from (source, *(f"{source}.{alias.name}" for alias in node.names))
    for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if isinstance(node, ast.If) and for_types else ast.iter_child_nodes(node):
        yield from _imports(child, package)


def _canonical(node: Any) -> Any:
    """Unlike `ast.dump`, this is the same under every Python version: empty fields are left out."""
    match node:
        case ast.Pass() | ast.Expr(value=ast.Constant()):
            return None
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id="console")))):
            return None
        case ast.ImportFrom(module=module) if module in PLUMBING:
            return None
        case ast.Raise(exc=ast.Call(func=error)):
            return ["raise", _canonical(error)]
        case ast.Call(func=ast.Name(id="Refusal" | "AmendmentAdvised")):
            return "Refusal"
        case ast.Call(func=ast.Name(id="track"), args=[steps, _]):
            return _canonical(steps)
        case ast.Call(func=ast.Attribute(attr="model_shards") as method, args=[jobs, _]):
            return [_canonical(method), _canonical(jobs)]
        case ast.Constant(value=value):
            return ascii(value)
        case ast.JoinedStr(values=parts):
            return ["f", _canonical([part for part in parts if getattr(part, "value", None) != ""])]
        case ast.AST():
            fields = ((name, _canonical(value)) for name, value in ast.iter_fields(node))
            return [type(node).__name__, {name: value for name, value in fields if value not in (None, [])}]
        case list():
            return [tree for item in node if (tree := _canonical(item)) is not None or item is None]
    return node


@cache
def library_versions() -> dict[str, str]:
    return {"mapdiff": RELEASE} | {name: version(name) for name in LIBRARIES}
