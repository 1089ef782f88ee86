"""Where the stored files are, and their prompts."""

from functools import cached_property
from pathlib import Path

from mapdiff.errors import Refusal
from mapdiff.files import file_sha256
from mapdiff.importers.qwen.layouts import Corpus, Unfit, read_corpus
from mapdiff.plan.schema import Plan
from mapdiff.runtime import hub


class StoredFiles:
    def __init__(self, plan: Plan, base: Path) -> None:
        assert plan.stored and plan.checkpoints
        self.settings = plan.stored
        self.layer = plan.checkpoints.layer
        self.seed = plan.seed
        self._base = base
        self.local = hub.local_folder(plan.stored.source, base)

    @cached_property
    def folder(self) -> Path:
        """A file missing from a folder fails a check. A failed download stops the run: it may work later."""
        return self.local or hub.fetch_files(self.settings.source, self.settings.names(), self._base)

    @cached_property
    def corpus(self) -> Corpus:
        """The stored prompts. Their text stays in memory: the run and its seals hold only its hashes."""
        source = self.settings.source
        name = self.settings.prompts.path
        path = hub.fetch_files(source, [name], self._base) / name
        try:
            if (actual := file_sha256(path)) != (pinned := source.sha256.get(name, actual)):
                raise Unfit(f"its SHA-256 is {actual}, and the plan pins {pinned}")
            return read_corpus(path)
        except Unfit as fault:
            raise Refusal(
                f"{path} is not the stored prompts' file: {fault}. Fetch it again, or correct [stored]."
            ) from None
