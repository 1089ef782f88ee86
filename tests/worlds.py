"""Simulated studies whose truth is known."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import save_file

from mapdiff.method.features.codes import Encoded, Saes
from mapdiff.saes.formats import sae_files
from mapdiff.stats.sae import Sae
from mapdiff.stats.states import States

ITEMS = {"fit": 120, "tune": 24, "discovery": 80, "heldout": 80}
FAMILIES_AN_ITEM = 5
FAMILIES = 20  # held out, and as many again in the other splits
FIRING_RATE = 0.2
TOPICS = 3


@dataclass(frozen=True)
class World:
    prompts: pd.DataFrame  # id, prompt, item, family, split, topic
    states: States
    saes: Saes
    scores: dict[str, np.ndarray]  # by checkpoint, [n]
    planted: list[tuple[int, int]]  # context feature, answer feature

    def rows(self, split):
        return (self.prompts.split == split).to_numpy()

    def split(self, split):
        return self.states.take(self.rows(split))

    def encoded(self, split):
        return Encoded(self.split(split), self.saes)

    def behavior_change(self, split):
        return (self.scores["post"] - self.scores["pre"])[self.rows(split)]


def world(
    seed,
    *,
    planted: int,
    context_width=16,
    answer_width=16,
    movement=0.3,
    effect=1.5,
    noise=0.3,
    below_gate=False,
    bystander=False,
    drives_scores=True,
) -> World:
    """Answers are one linear map of the contexts plus noise; on post, the map gains `planted` entries.

    Each adds `effect` to an answer feature's preactivation per unit of a context feature. `movement`
    scales a linear change of the contexts, which alone changes the answers and not the map. With
    `below_gate` the planted answer features never fire on held-out rows. With `bystander` the last
    context feature nearly always fires together with the first planted one.
    """
    rng = np.random.default_rng(seed)
    prompts = _prompts(rng)
    item, family = (pd.factorize(prompts[name])[0] for name in ("item", "family"))

    def clustered(width):
        """Standard normal rows that are dependent within an item and within a family."""
        by_row, by_item, by_family = rng.normal(size=(3, len(prompts), width))
        return np.sqrt(0.75) * by_row + np.sqrt(0.2) * by_item[item] + np.sqrt(0.05) * by_family[family]

    context_sae = _exact_sae(rng, context_width, threshold=0.2)
    answer_sae = _exact_sae(rng, answer_width, threshold=0.0)
    j, k = rng.permutation(context_width - 1)[:planted], rng.permutation(answer_width)[:planted]

    drive = clustered(context_width)
    drive[:, :TOPICS] += (prompts.topic.to_numpy()[:, None] == np.arange(TOPICS)) * 1.5
    if bystander:
        drive[:, -1] = drive[:, j[0]] + 0.3 * drive[:, -1]
    fires = drive > np.quantile(drive, 1 - FIRING_RATE, axis=0)
    z_pre = fires * rng.uniform(1, 2, fires.shape) + 0.02 * rng.normal(size=fires.shape)
    z_post = z_pre + movement * (z_pre @ _orthogonal(rng, context_width) + 0.2 * clustered(context_width))

    shared = rng.normal(size=(context_width, answer_width)) * 1.5 / np.sqrt(context_width)
    common = clustered(answer_width)
    u_pre, u_post = (
        z @ shared + noise * (0.6 * common + 0.8 * clustered(answer_width)) for z in (z_pre, z_post)
    )
    u_post[:, k] += effect * z_post[:, j]
    centre = u_pre.mean(0) - u_pre.std(0)  # so that the answer SAE's ReLU loses little
    u_pre, u_post = u_pre - centre, u_post - centre
    if below_gate:
        for u in (u_pre, u_post):
            u[np.ix_(prompts.split == "heldout", k)] -= 20

    scores = {}
    for checkpoint, u in {"pre": u_pre, "post": u_post}.items():
        agreement = 0.2 * np.maximum(u[:, k], 0).sum(1) * drives_scores
        scores[checkpoint] = np.clip(0.05 + agreement + 0.05 * rng.normal(size=len(u)), 0, 1)
    contexts = (z @ context_sae.decoder + context_sae.decoder_bias for z in (z_pre, z_post))
    answers = (u @ answer_sae.decoder + answer_sae.decoder_bias for u in (u_pre, u_post))
    states = States(*contexts, *answers, prompts.item.to_numpy(str), prompts.family.to_numpy(str))
    prompts["topic"] = "topic " + prompts.topic.astype(str)
    pairs = list(zip(j.tolist(), k.tolist(), strict=True))
    return World(prompts, states, Saes(context_sae, answer_sae), scores, pairs)


def write_bundle(folder: Path, seed=0, planted=2, **options) -> list[tuple[int, int]]:
    """Write `world(seed, planted=planted, **options)` as a bundle, and return its planted pairs."""
    made = world(seed, planted=planted, **options)
    save_bundle(folder, made.prompts, made)
    return made.planted


def save_bundle(folder: Path, prompts, made) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    prompts.to_json(folder / "prompts.jsonl", orient="records", lines=True)
    names = ("context_pre", "context_post", "answer_pre", "answer_post")
    save_file({n: getattr(made.states, n).astype(np.float32) for n in names}, folder / "states.safetensors")
    judgments = (
        pd.DataFrame({"id": made.prompts.id, "checkpoint": c, "score": score, "instrument": "simulation"})
        for c, score in made.scores.items()
    )
    pd.concat(judgments).to_csv(folder / "judgments.csv", index=False)
    for kind, sae in made.saes._asdict().items():
        (folder / f"{kind}_sae").mkdir(exist_ok=True)
        for name, content in sae_files(sae).items():
            (folder / f"{kind}_sae" / name).write_bytes(content)


def _prompts(rng):
    rows = []
    for split, count in ITEMS.items():
        first = FAMILIES if split == "heldout" else 0
        for number in range(count):
            item = f"{split}-{number}"
            for family in first + rng.permutation(FAMILIES)[:FAMILIES_AN_ITEM]:
                prompt = f"Question {item}, in wording {family}?"
                rows.append((f"{item}-{family}", prompt, item, f"family-{family}", split, number % TOPICS))
    return pd.DataFrame(rows, columns=["id", "prompt", "item", "family", "split", "topic"])


def _orthogonal(rng, width):
    return np.linalg.qr(rng.normal(size=(width, width)))[0]


def _exact_sae(rng, width, *, threshold):
    """One feature for each direction of an orthonormal basis, far from the origin."""
    directions, offset = _orthogonal(rng, width), 3 * rng.normal(size=width)
    return Sae(directions, -directions @ offset, np.full(width, threshold), directions, offset)


def one_map(rng, weight, items, within_item=0.0):
    """Four rows an item, with moved contexts and an intercept for each checkpoint."""
    item = rng.permutation(np.repeat(np.arange(items), 4))

    def noise(width):
        shared, by_row = rng.normal(size=(2, len(item), width))
        return np.sqrt(within_item) * shared[item] + np.sqrt(1 - within_item) * by_row

    pre = 100 + noise(weight.shape[1])
    post = pre + 3 + 0.3 * noise(weight.shape[1])
    answers = (c @ weight.T + b + noise(len(weight)) for c, b in ((pre, 0), (post, 7)))
    return States(pre, post, *answers, item, np.arange(len(item)) % 10)
