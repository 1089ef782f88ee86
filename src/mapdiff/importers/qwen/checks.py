"""The stored captures and generations: every check that needs no model, and the states that pass."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from mapdiff.data.refusals import listing
from mapdiff.files import digest, file_sha256
from mapdiff.importers.interface import Finding, finding
from mapdiff.importers.qwen.layouts import Answers, Key, Unfit, join, read_answers, read_capture
from mapdiff.importers.qwen.source import StoredFiles
from mapdiff.plan.captures import File, Tensor
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS


def cosines(left: Array, right: Array) -> Array:
    """The cosine similarity of each pair of rows, [n]. It is 0 for a row that is zero or not finite."""
    left = left.astype(float)
    right = right.astype(float)
    with np.errstate(invalid="ignore"):
        similarity = (left * right).sum(1) / (np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1))
    return np.nan_to_num(similarity, posinf=0, neginf=0)


class FileChecks:
    """Checks of the stored files. Reading `findings` also fills `states`, in the prompts' order."""

    def __init__(self, files: StoredFiles) -> None:
        self._plan = files.settings
        self._layer = files.layer
        self._corpus = files.corpus
        self._folder = files.folder
        self._keys = files.corpus.keys()
        self._local = files.local
        self.states: dict[str, Array] = {}

    def findings(self) -> Iterator[Finding]:
        yield from self._revisions()
        yield from self._prompts()
        for name, tensor in self._plan.states:
            yield from self._tensor(name, tensor)
        yield from self._generations()

    def _revisions(self) -> Iterator[Finding]:
        detail = f"The hub served commit {self._plan.source.revision}."
        if self._local:
            detail = "A folder records no commit. The plan's seal holds its files' hashes."
        yield finding("revision", "all files", "repository", None if self._local else True, detail)
        detail = "The files record no revision of either checkpoint. Only the recapture speaks to this."
        yield finding("revision", "all files", "checkpoints", None, detail)

    def _provenance(self, subject: str, file: File) -> Iterator[Finding]:
        path = self._folder / file.path
        pinned = self._plan.source.sha256.get(file.path)
        for what, actual, wanted in (
            ("bytes", path.stat().st_size, file.bytes),
            ("SHA-256", file_sha256(path), pinned),
        ):
            holds = None if wanted is None else actual == wanted
            verdict = {True: "as pinned", False: f"and the plan pins {wanted}", None: "with none published"}
            yield finding("provenance", subject, what, holds, f"{actual}, {verdict[holds]}.")

    def _prompts(self) -> Iterator[Finding]:
        yield from self._provenance("prompts", self._plan.prompts)
        rows = len(self._keys)
        misnamed = self._corpus.misnamed()
        detail = f"{rows:,} rows, and the plan says {self._plan.rows:,}."
        yield finding("completeness", "prompts", "rows", rows == self._plan.rows, detail)
        repeats = rows - len({sha for _, sha in self._keys})
        detail = f"{misnamed:,} rows have a hash that is not their text's. {repeats:,} rows repeat a hash."
        yield finding("row_identity", "prompts", "hash of the text", not misnamed, detail)

    def _tensor(self, name: str, pins: Tensor) -> Iterator[Finding]:
        if not (path := self._folder / pins.path).is_file():
            yield finding("completeness", name, "file", False, f"{pins.path} is missing.")
            return
        yield from self._provenance(name, pins)
        try:
            capture = read_capture(path, pins.tensor, self._layer, self._plan.width)
        except Unfit as fault:
            yield finding("layout", name, "tensor", False, f"{pins.path}: {fault}.")
            return
        detail = f"{pins.tensor}, layer {self._layer}, float16, {list(capture.states.shape)}."
        yield finding("layout", name, "tensor", True, detail)
        detail = f"It names {capture.unit}, and the plan expects {pins.unit or 'nothing'}."
        yield finding("revision", name, "unit", pins.unit in capture.unit if pins.unit else None, detail)
        bad = int((~np.isfinite(capture.states).all(1) | ~capture.states.any(1)).sum())
        yield finding("layout", name, "values", not bad, f"{bad:,} rows are zero, infinite or NaN.")
        yield from self._rows(name, capture.keys)
        if (positions := join(self._keys, capture.keys)).min() >= 0:
            self.states[name] = capture.states[positions]
            if name.startswith("context"):
                yield self._repeats(name)

    def _rows(self, subject: str, keys: list[Key]) -> Iterator[Finding]:
        wanted = set(self._keys)
        indices = Counter(index for index, _ in keys)
        missing = [index for index, _ in self._keys if index not in indices]
        detail = f"{len(wanted) - len(missing):,} of the {len(wanted):,} prompts."
        yield finding("completeness", subject, "rows", not missing, detail + _indices("Missing", missing))
        foreign = [key[0] for key in keys if key not in wanted]
        twice = [index for index, count in indices.items() if count > 1]
        detail = _indices("Not the prompts' hash", foreign) + _indices("More than once", twice)
        detail = detail.strip() or "Each row's index and hash are one prompt's."
        yield finding("row_identity", subject, "index and hash", not (foreign or twice), detail)

    def _repeats(self, name: str) -> Finding:
        """Repeated prompts must have equal context states, which fails if the tensor's rows are shuffled."""
        last = {sha: index for index, sha in self._keys}
        pairs = np.array([(index, last[sha]) for index, sha in self._keys if index != last[sha]], int)
        if not len(pairs):
            return finding("row_identity", name, "repeated prompts", None, "No prompt is repeated.")
        least = float(cosines(*self.states[name][pairs.T]).min())
        needs = self._plan.least_cosine.value
        detail = f"The least cosine among {len(pairs):,} repeats is {least:.5f}, and needs {needs:g}."
        return finding("row_identity", name, "repeated prompts", least >= needs, detail)

    def _generations(self) -> Iterator[Finding]:
        prompts = []
        for checkpoint in CHECKPOINTS:
            subject = f"generations_{checkpoint}"
            names = self._plan.generations.names(checkpoint)
            missing = [name for name in names if not (self._folder / name).is_file()]
            detail = f"Missing: {listing(missing)}." if missing else f"All {len(names)} are there."
            yield finding("completeness", subject, "shards", not missing, detail)
            if missing:
                continue
            yield self._shard_hashes(subject, names)
            try:
                answers = read_answers(self._folder / name for name in names)
            except Unfit as fault:
                yield finding("layout", subject, "records", False, f"{fault}.")
                continue
            yield self._lengths(subject, answers)
            yield from self._rows(subject, answers.keys)
            prompts.append(dict(zip(answers.keys, answers.prompts, strict=True)))
        if len(prompts) == len(CHECKPOINTS):
            pre, post = prompts
            differ = [key[0] for key in pre if key in post and not np.array_equal(pre[key], post[key])]
            detail = _indices("Different", differ).strip() or "Both checkpoints got the same."
            yield finding("row_identity", "generations", "prompt token ids", not differ, detail)

    def _shard_hashes(self, subject: str, names: list[str]) -> Finding:
        actual = {name: file_sha256(self._folder / name) for name in names}
        pinned = self._plan.source.sha256
        if wrong := [name for name in names if pinned.get(name, actual[name]) != actual[name]]:
            return finding("provenance", subject, "SHA-256", False, f"Not as pinned: {listing(wrong)}.")
        unpinned = sum(name not in pinned for name in names)
        detail = (
            f"{unpinned} of {len(names)} shards have none published. Together they give {digest(actual)}."
        )
        return finding("provenance", subject, "SHA-256", None if unpinned else True, detail)

    def _lengths(self, subject: str, answers: Answers) -> Finding:
        most = self._plan.generations.max_tokens
        lengths = np.array([len(a) for a in answers.answers])
        odd = int(((lengths == 0) | (lengths > most)).sum())
        detail = f"{odd:,} answers are empty or over {most:,} tokens. {(lengths == most).sum():,} reach that."
        return finding("layout", subject, "records", not odd, detail)


def _indices(fault: str, indices: Iterable[int]) -> str:
    shown = listing(indices)
    return f" {fault}: index {shown}." if shown else ""
