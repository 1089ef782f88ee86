"""What a finetune changed in how a model turns a context into an answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mapdiff.api import (
        Candidates,
        Decomposition,
        Maps,
        Refusal,
        Sae,
        States,
        confirm,
        decompose,
        fit_maps,
        load_sae,
        open_run,
        screen,
        test_relationships,
    )

__all__ = [
    "Candidates",
    "Decomposition",
    "Maps",
    "Refusal",
    "Sae",
    "States",
    "confirm",
    "decompose",
    "fit_maps",
    "load_sae",
    "open_run",
    "screen",
    "test_relationships",
]


def __getattr__(name: str) -> Any:
    """Load the API on first use: every import of a submodule runs this file, and must stay instant."""
    if name not in __all__:
        raise AttributeError(f"module 'mapdiff' has no attribute {name!r}")
    return getattr(import_module("mapdiff.api"), name)


def __dir__() -> list[str]:
    return __all__
