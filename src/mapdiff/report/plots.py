"""Drawing: estimates with their intervals, the response to a dose, and rates against an effect's size."""

import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from mapdiff.record.column_types import numbers, table, text
from mapdiff.record.schemas import register
from mapdiff.record.table_io import table_bytes
from mapdiff.report.text import estimate, interval, printable, show

register({"figures/*.csv": table("", text("panel name series"), numbers("value low high"))})

WIDTH = 5.0  # inches: narrow enough to be read on a phone
COLOURS = ("#0072B2", "#D55E00", "#6b7280", "#009E73")  # told apart with any common colour blindness
MARKERS = "osD^"
MOST_DESCRIBED = 12
STYLE = {
    "text.parse_math": False,  # a family's name may hold dollar signs
    "svg.fonttype": "none",  # text stays text, in whichever script the browser has fonts for
    "svg.hashsalt": "mapdiff",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Figure:
    caption: str
    alt: str
    data: str  # the artifact that it is drawn from
    height: float
    draw: Callable[[matplotlib.figure.Figure], None]
    points: pd.DataFrame  # what is drawn: `name` and `value`, and any of `panel`, `series`, `low` and `high`

    def save(self, path: Path) -> None:
        """Write the drawing, and its points beside it."""
        points = self.points.reindex(columns=["panel", "name", "series", "value", "low", "high"])
        labels = (
            points[["panel", "name", "series"]].astype(object).fillna("").map(lambda v: printable(str(v)))
        )
        path.with_suffix(".csv").write_bytes(table_bytes(f"figures/{path.stem}.csv", points.assign(**labels)))
        with matplotlib.rc_context(), warnings.catch_warnings():
            matplotlib.rcdefaults()  # a user's own style could turn TeX on
            matplotlib.rcParams.update(STYLE)  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            canvas = matplotlib.figure.Figure(figsize=(WIDTH, self.height), layout="constrained")
            self.draw(canvas)
            canvas.savefig(path, metadata={"Date": None, "Title": self.caption})


def points(
    rows: pd.DataFrame, column: str, names: Sequence[str] | pd.Series, series: object = ""
) -> pd.DataFrame:
    """The estimates in `column`, as `forest` takes them."""
    found = rows[[column, f"{column}_low", f"{column}_high"]].set_axis(["value", "low", "high"], axis=1)
    return found.assign(name=list(names), series=series).dropna(subset="value")


def forest(
    caption: str,
    data: str,
    axis: str | Mapping[str, str],
    panels: Mapping[str, pd.DataFrame],
    marks: Mapping[str, Sequence[float]] | None = None,
    *,
    bound: float = np.inf,
) -> Figure | None:
    """A forest plot: a row for each name, a colour for each series, a line at each mark. None if empty.

    Panels share their scale unless `axis` has a label for each. No true value lies beyond ±`bound`.
    """
    shown = {
        title: rows.assign(low=rows.low.clip(lower=-bound), high=rows.high.clip(upper=bound), panel=title)
        for title, rows in panels.items()
        if len(rows)
    }
    if not shown:
        return None
    every, shared = pd.concat(shown.values()), isinstance(axis, str)
    labels = {list(shown)[-1]: axis} if isinstance(axis, str) else axis
    series = list(dict.fromkeys(every.series))
    heights = [(r.name.nunique() + 0.4) * (0.06 + 0.18 * r.name.value_counts().max()) for r in shown.values()]

    def draw(canvas: matplotlib.figure.Figure) -> None:
        grid = canvas.subplots(len(shown), squeeze=False, sharex=shared, height_ratios=heights)[:, 0]
        for axes, (title, rows) in zip(grid, shown.items(), strict=True):
            _panel(axes, title, rows, series)
            for name, places in (marks or {}).items():
                for place in places:
                    axes.axvline(place, color="black", linestyle="--", linewidth=0.8, label=name)
            if title in labels:
                axes.set_xlabel(textwrap.fill(f"{labels[title]} (95%\u00a0intervals)", 36))
        grid[-1].set_xlim(_within(grid[-1].get_xlim(), bound))
        _legend(canvas)

    height = sum(heights) + 0.6 + 0.55 * len(shown) + 0.3 * len(labels)
    return Figure(caption, f"{'; '.join(labels.values())}. {_described(shown)}", data, height, draw, every)


def links(caption: str, data: str, axis: str, rows: pd.DataFrame, ends: tuple[str, str]) -> Figure | None:
    """For each row, a `title` and its `lines` of text above an arrow from the share `before` to `after`."""
    if (rows := rows.dropna(subset="after")).empty:
        return None
    texts = ["\n".join(textwrap.fill(printable(line), 72, max_lines=2) for line in own) for own in rows.lines]
    places = np.cumsum([text.count("\n") + 4.2 for text in texts])

    def draw(canvas: matplotlib.figure.Figure) -> None:
        axes = canvas.subplots()
        for row, text, y in zip(rows.itertuples(), texts, places, strict=True):
            axes.text(0, y - 1.9 - text.count("\n"), row.title, fontweight="bold", fontsize=9, va="bottom")
            axes.text(0, y - 0.75, text, fontsize=9, va="bottom")
        axes.hlines(places, 0, 1, color="#e5e7eb", linewidth=5)
        axes.hlines(places, rows.before, rows.after, color=COLOURS[2], linewidth=2)
        for column, name, colour, marker in zip(("before", "after"), ends, COLOURS, MARKERS, strict=False):
            axes.plot(rows[column], places, marker, color=colour, markersize=7, label=name, clip_on=False)
        axes.set(xlim=(0, 1), ylim=(places[-1] + 0.8, 0.8), yticks=[], xlabel=textwrap.fill(axis, 58))
        axes.xaxis.set_major_formatter("{x:.0%}")
        axes.spines["left"].set_visible(False)
        _legend(canvas)

    each = (
        rows.assign(name=rows.title, value=rows[c], series=n)
        for c, n in zip(("before", "after"), ends, strict=True)
    )
    return Figure(caption, " ".join(rows.sentence), data, 0.16 * places[-1] + 1, draw, pd.concat(each))


def _within(limits: tuple[float, float], bound: float) -> tuple[float, float]:
    """Axis limits clipped to the possible range, which an interval on few families can far exceed."""
    return max(limits[0], -1.05 * bound), min(limits[1], 1.05 * bound)


def _panel(axes: Axes, title: str, rows: pd.DataFrame, series: list[str]) -> None:
    names = list(dict.fromkeys(rows.name))
    apart = 0.66 / len(series) * rows.name.duplicated().any()
    for number, name in enumerate(series):
        own = rows[rows.series == name]
        y = own.name.map(names.index).to_numpy(float) + (number - (len(series) - 1) / 2) * apart
        colour, whole = COLOURS[number % 3], np.isfinite((own.high - own.low).to_numpy(float))
        axes.hlines(y[whole], own.low[whole], own.high[whole], color=colour, linewidth=1.6)
        axes.plot(own.value, y, MARKERS[number % 3], color=colour, markersize=5, label=name)
    axes.axvline(0, color="#9ca3af", linewidth=0.8, zorder=1)
    axes.set_yticks(range(len(names)), [_short(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", labelbottom=True)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.grid(axis="y", color="#eef0f3")


def _short(name: str) -> str:
    """Cut in the middle, since numbered names differ at the end."""
    name = " ".join(printable(name).split())
    return name if len(name) <= 32 else f"{name[:20]}…{name[-11:]}"


def _legend(canvas: matplotlib.figure.Figure) -> None:
    keys: dict[str, Artist] = {}
    for axes in canvas.axes:
        handles, names = axes.get_legend_handles_labels()
        keys |= dict(zip(names, handles, strict=True))
    if keys:
        columns = len(keys) if len("".join(keys)) < 32 else 2
        canvas.legend(keys.values(), keys, loc="outside upper center", ncols=columns, handletextpad=0.4)


def _described(panels: Mapping[str, pd.DataFrame]) -> str:
    said = [
        ", ".join(filter(None, (title, row["name"], row["series"])))
        + ": {} ({}).".format(*estimate(row["value"], row["low"], row["high"]))
        for title, rows in panels.items()
        for row in rows.to_dict("records")
    ]
    return " ".join(said[:MOST_DESCRIBED] + ["The data file has the rest."] * (len(said) > MOST_DESCRIBED))


def dose_response(caption: str, data: str, real: pd.DataFrame, controls: pd.DataFrame) -> Figure:
    """Score change against dose. Both tables have `dose` and `change`; `real` has intervals too."""
    band = controls.groupby("dose").change.agg(["min", "max"])

    def draw(canvas: matplotlib.figure.Figure) -> None:
        axes, grey, red = canvas.subplots(), COLOURS[2], COLOURS[1]
        if len(band):
            edges = band.combine_first(pd.DataFrame({"min": [0.0], "max": [0.0]}, [0.0]))  # no dose, no edit
            axes.fill_between(edges.index, edges["min"], edges["max"], color="#dfe2e6", label="control sets")
            axes.plot(controls.dose, controls.change, "_", color=grey, markersize=18)
        axes.axhline(0, color="#9ca3af", linewidth=0.8, zorder=1)
        axes.vlines(real.dose, real.change_low, real.change_high, color=red, linewidth=1.6)
        axes.plot(real.dose, real.change, "o-", color=red, label="Undo, with 95% interval")
        axes.set_xticks(real.dose, [f"{dose:g}" for dose in real.dose])
        axes.set_ylim(_within(axes.get_ylim(), 1))
        axes.set(xlabel="Dose, as a multiple of the registered one", ylabel="Score, edited minus unedited")
        _legend(canvas)

    said = [
        f"Dose {row.dose:g}: {show(row.change)} ({interval(row.change_low, row.change_high)})."
        for row in real.itertuples()
    ]
    said += [f"Controls at dose {dose:g}: {interval(*edges)}." for dose, edges in band.iterrows()]
    drawn = pd.concat(
        points(own, "change", own.dose, name) for name, own in (("Undo", real), ("control", controls))
    )
    return Figure(caption, " ".join(["Change in score under Undo.", *said]), data, 3.6, draw, drawn)


def curves(
    caption: str,
    data: str,
    rows: pd.DataFrame,
    labels: tuple[str, str],
    promised: tuple[float, float] | None = None,
) -> Figure:
    """A `rate` with its interval against `x`, for each `series`. `promised` marks a point."""
    each = [(str(name), own.sort_values("x")) for name, own in rows.groupby("series", sort=False)]

    def draw(canvas: matplotlib.figure.Figure) -> None:
        axes = canvas.subplots()
        for (name, own), colour, marker in zip(each, COLOURS, MARKERS, strict=False):
            axes.vlines(own.x, own.rate_low, own.rate_high, color=colour, linewidth=1, alpha=0.6)
            axes.plot(own.x, own.rate, marker + "-" * (not promised), color=colour, markersize=5, label=name)
        if promised:
            axes.axvline(promised[0], color="black", linestyle="--", linewidth=0.8)
            axes.axhline(promised[1], color="black", linestyle="--", linewidth=0.8)
        axes.set(xscale="log", ylim=(-0.03, 1.03), xlabel=labels[0], ylabel=f"{labels[1]} (95% intervals)")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
        canvas.legend(loc="outside upper center", ncols=2 if promised else 1, handletextpad=0.4)

    said = (
        f"{name}: {', '.join(f'{r.rate:.0%} at {r.x:.2g}' for r in own.itertuples())}." for name, own in each
    )
    return Figure(
        caption,
        " ".join([f"{labels[1]} against: {labels[0]}.", *said]),
        data,
        4.2,
        draw,
        points(rows, "rate", rows.x, rows.series),
    )


def layer_curve(layers: pd.DataFrame, data: str) -> Figure:
    """An exploration's R² and relative change at each layer, with the chosen layer marked."""
    labels = {
        "r2": "R² of the change,\nfrom the context",
        "moved": "Size of the change,\nin the states’ spread",
    }
    chosen = layers.layer[layers.chosen].item()

    def draw(canvas: matplotlib.figure.Figure) -> None:
        for axes, (column, label) in zip(canvas.subplots(2, sharex=True), labels.items(), strict=True):
            axes.plot(layers.layer, layers[column], "o-", color=COLOURS[0], clip_on=False)
            axes.axvline(chosen, color="black", linestyle="--", linewidth=0.8, label="the block used")
            axes.set(ylabel=label, xticks=layers.layer, ylim=(np.fmin(0, layers[column].min()), None))
        axes.set_xlabel("Block")
        _legend(canvas)

    caption = (
        "How the answer state changes when both checkpoints read the same text, and how much of that a "
        f"linear map predicts from the context state on the test prompts. Block {chosen} is used."
    )
    alt = " ".join(f"Block {r.layer}: R² {show(r.r2)}, size {show(r.moved)}." for r in layers.itertuples())
    drawn = layers.melt("layer", list(labels), "series").rename(columns={"layer": "name"})
    return Figure(caption, alt, data, 3.8, draw, drawn)
