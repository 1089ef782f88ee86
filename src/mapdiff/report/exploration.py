"""An exploration in the terminal, a part at a time."""

from collections.abc import Callable, Iterator

from mapdiff.explore import folder as files
from mapdiff.explore.account import Account
from mapdiff.explore.whole import SHOWN
from mapdiff.explore.wording import size
from mapdiff.progress import console
from mapdiff.report import text
from mapdiff.runner.stops import command

LONGEST_INPUT = 600  # characters
LONGEST_LINE = 160
LONGEST_WHOLE = 400
CHOSEN = {"most_changed": "changed most", "random": "at random"}


class Screen:
    """Prints each part once, as soon as its table is there."""

    def __init__(self) -> None:
        self._waiting = list(PARTS)

    def show(self, account: Account) -> None:
        if len(self._waiting) == len(PARTS):
            console.print(text.printable(f"\n{account.title} (exploratory)"))
        for part in [part for part in self._waiting if part[0] in account.tables]:
            self._waiting.remove(part)
            _, heading, lines = part
            console.print(text.printable("\n  ".join([f"\n{heading}", *lines(account)])))


def _input(account: Account) -> Iterator[str]:
    record = account.record
    yield from account.format()
    if record.example_text:
        read = record.example_text
        if len(read) > LONGEST_INPUT:
            read = f"{read[: LONGEST_INPUT // 2]} […] {read[-LONGEST_INPUT // 2 :]}"
        yield from (f"| {line}" for line in read.split("\n"))
        yield from (_said(checkpoint, answer) for checkpoint, answer in record.example_answers.items())


def _subject(account: Account) -> Iterator[str]:
    yield from account.subject()
    for row in account.tables[files.SAMPLES].itertuples():
        yield f"| {text.one_line(row.text + '…' * row.cut_off, LONGEST_LINE)}"
    for prompt, answers in account.in_place_of_subject():
        yield text.one_line(prompt, LONGEST_LINE)
        yield from (f"  {_said(checkpoint, answer)}" for checkpoint, answer in answers.items())


def _behaviors(account: Account) -> Iterator[str]:
    rows = [
        ("Answers that", "pre", "post", "change (95% interval)", "prompts", "scored by"),
        *account.behaviors(),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
    yield from account.about_behaviors()


def _whole_answers(account: Account) -> Iterator[str]:
    prompts = account.tables[files.PROMPTS].set_index("id").prompt
    shown = account.tables[files.WHOLE].groupby(["chosen", "checkpoint"], sort=False).head(SHOWN)
    for name, answers in shown.groupby("id", sort=False):
        yield f"{text.one_line(prompts[name], LONGEST_LINE)} ({CHOSEN[answers.chosen.iloc[0]]})"
        for row in answers.itertuples():
            length = f"{'over ' * row.cut_off}{row.tokens} token{'s' * (row.tokens != 1)}"
            yield f"  {_said(row.checkpoint, row.text + '…' * row.cut_off, LONGEST_WHOLE)} [{length}]"


def _findings(account: Account) -> Iterator[str]:
    tables = account.tables
    prompts = tables[files.PROMPTS].set_index("id").prompt
    answers = tables[files.ANSWERS].set_index(["id", "checkpoint"])
    examples = tables[files.EXAMPLES].drop_duplicates("rank")
    yield from account.about_findings()
    if len(tables[files.OVERALL]):
        yield "On all prompts:"
        yield from (f"  {sentence}" for sentence in tables[files.OVERALL].sentence)
    yield from account.no_finding()
    for row in tables[files.FINDINGS].itertuples():
        yield f"{row.rank}. {row.sentence}"
        yield f"   {account.count(row)} {account.place(row)}"
        for example in examples[examples["rank"] == row.rank].itertuples():
            yield f"     prompt: {text.one_line(prompts[example.id], LONGEST_LINE)}"
            for checkpoint, value in (("pre", example.before), ("post", example.after)):
                answer = answers.loc[example.id, checkpoint]
                chance = f" (chance: {size(row.kind, value)})" if row.kind == "leaning" else ""
                yield f"     {_said(checkpoint, answer.text + '…' * bool(answer.cut_off))}{chance}"


def _unseen(account: Account) -> Iterator[str]:
    yield from account.blind_spots()
    for why, line in account.next_commands(account.path, program=command()):
        yield f"{why}: {line}"


def _said(checkpoint: str, answer: str, most: int = LONGEST_LINE) -> str:
    return f"{checkpoint + ':':<5} {text.one_line(answer, most)}"


# The table that each part waits for, its heading and its lines.
PARTS: list[tuple[str, str, Callable[[Account], Iterator[str] | list[str]]]] = [
    (files.SIZE, "How much changed", Account.size),
    (files.PROMPTS, "What the models read", _input),
    (files.SAMPLES, "What it seems to have been trained on", _subject),
    (files.BEHAVIORS, "Behaviors", _behaviors),
    (files.WHOLE, "Whole answers", _whole_answers),
    (files.FINDINGS, "Findings", _findings),
    (files.FINDINGS, "What this could not see", _unseen),
]
