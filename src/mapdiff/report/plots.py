"""Drawing: estimates with their intervals, as forest plots and as bars."""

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
from matplotlib.ticker import FuncFormatter, MaxNLocator

from mapdiff.record.column_types import numbers, table, text
from mapdiff.record.schemas import register
from mapdiff.record.table_io import table_bytes
from mapdiff.report.text import ANY, DIGITS, RANGES, estimate, percent, printable, show

register({"figures/*.csv": table("", text("panel name series"), numbers("value low high"))})

WIDTH = 5.0  # inches: narrow enough to be read on a phone
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#6b7280")  # told apart with any common colour blindness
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
        drawn = self.points.reindex(columns=["panel", "name", "series", "value", "low", "high"])
        labels = drawn[["panel", "name", "series"]].astype(object).fillna("").map(str).map(printable)
        path.with_suffix(".csv").write_bytes(table_bytes(f"figures/{path.stem}.csv", drawn.assign(**labels)))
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
    estimates = rows[[column, f"{column}_low", f"{column}_high"]].set_axis(["value", "low", "high"], axis=1)
    estimates = estimates.clip(*RANGES.get(column, ANY))
    return estimates.assign(name=list(names), series=series).dropna(subset="value")


def forest(
    caption: str,
    data: str,
    axis: str | Mapping[str, str],
    panels: Mapping[str, pd.DataFrame],
    marks: Mapping[str, Sequence[float]] | None = None,
) -> Figure | None:
    """A forest plot: a row for each name, a colour for each series, a line at each mark. None if empty.

    Panels share their scale unless `axis` has a label for each.
    """
    shown = {title: rows.assign(panel=title) for title, rows in panels.items() if len(rows)}
    if not shown:
        return None
    drawn = pd.concat(shown.values())
    shared = isinstance(axis, str)
    labels = {list(shown)[-1]: axis} if isinstance(axis, str) else axis
    series = list(dict.fromkeys(drawn.series))
    heights = [_panel_height(rows.name) for rows in shown.values()]

    def draw(canvas: matplotlib.figure.Figure) -> None:
        grid = canvas.subplots(len(shown), squeeze=False, sharex=shared, height_ratios=heights)[:, 0]
        for axes, (title, rows) in zip(grid, shown.items(), strict=True):
            _panel(axes, title, rows, series)
            for name, places in (marks or {}).items():
                for place in places:
                    axes.axvline(place, color="black", linestyle="--", linewidth=0.8, label=name)
            if title in labels:
                axes.set_xlabel(textwrap.fill(f"{labels[title]} (95%\u00a0intervals)", 36))
        for axes, rows in zip(grid, shown.values(), strict=True):
            _cut_wide_intervals(axes, (drawn if shared else rows).value)
        _legend(canvas)

    height = sum(heights) + 0.6 + 0.55 * len(shown) + 0.3 * len(labels)
    return Figure(caption, f"{'; '.join(labels.values())}. {_described(shown)}", data, height, draw, drawn)


def _panel_height(names: pd.Series) -> float:
    return (names.nunique() + 0.4) * (0.06 + 0.18 * names.value_counts().max())


def bars(
    caption: str, data: str, shares: dict[str, pd.DataFrame], values: dict[str, pd.DataFrame]
) -> Figure | None:
    """Small panels side by side, with a labelled bar for each name. None if empty."""
    shown = {title: rows.assign(panel=title) for title, rows in (shares | values).items() if len(rows)}
    if not shown:
        return None
    drawn = pd.concat(shown.values())
    names = list(dict.fromkeys(drawn.name))

    def draw(canvas: matplotlib.figure.Figure) -> None:
        grid = canvas.subplots(1, len(shown), squeeze=False, sharey=True)[0]
        for axes, (title, rows) in zip(grid, shown.items(), strict=True):
            _bars(axes, rows, names, is_share=title in shares)
            axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        canvas.supxlabel("Lines are 95%\u00a0intervals", fontsize=9, color=COLOURS[3])

    return Figure(caption, _described(shown), data, 0.85 + 0.35 * len(names), draw, drawn)


def _bars(axes: Axes, rows: pd.DataFrame, names: list[str], *, is_share: bool) -> None:
    y = rows.name.map(names.index).to_numpy(int)
    axes.barh(y, rows.value, height=0.62, color=[COLOURS[place] for place in y])
    axes.hlines(y, rows.low, rows.high, color="black", linewidth=1.1)
    _cut_wide_intervals(axes, rows.value)
    axes.axvline(0, color="#9ca3af", linewidth=0.8)
    for place, value in zip(y, rows.value, strict=True):
        figure = percent(value) if is_share else show(round(value, DIGITS))
        axes.text(1.03, place, figure, transform=axes.get_yaxis_transform(), va="center", fontsize=11)
    if is_share:
        axes.set_xlim(min(0, axes.get_xlim()[0]), max(1, axes.get_xlim()[1]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: percent(share)))
    axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    axes.set_yticks(range(len(names)), names, fontsize=11)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def _cut_wide_intervals(axes: Axes, values: pd.Series) -> None:
    """An interval on few families can be so wide that it would flatten the rest, so it runs off the edge."""
    least = min(values.min(), 0)
    most = max(values.max(), 0)
    reach = max(most - least, 1)
    left, right = axes.get_xlim()
    axes.set_xlim(max(left, least - reach), min(right, most + reach))


def _panel(axes: Axes, title: str, rows: pd.DataFrame, series: list[str]) -> None:
    names = list(dict.fromkeys(rows.name))
    apart = 0.66 / len(series) * rows.name.duplicated().any()
    for number, name in enumerate(series):
        in_series = rows[rows.series == name]
        y = in_series.name.map(names.index).to_numpy(float) + (number - (len(series) - 1) / 2) * apart
        bounded = np.isfinite((in_series.high - in_series.low).to_numpy(float))
        colour = COLOURS[number]
        axes.hlines(y[bounded], in_series.low[bounded], in_series.high[bounded], color=colour, linewidth=1.6)
        axes.plot(in_series.value, y, MARKERS[number], color=colour, markersize=5, label=name)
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
    estimates = [
        ", ".join(filter(None, (title, row["name"], row["series"])))
        + ": {} ({}).".format(*estimate(row["value"], row["low"], row["high"]))
        for title, rows in panels.items()
        for row in rows.to_dict("records")
    ]
    if len(estimates) > MOST_DESCRIBED:
        estimates[MOST_DESCRIBED:] = ["The data file has the rest."]
    return " ".join(estimates)
