"""Training a BatchTopK SAE with SAELens. docs/models.md has the measurements behind the recipe."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mapdiff.errors import Refusal
from mapdiff.progress import track
from mapdiff.runtime.mkl import warm_up_mkl
from mapdiff.saes.tensors import fold, unit_decoder
from mapdiff.stats.arrays import Array
from mapdiff.stats.sae import Sae

BATCH_ROWS = 128
INITIAL_NORM = 0.3
# Divided by √d: Adam moves every entry by about its rate, and a row's entries shrink as 1/√d.
LEARNING_RATE = 0.036
# A few thousand rows are soon memorised, so each batch gets fresh noise. Its sd is this share of a
# typical state's length, up to a cap in units of the states' root-mean-square entry.
NOISE = 0.03
NOISE_CAP = 0.7
# How many preactivations may be held in memory to set the threshold.
CALIBRATION_ENTRIES = 1 << 26


def train_sae(states: Array, *, width: int, k: int, steps: int, seed: int) -> Sae:
    """Fit `width` features to `states` [n, d], of which `k` fire on an average row.

    The result takes raw states and has a fixed threshold. Its codes do not depend on the states' mean or
    scale. On one machine and thread count, a seed fixes every bit of it.
    """
    _check(states, width, k, steps)
    rng = np.random.default_rng(seed)
    mean = states.mean(axis=0, dtype=np.float64)
    centred = states - mean
    # One scale for all dimensions keeps the loss proportional to the variance left unexplained.
    scale = math.sqrt(np.vdot(centred, centred) / centred.size)
    rows = np.divide(centred, scale, out=centred).astype(np.float32)

    weights = _fit(rows, width, k, steps, rng)
    encoder, bias, decoder = unit_decoder(weights["W_enc"].T, weights["b_enc"], weights["W_dec"])
    centre = mean + scale * weights["b_dec"]
    sae = fold(encoder / scale, bias, decoder * scale, centre, centre=centre)
    sample = rng.permutation(len(states))[: max(CALIBRATION_ENTRIES // width, 1)]
    return replace(sae, threshold=np.full(width, _threshold(sae, states[sample], k), dtype=np.float32))


def _check(states: Array, width: int, k: int, steps: int) -> None:
    if not 1 <= k <= width or steps < 1:
        raise Refusal(
            f"An SAE needs a k from 1 to its width, and at least one step; got k {k}, width {width} "
            f"and {steps} steps. Correct them in the plan."
        )
    if states.ndim != 2 or len(states) < 2:
        raise Refusal(f"An SAE needs two or more rows of states; got shape {states.shape}. Add `fit` rows.")
    if not np.isfinite(states).all():
        raise Refusal("The SAE's training states hold NaN or infinite values. Capture them in float32.")
    if (states == states[0]).all():
        raise Refusal("The SAE's training states are all the same. Check the prompts and the layer.")


def _fit(rows: Array, width: int, k: int, steps: int, rng: np.random.Generator) -> dict[str, Array]:
    """Train on the standardised `rows` [n, d], and return SAELens's state dict as arrays."""
    import torch
    from sae_lens import BatchTopKTrainingSAE, BatchTopKTrainingSAEConfig
    from sae_lens.config import LoggingConfig, SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    d = rows.shape[1]
    # SAELens draws first weights from torch's global generator. They are replaced by ours.
    with torch.random.fork_rng(devices=[]):
        sae = BatchTopKTrainingSAE(
            BatchTopKTrainingSAEConfig(
                d_in=d, d_sae=width, k=k, apply_b_dec_to_input=True, rescale_acts_by_decoder_norm=True
            )
        )
    first = torch.from_numpy(_first_directions(rows, width, rng))
    sae.W_dec.data.copy_(first)
    sae.W_enc.data.copy_(first.T)

    rate = LEARNING_RATE / math.sqrt(d)
    config = SAETrainerConfig(
        total_training_samples=steps * BATCH_ROWS,
        train_batch_size_samples=BATCH_ROWS,
        lr=rate,
        lr_end=rate,
        lr_decay_steps=steps // 3,
        logger=LoggingConfig(log_to_wandb=False),
    )
    warm_up_mkl()
    batches = map(torch.from_numpy, _noisy_batches(rows, rng))
    trainer = SAETrainer(config, sae, batches)
    # `trainer.fit` is this loop under a progress bar that cannot be switched off.
    with torch.enable_grad():
        for _ in track(range(steps), "training an SAE"):
            trainer.step(next(batches))
            trainer.n_training_steps += 1
    return {name: tensor.numpy() for name, tensor in sae.state_dict().items()}


def _first_directions(rows: Array, width: int, rng: np.random.Generator) -> Array:
    """Initial decoder [width, d]: halfway between a row and a random direction, so features start alive."""

    def unit(vectors: Array) -> Array:
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-8)

    examples = rows[np.resize(rng.permutation(len(rows)), width)]
    return INITIAL_NORM * unit(unit(examples) + unit(rng.standard_normal(examples.shape, np.float32)))


def _noisy_batches(rows: Array, rng: np.random.Generator) -> Iterator[Array]:
    noise = min(NOISE * math.sqrt(rows.shape[1]), NOISE_CAP)
    while True:
        batch = rows[rng.integers(len(rows), size=BATCH_ROWS)]
        yield batch + noise * rng.standard_normal(batch.shape, np.float32)


def _threshold(sae: Sae, states: Array, k: int) -> float:
    """The activation threshold that gives a mean L0 of `k` on `states`.

    SAELens's own threshold is a running mean that starts at zero, so a short run leaves it far too low.
    """
    values = sae.preactivations(states.astype(np.float32)).ravel()
    rank = values.size - k * len(states)
    lowest_kept = np.partition(values, rank)[rank]
    # Halfway to the next value, so that rounding does not decide whether a training row fires.
    highest_dropped = values.max(where=values < lowest_kept, initial=-np.inf)
    return max(float(lowest_kept + highest_dropped) / 2, 0.0)
