"""The Qwen study's stored files as an `Importer`."""

from collections.abc import Iterable

import pandas as pd

from mapdiff.importers.interface import Finding
from mapdiff.importers.qwen.checks import FileChecks
from mapdiff.importers.qwen.published import figures
from mapdiff.importers.qwen.recapture import findings
from mapdiff.importers.qwen.source import StoredFiles
from mapdiff.stats.arrays import Array


class QwenImporter(StoredFiles):
    published = figures
    recapture = findings

    def prompts(self, bank: Iterable[str]) -> pd.DataFrame:
        return self.corpus.table(bank, seed=self.seed, tune_share=self.settings.tune_share)

    def messages(self, position: int) -> str:
        return self.corpus.messages(position)

    def load(self) -> tuple[list[Finding], dict[str, Array]]:
        checks = FileChecks(self)
        return list(checks.findings()), checks.states
