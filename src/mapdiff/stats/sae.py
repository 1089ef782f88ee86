"""A sparse autoencoder as plain arrays, whatever library trained it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from mapdiff.stats.algebra import precision, product
from mapdiff.stats.arrays import Array

BLOCK_ROWS = 1024


@dataclass(frozen=True)
class Sae:
    """Codes are `E x + bias` where that is strictly above `threshold`; `x ≈ D z + decoder_bias`.

    Any centring or scaling of the input is already folded into `encoder` and `bias`.
    """

    encoder: Array  # E, [F, d]
    bias: Array  # [F]
    threshold: Array  # [F], at least 0; all zero for ReLU and TopK
    decoder: Array  # D transposed, [F, d]
    decoder_bias: Array  # [d]
    top_k: int | None = None  # keep only each row's k largest preactivations

    def preactivations(self, states: Array, features: Array | slice = slice(None)) -> Array:
        """E x + bias, from states [n, d] to [n, len(features)]."""
        return states @ self.encoder[features].T + self.bias[features]

    def only(self, features: Array) -> "Sae":
        """The SAE restricted to `features`. For a TopK SAE, this changes their codes."""
        kept = {name: getattr(self, name)[features] for name in ("encoder", "bias", "threshold", "decoder")}
        return replace(self, **kept)

    def encode(self, states: Array) -> sparse.csr_array:
        """[n, d] to sparse codes [n, F]. A row's code does not depend on the other rows."""
        starts = range(0, max(len(states), 1), BLOCK_ROWS)
        return sparse.vstack([self._encode_block(states[i : i + BLOCK_ROWS]) for i in starts], format="csr")

    def codes(self, states: Array, features: Array) -> Array:
        """Dense codes of some features, [n, len(features)], as the full encoder gives them."""
        if self.top_k is not None:
            return self.encode(states)[:, features].toarray()
        preactivations = self.preactivations(states, features)
        return np.where(preactivations > self.threshold[features], preactivations, 0)

    def decode(self, codes: sparse.csr_array) -> Array:
        return codes @ self.decoder + self.decoder_bias

    def in_state_units(self, codes: sparse.csr_array) -> sparse.csr_array:
        """Codes times their decoder norms, which makes them invariant to the decoder's scaling."""
        norms = np.sqrt(np.einsum("fd,fd->f", self.decoder, self.decoder))
        return codes @ sparse.diags_array(norms, format="csr")

    def unit_writers(self, features: Array) -> Array:
        """Decoder rows scaled to raise their own preactivation by 1: D_k / (E_k · D_k), or 0 if undefined."""
        reach = (self.encoder[features] * self.decoder[features]).sum(1)
        return self.decoder[features] / np.where(reach == 0, np.inf, reach)[:, None]

    def _encode_block(self, states: Array) -> sparse.csr_array:
        if precision(states.shape[1]) == np.float32:  # or the whole encoder would be widened to match
            states = states.astype(np.float32, copy=False)
        preactivations = product(states, self.encoder.T)
        preactivations += self.bias
        rows, width = preactivations.shape
        if self.top_k is not None and self.top_k < width:
            top = np.sort(np.argpartition(preactivations, -self.top_k, axis=1)[:, -self.top_k :], axis=1)
            fires = np.take_along_axis(preactivations, top, axis=1) > self.threshold[top]
            firing = (top + width * np.arange(rows)[:, None])[fires]
        else:
            firing = np.flatnonzero(preactivations > self.threshold)
        starts = np.searchsorted(firing, width * np.arange(rows + 1))
        return sparse.csr_array(
            (preactivations.ravel()[firing], firing % max(width, 1), starts), (rows, width)
        )
