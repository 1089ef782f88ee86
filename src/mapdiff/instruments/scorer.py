"""A user's own Python function as the instrument."""

import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from mapdiff.errors import Refusal
from mapdiff.instruments.interface import Exchange, Judgment
from mapdiff.plan.instrument import PythonSettings


class ScorerFault(Refusal):
    """The function failed on `exchange`. The caller knows which row that is."""

    def __init__(self, exchange: Exchange, problem: str) -> None:
        super().__init__(problem)
        self.exchange = exchange


def source(settings: PythonSettings, base: Path) -> bytes:
    """The scorer's file with Unix line endings, so that a checkout on Windows has the same identity."""
    try:
        return (base / settings.file).read_bytes().replace(b"\r\n", b"\n")
    except OSError as error:
        raise Refusal(
            f"The scorer {base / settings.file} cannot be read ({error.strerror}). Put it beside the plan."
        ) from None


class Scorer:
    def __init__(self, settings: PythonSettings, base: Path) -> None:
        self._name, self._path = settings.function, str(base / settings.file)
        code, module = source(settings, base), ModuleType("mapdiff_scorer")
        module.__file__, sys.modules[module.__name__] = self._path, module  # dataclasses look it up
        try:
            exec(compile(code, self._path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise Refusal(
                f"{self._path} cannot be run: {self._explain(error)}. Only that file is sealed, so it may "
                "import installed packages alone."
            ) from None
        name = settings.function.rpartition(":")[2]
        if not callable(function := getattr(module, name, None)):
            raise Refusal(f"{self._path} has no function {name}. Define {name}(prompt, answer).")
        self._function: Callable[[str, str], Any] = function

    def judge(self, exchanges: Sequence[Exchange]) -> list[Judgment]:
        return [self._judge(exchange) for exchange in exchanges]

    def _judge(self, exchange: Exchange) -> Judgment:
        try:
            value = self._function(exchange.prompt, exchange.answer)
        except (Exception, SystemExit) as error:
            raise ScorerFault(exchange, f"{self._name} raised {self._explain(error)}") from None
        if value is None:
            return Judgment(None, "None")
        if not (isinstance(value, int | float | np.integer | np.floating | np.bool_) and 0 <= value <= 1):
            raise ScorerFault(
                exchange, f"{self._name} returned {value!r:.80}, and not a number from 0 to 1 or None"
            )
        return Judgment(float(value), str(value))

    def _explain(self, error: BaseException) -> str:
        lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == self._path]
        return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")
