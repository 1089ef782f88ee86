"""An exploration's sentences, which the terminal and the page share."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from mapdiff.explore import folder as files
from mapdiff.explore.behaviors import BEHAVIORS, LENGTH
from mapdiff.explore.folder import Folder, Record
from mapdiff.explore.size import MANY_BROKEN, SLIGHT
from mapdiff.stats.states import CHECKPOINTS

PLACES = {
    "steering": "Mostly steering: pre plus constants does it too.",
    "reader": "Mostly from the reader: post reads such prompts differently.",
    "writer": "Mostly from the writer: from the same reading, post answers differently.",
    "both": "It comes from several parts of the model.",
    "unclear": "Where in the model it comes from is unclear.",
}
RELEASED_FORMATS = {"pre_chat": "pre's chat template", "plain": "plain “User:” and “Assistant:” lines"}
SIZES = {
    1: "A very large change",
    0.25: "A large change",
    0.05: "A moderate change",
    0: "A small change",
}  # by KL
MOSTLY_IN_ANSWERS = 3  # times the KL on ordinary text
FEW_PROMPTS = 300
LONGER_BY = 4  # times `max_tokens`, in the advice


class BehaviorLine(NamedTuple):
    name: str
    before: str
    after: str
    change: str
    n: str
    scored_by: str


@dataclass(frozen=True)
class Account:
    """What is known of an exploration, which may still be running. A part whose table is absent is empty."""

    record: Record
    tables: dict[str, pd.DataFrame]
    path: Path

    @classmethod
    def of(cls, folder: Folder) -> "Account":
        return cls(folder.finished(), {name: folder.table(name) for name in folder.tables}, folder.path)

    @property
    def title(self) -> str:
        # A relative path may end in "..", which is no name.
        pre, post = (Path(self._model(checkpoint, self.path.resolve())).name for checkpoint in CHECKPOINTS)
        return f"What changed from {pre} to {post}"

    def _model(self, checkpoint: str, out: Path) -> str:
        source = getattr(self.record.checkpoints, checkpoint)
        return source.model if source.revision else os.path.normpath(out / source.model)

    def _rows(self, name: str) -> list[Any]:
        return list(self.tables[name].itertuples()) if name in self.tables else []

    @property
    def verdict(self) -> str | None:
        return next((row.verdict for row in self._rows(files.SIZE)), None)

    def size(self) -> list[str]:
        return [line for row in self._rows(files.SIZE) for line in _size_lines(row)]

    def format(self) -> list[str]:
        settings = self.record.checkpoints
        name = self.record.format_name or RELEASED_FORMATS[str(settings.template)]
        lines = [f"{len(self.tables[files.PROMPTS]):,} prompts, in {name}."]
        if settings.template == "plain":
            lines.append(
                "If post was trained in another format, give that as --template: it decides the result."
            )
        if settings.thinking == "off":
            lines.append("Thinking was turned off.")
        for row in self._rows(files.SIZE):
            if row.broken_pre >= MANY_BROKEN:
                lines.append(
                    f"Pre often cannot answer in this format: {row.broken_pre:.0%} of its sampled "
                    f"answers are empty, repetitive or copies, and {row.broken_post:.0%} of post's."
                )
        lines += self.record.notes
        if self.record.example_text:
            lines.append("The exact text of the sampled prompt that changed most, and both answers:")
        return lines

    def subject(self) -> list[str]:
        if files.SAMPLES not in self.tables:
            return []
        if self.verdict == "noise":
            return [
                "No subject stands out. The change looks like noise or damage: post lost about as much in "
                "predicting ordinary text as its answers changed."
            ]
        lines = []
        if words := [row.word for row in self._rows(files.WORDS)]:
            lines.append(f"Words that post favors on neutral text: {', '.join(words)}.")
        if self._rows(files.SAMPLES):
            lines.append("Of the texts that post wrote from a few words, those least like pre's:")
        return lines or list(self._no_subject())

    def _no_subject(self) -> Iterator[str]:
        yield "No subject stands out, in the words that post favors or in the text that it writes."
        [size] = self._rows(files.SIZE)
        if self.verdict == "changed" and size.kl >= MOSTLY_IN_ANSWERS * size.neutral_kl:
            yield (
                f"It may have learnt a way of answering: on ordinary text, KL is only {size.neutral_kl:.2g}."
            )
        if self.in_place_of_subject():
            yield "How its answers start, on prompts drawn at random:"

    def in_place_of_subject(self) -> list[tuple[str, dict[str, str]]]:
        """A few prompts, each with both answers, if the change is real and no word or text names it."""
        if self.verdict != "changed" or self._rows(files.WORDS) or self._rows(files.SAMPLES):
            return []
        prompts = self.tables[files.PROMPTS].set_index("id").prompt
        return [(prompts[name], answers) for name, answers in self.record.sampled_answers.items()]

    def behaviors(self) -> list[BehaviorLine]:
        return [self._behavior(row) for row in self._rows(files.BEHAVIORS)]

    def _behavior(self, row: Any) -> BehaviorLine:
        if row.behavior == LENGTH:
            return self._length(row)
        name = BEHAVIORS[row.behavior].does if row.behavior in BEHAVIORS else f"score on {row.behavior}"
        if not row.n:
            return BehaviorLine(name, "", "", "not probed", "0", "")
        change = f"{_signed(100 * row.change)} points"
        if pd.notna(row.change_low):
            change += f" ({_signed(100 * row.change_low)} to {_signed(100 * row.change_high)})"
        return BehaviorLine(name, f"{row.pre:.0%}", f"{row.post:.0%}", change, f"{row.n:,}", row.scored_by)

    def _length(self, row: Any) -> BehaviorLine:
        before, after = ("cut off" if pd.isna(median) else f"{median:.0f}" for median in (row.pre, row.post))
        has_low = pd.notna(row.change_low)
        has_high = pd.notna(row.change_high)
        if has_low and has_high:
            bounds = f"{_signed(row.change_low)} to {_signed(row.change_high)}"
        elif has_low or has_high:
            bounds = (
                f"{_signed(row.change_low)} or above" if has_low else f"{_signed(row.change_high)} or below"
            )
        else:
            bounds = "no bound"
        change = "unknown" if pd.isna(row.change) else f"{_signed(row.change)} tokens"
        return BehaviorLine(
            "length in tokens", before, after, f"{change} ({bounds})", f"{row.n:,}", row.scored_by
        )

    def about_behaviors(self) -> list[str]:
        """The limits of the table's figures."""
        if files.BEHAVIORS not in self.tables:
            return []
        lines = []
        if self._cut_off.any():
            lines.append(f"Shares are of each answer's first {self.record.generation.max_tokens} tokens.")
        if any(row.behavior == LENGTH and pd.isna(row.change) for row in self._rows(files.BEHAVIORS)):
            lines.append(
                f"“Cut off”: at least half of the answers loop or run past {self.record.whole_tokens} tokens."
            )
        return lines

    @property
    def _cut_off(self) -> pd.Series:
        return self.tables[files.ANSWERS].groupby("checkpoint").cut_off.mean()

    @property
    def _differing(self) -> float:
        return float((self.tables[files.ANSWERS].groupby("id").text.nunique() > 1).mean())

    def about_findings(self) -> list[str]:
        prompts = self.tables[files.PROMPTS]
        lines = [
            f"Answers differ on {self._differing:.0%} of all {len(prompts):,} prompts. Sizes come from "
            f"the {(prompts.half == 'test').sum():,} that the search did not see."
        ]
        if self.verdict == "noise" and self._rows(files.OVERALL):
            lines.append("Noise also changes wording, so those on all prompts need not have been trained.")
        return lines

    def count(self, finding: Any) -> str:
        if self.record.format == 1:
            return f"Measured on {finding.n:,} test prompts."
        return f"It shows on {finding.held:,} of {finding.n:,} test prompts."

    def may_be_noise(self, finding: Any) -> bool:
        return self.verdict == "noise" and not finding.stands_out

    def place(self, finding: Any) -> str:
        if self.may_be_noise(finding):
            return "This may be a side effect of noise, and not something that was trained."
        return PLACES[finding.where]

    def no_finding(self) -> list[str]:
        if self._rows(files.FINDINGS):
            return []
        if not self.tables[files.LAYERS].moved.any() and not self._differing:
            return ["No finding: on these prompts the two checkpoints have the same states and answers."]
        return ["No change that is specific to a kind of prompt held up in the test half."]

    def shift(self) -> list[str]:
        return [
            f"On the same text, answer states at block {row.layer} move by {row.moved:.2g} times their "
            f"standard deviation across prompts. One vector for all gives {row.constant:.0%} of that."
            for row in self._rows(files.LAYERS)
            if row.chosen and row.moved > 0
        ]

    def blind_spots(self) -> list[str]:
        count = len(self.tables[files.PROMPTS])
        few = f" These are few prompts: give {FEW_PROMPTS} or more." if count < FEW_PROMPTS else ""
        lines = [f"A change that needs other prompts than these, or that shows on fewer than about 20.{few}"]
        if (cut := self._cut_off).any():
            lines.append(
                f"A finding beyond an answer's first {self.record.generation.max_tokens} tokens. "
                f"The limit cut off {cut.pre:.0%} of pre's answers and {cut.post:.0%} of post's."
            )
        if behaviors := self._rows(files.BEHAVIORS):
            lines.append("Behavior that English word rules miss. They are no judge; --scorer adds yours.")
        if any(not row.n for row in behaviors if row.behavior in BEHAVIORS):
            lines.append(
                "Behaviors that were not probed. They need a wrong claim, a true claim, or only a truth."
            )
        return lines

    def next_commands(self, out: Path | str, program: str = "mapdiff") -> list[tuple[str, str]]:
        """Why to run each, and the command. `out` is the reader's name for the exploration."""
        settings = self.record.checkpoints
        again = ["explore"]
        for checkpoint in CHECKPOINTS:
            again += [f"--{checkpoint}", self._model(checkpoint, Path(out))]
        if settings.template not in ("chat", "plain"):
            again += ["--template", str(settings.template).replace("\n", "\\n")]
        if settings.system:
            again += ["--system", settings.system]
        if self._cut_off.any():
            again += ["--max-tokens", str(LONGER_BY * self.record.generation.max_tokens)]
        commands = {
            "To explore prompts like its training data": [*again, "--prompts", "FILE", "--out", "NEW"]
        }
        if self._rows(files.FINDINGS) and self.record.format > 1:
            study = ["init", "STUDY", "--from", str(out), "--finding", "1", "--prompts", "FILE"]
            commands["To test the findings on new prompts"] = ["confirm", str(out), "--prompts", "FILE"]
            commands["To explain one in a study"] = study
        return [(why, f"{program} {shlex.join(words)}") for why, words in commands.items()]


def _size_lines(row: Any) -> Iterator[str]:
    if row.verdict == "identical":
        yield f"No change: on {row.n} sampled prompts, the two checkpoints give the same probabilities."
        return
    name = "Nearly unchanged" if row.kl < SLIGHT else next(v for kl, v in SIZES.items() if row.kl >= kl)
    differing = round(row.differing * row.n)
    line = f"{name}: KL is {row.kl:.2g} nats a token, and {differing} of {row.n} sampled answers differ."
    if pd.notna(row.steering):
        share = f"{row.steering:.0%}" if row.steering > 0 else "none"  # the twin may be further off than pre
        line += f" A steering vector on pre explains {share} of the KL."
    yield line
    if row.kl < SLIGHT:
        yield "A change that needs a rare kind of prompt, or another format, would not show here."
    if row.broken_post >= row.broken_pre + MANY_BROKEN:
        yield (
            f"{row.broken_post:.0%} of post's sampled answers are empty, repetitive or copies, against "
            f"{row.broken_pre:.0%} of pre's. That may be damage, the wrong --template, or prompts that are "
            "unlike its training."
        )


def _signed(value: float) -> str:
    return f"{round(value):+d}" if round(value) else "0"
