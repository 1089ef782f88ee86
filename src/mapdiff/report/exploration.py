"""An exploration's findings, as text for the terminal and as one page."""

from pathlib import Path
from typing import Any

import pandas as pd

from mapdiff.exploration import folder as files
from mapdiff.exploration.capture import MOST_UNUSABLE
from mapdiff.exploration.folder import Folder
from mapdiff.exploration.wording import size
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
        self.folder, self.record = folder, folder.finished()
        self.prompts = folder.table(files.PROMPTS).set_index("id")
        self.answers = folder.table(files.ANSWERS).pivot(index="id", columns="checkpoint")
        self.layers, self.overall = folder.table(files.LAYERS), folder.table(files.OVERALL)
        self.findings, self._examples = folder.table(files.FINDINGS), folder.table(files.EXAMPLES)
        self._differing = (self.answers.text.pre != self.answers.text.post).mean()

    @property
    def title(self) -> str:
        names = (
            Path(source.model).name for source in (self.record.checkpoints.pre, self.record.checkpoints.post)
        )
        return "What changed from {} to {}".format(*names)

    @property
    def setting(self) -> list[str]:
        settings, limit = self.record.checkpoints, self.record.generation.max_tokens
        tested, cut = (self.prompts.half == "test").sum(), self.answers.cut_off.astype(bool).mean()
        lines = [
            f"{len(self.prompts):,} prompts, as {FORMATS[settings.template]}. Every size comes from the "
            f"{tested:,} that the search did not see.",
            f"Greedy answers differ on {self._differing:.0%} of the prompts. "
            f"The limit of {limit} tokens cut off {cut.pre:.0%} of pre’s and {cut.post:.0%} of post’s.",
        ]
        for row in self.folder.table(files.FORMATS).itertuples():
            if row.unusable > MOST_UNUSABLE["pre"]:
                lines.append(
                    f"In a trial of {'this format' if row.chosen else FORMATS[row.template]}, "
                    f"{row.unusable:.0%} of {row.checkpoint}’s answers were empty, repetitive or a copy of "
                    "the prompt."
                )
        return lines + ["Thinking was turned off."] * (settings.thinking == "off") + self.record.notes

    @property
    def nothing(self) -> str:
        if not self.layers.moved.any() and not self._differing:
            return "No finding: on these prompts the two checkpoints have the same states and answers."
        few = f" These are few prompts: give {FEW_PROMPTS} or more." * (len(self.prompts) < FEW_PROMPTS)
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
            said = self.answers.text[checkpoint][row.id] + "…" * bool(
                self.answers.cut_off[checkpoint][row.id]
            )
            return {"text": said, "note": f"chance: {size('leaning', value)}" * (finding.kind == "leaning")}

        return [
            {
                "prompt": self.prompts.prompt[row.id],
                "answers": {"pre": answer(row, "pre", row.before), "post": answer(row, "post", row.after)},
            }
            for row in self._examples[self._examples["rank"] == finding.rank].itertuples()
        ]


def as_text(folder: Folder) -> str:
    it = Summary(folder)
    lines = ["", f"{it.title} (exploratory)", *it.setting, "", "Everywhere"]
    lines += [f"  {line}" for line in [*it.overall.sentence, *it.shift] or ["Nothing."]]
    lines += ["", "Findings", *[f"  {it.nothing}"] * it.findings.empty]
    for row in it.findings.itertuples():
        lines += [f"{row.rank:>3}. {row.sentence}", f"     {PLACES[row.where]}"]
        for example in it.examples(row)[:1]:
            lines.append(f"       prompt: {text.one_line(example['prompt'])}")
            for name, own in example["answers"].items():
                lines.append(
                    f"       {name + ':':<7} {text.one_line(own['text'])}"
                    + f" ({own['note']})" * bool(own["note"])
                )
    lines += ["", "Layer (R² of the change in the answer state, from the context state)"]
    for row in it.layers.itertuples():
        bar = "unchanged" if pd.isna(row.r2) else f"{row.r2:5.2f} {'#' * round(BARS * max(row.r2, 0))}"
        lines.append(f"  block {row.layer:>2} {bar}" + "  <- used" * row.chosen)
    return text.printable("\n".join(lines))


def page(folder: Folder) -> Path:
    """Render `site/index.html`, unless it is current."""
    made_from = [folder.finished().model_dump(mode="json"), folder.hashes()]
    return build.publish(folder.path, made_from, lambda sources, project: _render(folder, sources, project))


def _render(folder: Folder, sources: Path, project: Path) -> Path:
    from mapdiff.report import pages, plots  # matplotlib is slow to import

    it, program, made = Summary(folder), quarto.find(), project / "_site"
    figure = plots.layer_curve(it.layers, files.LAYERS)
    templates = pages.environment(sources)
    templates.globals |= {"it": it, "places": PLACES, "size": size, "figures": {"layers": figure}}
    templates.globals |= {"href": "artifacts/{}".format, "tables": files.TABLES}
    (project / "index.qmd").write_text(templates.get_template(PAGE).render().lstrip(), encoding="utf-8")
    quarto.render(program, project)
    (made / "figures").mkdir()
    figure.save(made / "figures" / "layers.svg")
    pages.copy_artifacts(folder.path, files.TABLES, made)
    return made
