"""The figures that were published from the stored states, computed again."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mapdiff.importers.qwen.layouts import Unfit, join, read_capture
from mapdiff.importers.qwen.source import StoredFiles
from mapdiff.plan.captures import Published
from mapdiff.stats.arrays import Array
from mapdiff.stats.decomposition import REPLAYS, weights_and_text
from mapdiff.stats.goodness import fit_by_row
from mapdiff.stats.ridge import input_scale, ridge, tuned_ridge
from mapdiff.stats.states import CHECKPOINTS


def figures(files: StoredFiles, states: dict[str, Array]) -> Iterator[tuple[str, Any]]:
    """On the published split, with each map's inputs standardised separately, as published."""
    settings = files.settings.published
    split = files.corpus.published_split()
    assert settings
    train, validation, test = (split == name for name in ("train", "validation", "test"))
    yield from {"validation_rows": validation.sum(), "test_rows": test.sum()}.items()

    def full(name: str) -> Array:
        return states[name].astype(np.float32)

    for checkpoint in CHECKPOINTS:
        context = full(f"context_{checkpoint}")
        answer = full(f"answer_{checkpoint}")
        fitted = ridge(context[train], answer[train], input_scale(context[train]), settings.penalty)
        rows = fit_by_row(fitted(context[test]), answer[test])
        yield f"r2_{checkpoint}", _r2(rows)
        yield f"top1_{checkpoint}", (rows["rank"] <= 1).mean()
        yield f"cosine_top1_{checkpoint}", (rows["cosine_rank"] <= 1).mean()
        bias = (answer - context)[train].mean(0, dtype=float)
        yield f"identity_bias_r2_{checkpoint}", _r2(fit_by_row(context[test] + bias, answer[test]))
    if (given := _direct_input(files, settings, states)) is not None:
        for text, cell in {"own": "answer_post", "pre": "answer_post_on_pre_text"}.items():
            change = full(cell) - full("answer_pre")
            fitted = tuned_ridge(given[train], change[train], given[validation], change[validation])
            yield f"direct_r2_{text}_text", _r2(fit_by_row(fitted(given[test]), change[test]))
    terms = weights_and_text(*(states[name].mean(0, dtype=float) for name in REPLAYS))
    shift = np.sum(list(terms.values()), axis=0)
    yield from ((f"{name}_share", term @ shift / (shift @ shift)) for name, term in terms.items())
    moved = np.linalg.norm(full("context_post") - full("context_pre"), axis=1)
    yield "context_movement", np.median(moved / np.linalg.norm(full("context_pre"), axis=1))


def _r2(rows: dict[str, Array]) -> float:
    return 1 - rows["error"].sum() / rows["spread"].sum() if rows["spread"].any() else np.nan


def _direct_input(files: StoredFiles, settings: Published, states: dict[str, Array]) -> Array | None:
    """None if the file lacks that pooling, which leaves two figures blank and harms nothing else."""
    if settings.direct_tensor is None:
        return states["context_pre"].astype(np.float32)
    path = files.folder / files.settings.states.answer_pre.path
    try:
        capture = read_capture(path, settings.direct_tensor, files.layer, files.settings.width)
    except Unfit:
        return None
    given = capture.states[join(files.corpus.keys(), capture.keys)].astype(np.float32)
    return given if np.isfinite(given).all() else None
