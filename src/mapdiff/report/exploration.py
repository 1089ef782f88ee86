"""An exploration's findings, as text for the terminal and as one page."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from mapdiff.explore import folder as files
from mapdiff.explore.folder import Folder
from mapdiff.explore.formats import MOST_UNUSABLE
from mapdiff.explore.wording import size
from mapdiff.report import build, quarto, text

PAGE = "_exploration.qmd"
PLACES = {
    "reader": "From the reader: post reads such prompts differently.",
    "writer": "From the writer: from the same reading, post answers differently.",
    "both": "From both the reader and the writer.",
    "unclear": "Whether from the reader or the writer is unclear.",
}
FORMATS = {"chat": "pre’s chat template", "plain": "plain “User:” and “Assistant:” lines"}
FEW_PROMPTS = 300
BARS = 20


class Summary:
    """What both the terminal and the page say."""

    def __init__(self, folder: Folder) -> None:
        self.record = folder.finished()
        self.prompts = folder.table(files.PROMPTS).set_index("id")
        self.answers = folder.table(files.ANSWERS).pivot(index="id", columns="checkpoint")
        self.layers = folder.table(files.LAYERS)
        self.overall = folder.table(files.OVERALL)
        self.findings = folder.table(files.FINDINGS)
        self._examples = folder.table(files.EXAMPLES)
        self._formats = folder.table(files.FORMATS)
        self._differing = (self.answers.text.pre != self.answers.text.post).mean()
        self._folder = folder.path.resolve()

    @property
    def title(self) -> str:
        settings = self.record.checkpoints
        # A relative path may end in "..", which is no name.
        pre, post = (
            Path(os.path.normpath(self._folder / source.model)).name
            for source in (settings.pre, settings.post)
        )
        return f"What changed from {pre} to {post}"

    @property
    def setting(self) -> list[str]:
        settings = self.record.checkpoints
        limit = self.record.generation.max_tokens
        tested = (self.prompts.half == "test").sum()
        cut = self.answers.cut_off.astype(bool).mean()
        lines = [
            f"{len(self.prompts):,} prompts, as {FORMATS[settings.template]}. Every size comes from the "
            f"{tested:,} that the search did not see.",
            f"Greedy answers differ on {self._differing:.0%} of the prompts. "
            f"The limit of {limit} tokens cut off {cut.pre:.0%} of pre’s and {cut.post:.0%} of post’s.",
        ]
        for row in self._formats.itertuples():
            if row.unusable > MOST_UNUSABLE["pre"]:
                lines.append(
                    f"In a trial of {'this format' if row.chosen else FORMATS[row.template]}, "
                    f"{row.unusable:.0%} of {row.checkpoint}’s answers were empty, repetitive or a copy of "
                    "the prompt."
                )
        if settings.thinking == "off":
            lines.append("Thinking was turned off.")
        return lines + self.record.notes

    @property
    def nothing(self) -> str:
        if not self.layers.moved.any() and not self._differing:
            return "No finding: on these prompts the two checkpoints have the same states and answers."
        is_few = len(self.prompts) < FEW_PROMPTS
        few = f" These are few prompts: give {FEW_PROMPTS} or more." if is_few else ""
        return (
            "No finding: no change that is specific to a kind of prompt held up in the test half. "
            f"One that needs other prompts, or longer answers, would be missed.{few}"
        )

    @property
    def shift(self) -> list[str]:
        return [
            f"On the same text, answer states at block {row.layer} move by {row.moved:.2g} of their spread. "
            f"One constant shift accounts for {row.constant:.0%} of that."
            for row in self.layers.query("chosen and moved > 0").itertuples()
        ]

    def examples(self, finding: Any) -> list[dict[str, Any]]:
        def answer(row: Any, checkpoint: str, value: float) -> dict[str, str]:
            ellipsis = "…" if self.answers.cut_off[checkpoint][row.id] else ""
            note = f"chance: {size('leaning', value)}" if finding.kind == "leaning" else ""
            return {"text": self.answers.text[checkpoint][row.id] + ellipsis, "note": note}

        return [
            {
                "prompt": self.prompts.prompt[row.id],
                "answers": {"pre": answer(row, "pre", row.before), "post": answer(row, "post", row.after)},
            }
            for row in self._examples[self._examples["rank"] == finding.rank].itertuples()
        ]


def as_text(folder: Folder) -> str:
    summary = Summary(folder)
    lines = ["", f"{summary.title} (exploratory)", *summary.setting, "", "Everywhere"]
    lines += [f"  {line}" for line in [*summary.overall.sentence, *summary.shift] or ["Nothing."]]
    lines += ["", "Findings"]
    if summary.findings.empty:
        lines.append(f"  {summary.nothing}")
    for row in summary.findings.itertuples():
        lines += [f"{row.rank:>3}. {row.sentence}", f"     {PLACES[row.where]}"]
        for example in summary.examples(row)[:1]:
            lines.append(f"       prompt: {text.one_line(example['prompt'])}")
            for checkpoint, answer in example["answers"].items():
                note = f" ({answer['note']})" if answer["note"] else ""
                lines.append(f"       {checkpoint + ':':<7} {text.one_line(answer['text'])}{note}")
    lines += ["", "Layer (R² of the change in the answer state, from the context state)"]
    for row in summary.layers.itertuples():
        bar = "unchanged" if pd.isna(row.r2) else f"{row.r2:5.2f} {'#' * round(BARS * max(row.r2, 0))}"
        mark = "  <- used" if row.chosen else ""
        lines.append(f"  block {row.layer:>2} {bar}{mark}")
    return text.printable("\n".join(lines))


def page(folder: Folder) -> Path:
    """Render `site/index.html`."""
    return build.write_site(folder.path, partial(_render, folder, Summary(folder), quarto.find()))


def _render(folder: Folder, summary: Summary, program: str, sources: Path, project: Path) -> Path:
    from mapdiff.report import pages, plots  # matplotlib is slow to import

    figure = plots.layer_curve(summary.layers, files.LAYERS)
    templates = pages.environment(sources)
    templates.globals |= {"summary": summary, "places": PLACES, "size": size, "figures": {"layers": figure}}
    templates.globals |= {"href": "artifacts/{}".format, "tables": files.TABLES}
    (project / "index.qmd").write_text(templates.get_template(PAGE).render().lstrip(), encoding="utf-8")
    quarto.render(program, project)
    rendered = project / "_site"
    (rendered / "figures").mkdir()
    figure.save(rendered / "figures" / "layers.svg")
    pages.copy_artifacts(folder.path, files.TABLES, rendered)
    return rendered
