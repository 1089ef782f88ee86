"""The Jinja environment of a study's pages and an exploration's."""

from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from mapdiff.report import text, words


def environment(sources: Path) -> jinja2.Environment:
    """Templates in which every printed value stays text."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(sources),
        autoescape=True,
        finalize=text.literal,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {
        "label": words.label,
        "records": _records,
        "exact": "{:g}".format,
        "count": text.count,
    }
    return templates


def _records(rows: Any) -> list[dict[str, Any]]:
    return rows.to_dict("records") if isinstance(rows, pd.DataFrame) else list(rows)
