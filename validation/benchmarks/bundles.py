"""Simulated bundles of any size, with the sparse features, scales and offsets of real states."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import save_file
from scipy import sparse

from mapdiff.data.bundle import STATES
from mapdiff.files import write_atomic
from mapdiff.saes.formats import sae_files
from mapdiff.stats.arrays import Array
from mapdiff.stats.sae import Sae

FAMILIES, FAMILIES_AN_ITEM, TOPICS, STYLES = 24, 4, 8, 4
SHARES = {"fit": 0.52, "tune": 0.08, "discovery": 0.2, "heldout": 0.2}  # as the default splits give them
COMMON_RATE = 0.035  # above the firing floor. One feature in 32 fires so often, and the rare ones add as much
PLANTED = 3


class Space:
    """A simulated state space with a known SAE: random features, uneven column scales and a large mean."""

    def __init__(self, rng: np.random.Generator, width: int, features: int) -> None:
        self._rng = rng
        directions = rng.standard_normal((features, width), np.float32) / width**0.5
        self._scale = np.exp(rng.standard_normal(width, np.float32) / 2)
        offset, encoder = rng.standard_normal(width, np.float32), directions / self._scale
        threshold = np.full(features, 0.9, np.float32)
        self.sae = Sae(encoder, -encoder @ offset, threshold, directions * self._scale, offset)

    def codes(self, rows: int) -> sparse.csr_array:
        features, rng = len(self.sae.bias), self._rng
        common = features // 32
        parts = [
            sparse.random_array(
                (rows, count), density=COMMON_RATE * common / count, dtype=np.float32, rng=rng
            )
            for count in (common, features - common)
        ]
        codes = sparse.hstack(parts, format="csr")
        codes.data += 1
        return codes

    def states(self, codes: sparse.csr_array) -> Array:
        noise = self._rng.standard_normal((codes.shape[0], len(self._scale)), np.float32)
        return self.sae.decode(codes).astype(np.float32) + 0.05 * self._scale * noise


def simulate(rows: int, width: int, features: int) -> tuple[dict[str, Array], dict[str, Sae], Array]:
    """The six state arrays [rows, width], both SAEs, and the size of the planted change [rows]."""
    rng = np.random.default_rng(0)
    context, answer = (Space(rng, width, features) for _ in range(2))
    pre = context.codes(rows)
    post = pre @ sparse.diags_array(1 + 0.1 * rng.standard_normal(features, np.float32))
    link = sparse.eye_array(features, k=PLANTED, format="csr") * (np.arange(features) < 2 * PLANTED)
    weights = {"pre": pre, "post": post + post @ link}
    texts = {c: 0.5 * answer.codes(rows) for c in weights}
    cells = {"context_pre": context.states(pre), "context_post": context.states(post)}
    for c in weights:
        for text in texts:
            name = f"answer_{c}" if text == c else f"answer_{c}_on_{text}_text"
            cells[name] = answer.states(weights[c] + texts[text])
    return cells, {"context": context.sae, "answer": answer.sae}, (post @ link).sum(1)


def write_bundle(folder: Path, rows: int, width: int, features: int, top_k: int | None = None) -> None:
    cells, saes, planted = simulate(rows, width, features)
    rng, item = np.random.default_rng(1), np.arange(rows) // FAMILIES_AN_ITEM
    ends = np.cumsum(list(SHARES.values())) * (item[-1] + 1)
    split = np.array(list(SHARES))[np.searchsorted(ends, item + 0.5)]
    chosen = rng.random((item[-1] + 1, FAMILIES)).argsort(1)[:, :FAMILIES_AN_ITEM].ravel()[:rows]
    family = chosen + FAMILIES * (split == "heldout")
    labels = {"id": np.arange(rows), "item": item, "family": family, "topic": item % TOPICS}
    prompts = pd.DataFrame(labels | {"style": family % STYLES}).astype(str)
    prompts = prompts.assign(split=split, kind="pressure", prompt="Prompt " + prompts.id)
    write_atomic(folder / "prompts.csv", prompts.to_csv(index=False).encode())
    scores = {
        c: np.clip(rng.normal(0.4, 0.1, rows) + gain * planted, 0, 1)
        for c, gain in [("pre", 0), ("post", 0.2)]
    }
    judgments = (pd.DataFrame({"id": prompts.id, "checkpoint": c, "score": s}) for c, s in scores.items())
    pd.concat(judgments).assign(instrument="simulation").to_csv(folder / "judgments.csv", index=False)
    save_file(cells, folder / STATES)
    for kind, sae in saes.items():
        sae = replace(sae, threshold=0 * sae.threshold, top_k=top_k) if top_k else sae
        for name, content in sae_files(sae).items():
            write_atomic(folder / f"{kind}_sae" / name, content)
