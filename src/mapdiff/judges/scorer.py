"""A user's own Python function as the instrument."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from mapdiff.errors import Refusal
from mapdiff.judges.interface import Exchange, Failure, Judgment
from mapdiff.judges.scorer_files import sealed_names, source
from mapdiff.plan.instrument import PythonSettings


class Scorer:
    def __init__(self, settings: PythonSettings, base: Path, sealed: bool = True) -> None:
        """Outside a study nothing is `sealed` with it, and `base` need hold no plan."""
        self._name = settings.function
        self._base = base.absolute()
        self._path = self._base / settings.file
        code = source(settings, base)
        names = sealed_names(settings, base) if sealed else []
        module_files = [Path(name) for name in names if name.endswith(".py")]
        beside = [name for name in module_files if name.is_relative_to(Path(settings.file).parent)]
        depth = len(Path(settings.file).parent.parts)
        self._local_packages = {name.with_suffix("").parts[depth] for name in beside}
        self._local_modules: dict[str, ModuleType] = {}

        module = ModuleType("mapdiff_scorer")
        module.__file__ = str(self._path)
        sys.modules[module.__name__] = module  # dataclasses look it up
        try:
            with self._local_imports():
                exec(compile(code, self._path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise Refusal(
                f"{base / settings.file} cannot be run: {self._explain(error)}. Correct it."
            ) from None
        name = settings.function.rpartition(":")[2]
        if not callable(function := getattr(module, name, None)):
            raise Refusal(f"{base / settings.file} has no function {name}. Define {name}(prompt, answer).")
        self._function: Callable[[str, str], Any] = function

    def judge(self, exchanges: Sequence[Exchange]) -> list[Judgment]:
        with self._local_imports():
            return [self._judge(exchange) for exchange in exchanges]

    def _judge(self, exchange: Exchange) -> Judgment:
        try:
            value = self._function(exchange.prompt, exchange.answer)
        except MemoryError:  # a fault of the machine, which the same command can get past
            raise
        except (Exception, SystemExit) as error:
            return Failure(None, f"{self._name} raised {self._explain(error)}")
        if value is None:
            return Judgment(None, "None")
        if not (isinstance(value, int | float | np.integer | np.floating | np.bool_) and 0 <= value <= 1):
            return Failure(None, f"{self._name} returned {value!r:.80}, and not a number from 0 to 1 or None")
        return Judgment(float(value), str(value))

    @contextmanager
    def _local_imports(self) -> Iterator[None]:
        """The modules beside the scorer can be imported only meanwhile, so no other scorer gets them."""
        folder = str(self._path.parent)
        loaded_before = set(sys.modules)
        wrote_bytecode = not sys.dont_write_bytecode
        sys.path.insert(0, folder)
        sys.modules.update(self._local_modules)
        sys.dont_write_bytecode = True  # bytecode would outlive an edit made within the same second
        try:
            yield
        finally:
            sys.dont_write_bytecode = not wrote_bytecode
            sys.path.remove(folder)
            for name in sys.modules.keys() - loaded_before:
                if name.partition(".")[0] in self._local_packages:
                    self._local_modules[name] = sys.modules.pop(name)

    def _explain(self, error: BaseException) -> str:
        """The error as text that a record can hold: short, valid UTF-8, and without the study's location."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self._path)]
        message = str(error)
        for folder in (self._base, self._base.resolve()):
            message = message.replace(f"{folder}{os.sep}", "")
        message = message[:300].encode(errors="backslashreplace").decode()
        return f"{type(error).__name__}: {message}" + (f" (line {lines[-1]})" if lines else "")
