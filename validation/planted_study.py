"""A study folder for a known truth, with pre and post saved as real checkpoints or as a LoRA."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tomlkit
import torch
import transformers

from mapdiff.files import write_atomic
from mapdiff.models.checkpoint import Checkpoint
from mapdiff.models.pair import Pair
from mapdiff.models.prefix import Prefix, Tokens
from mapdiff.models.trace import Trace
from mapdiff.plan.schema import METHOD
from mapdiff.plan.toml import PLAN_FILE
from mapdiff.runner.study import Study
from mapdiff.saes.formats import sae_files
from validation import agreeing
from validation.exploration.adapters import save as save_lora
from validation.planting import Change, Workshop
from validation.truths import Post


class _TrialPair(Pair):
    def _following(self, checkpoint: str, prefix: Prefix, generated: Trace, answers: Tokens) -> Trace:
        """No trial splits Δa into weights and text, so neither checkpoint reads the other's answers."""
        return generated


class _ResampledPair(_TrialPair):
    def generate(
        self, model: Checkpoint, prefix: Prefix, ids: Sequence[str], *more: Any, **named: Any
    ) -> Trace:
        if model is self.checkpoints["post"]:
            ids = [f"{name} again" for name in ids]  # they seed the sampling
        return super().generate(model, prefix, ids, *more, **named)


@dataclass(frozen=True)
class _TrialStudy(Study):
    resampled: bool = False

    @cached_property
    def pair(self) -> Pair:
        plan = self.plan
        assert plan.checkpoints
        kind = _ResampledPair if self.resampled else _TrialPair
        return kind(plan.checkpoints, plan.generation, plan.seed, self.folder, probes=self._probes)


def planted_study(workshop: Workshop, post: Post, seed: int, folder: Path) -> Study:
    setting = workshop.setting
    _save_checkpoint(workshop, {}, folder / "pre")
    if post.as_lora:
        save_lora([_factors(post.change)], folder / "post", base="pre")
    else:
        _save_checkpoint(workshop, post.change, folder / "post")
    setting.prompts.to_csv(folder / "prompts.csv", index=False)
    shutil.copy(agreeing.__file__, folder)

    scorer = post.scorer or setting.scorer
    tables: dict[str, dict[str, Any]] = {
        "data": {"prompts": "prompts.csv"},
        "checkpoints": {"pre": {"model": "pre"}, "post": {"model": "post"}, "layer": setting.layer},
        "generation": {"temperature": float(post.resampled)},
        "behavior": {"name": "agreement", "definition": "The answer uses words of agreement."},
        "instrument": {"kind": "python", "function": f"agreeing.py:{scorer}", "exact": True},
        "saes": {},
    }
    for kind, sae in post.saes._asdict().items() if post.saes else ():
        tables["saes"][kind] = f"{kind}_sae"
        for name, content in sae_files(sae).items():
            write_atomic(folder / f"{kind}_sae" / name, content)
    for name, keys in [*setting.tables.items(), *post.unneeded.items()]:
        tables[name] = tables.get(name, {}) | keys
    write_atomic(folder / PLAN_FILE, tomlkit.dumps({"method": METHOD, "seed": seed} | tables).encode())
    return _TrialStudy(folder, resampled=post.resampled)


def _save_checkpoint(workshop: Workshop, change: Change, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    with workshop.changed(change):
        workshop.model.save_pretrained(folder)
    workshop.setting.tokenizer.save_pretrained(folder)


def _factors(change: Change) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """A and B of a change of rank one."""
    [(name, added)] = change.items()
    left, sizes, right = torch.linalg.svd(added, full_matrices=False)
    return {name.removesuffix(".weight"): (right[:1], left[:, :1] * sizes[0])}
