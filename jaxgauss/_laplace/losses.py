"""The noise of a least-squares fit: whitening, and densities with heavier tails than a Gaussian's."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import erf, gammaln
from jaxtyping import Array, Bool, Float

from .. import _kernels as la
from .._beliefs import LOG_2PI, Noise, observation, opened
from .._core import Data, flag, worst
from .faults import LaplaceFault

# Each keeps 95% of the efficiency of least squares when the noise is Gaussian after all.
THRESHOLDS = {"huber": 1.345, "cauchy": 2.385}


def loss_threshold(loss: str | None, threshold: Data) -> Data:
    if loss not in (None, *THRESHOLDS) or (loss is None and threshold is not None):
        raise ValueError(f"loss must be None or one of {list(THRESHOLDS)}, and threshold needs a loss; got {loss!r}.")
    if threshold is not None and np.ndim(threshold):
        raise ValueError(f"threshold must be one number, got shape {np.shape(threshold)}.")
    return THRESHOLDS.get(loss or "", 1.0) if threshold is None else threshold


class Loss(eqx.Module):
    """The density exp(−ρ(u)) / Z of a whitened residual u. Every ρ is u²/2 near zero."""

    threshold: Float[Array, ""]
    kind: str | None = eqx.field(static=True)

    def __call__(self, u: Array) -> tuple[Array, Array, Array]:
        """ρ(u), the weight ρ′(u) / u, and ρ″(u)."""
        c = self.threshold
        if self.kind == "huber":
            far = jnp.abs(u) > c
            size = jnp.where(far, jnp.abs(u), c)
            return jnp.where(far, c * (size - 0.5 * c), 0.5 * u * u), c / size, (~far).astype(u.dtype)
        if self.kind == "cauchy":
            weight = 1 / (1 + (u / c) ** 2)
            return 0.5 * c * c * jnp.log1p((u / c) ** 2), weight, weight * (2 * weight - 1)
        return 0.5 * u * u, jnp.ones_like(u), jnp.ones_like(u)

    def log_normaliser(self) -> Array | float:
        """log Z."""
        c = self.threshold
        if self.kind == "huber":
            return jnp.log(math.sqrt(2 * math.pi) * erf(c / math.sqrt(2)) + 2 * jnp.exp(-0.5 * c * c) / c)
        if self.kind == "cauchy":
            return jnp.log(c * math.sqrt(math.pi)) + gammaln(0.5 * (c * c - 1)) - gammaln(0.5 * c * c)
        return 0.5 * LOG_2PI


class Observations(eqx.Module):
    """Readings y (..., m) with their noise, as whitened residuals u = L⁻¹(f − y), where LLᵀ is the covariance.

    All but the fault is in the working precision.
    """

    y: Array
    observed: Bool[Array, "..."]
    whitener: Array  # the shape of y, or with correlated noise one axis more
    loss: Loss
    log_normaliser: Float[Array, ""]
    fault: Float[Array, ""]

    @staticmethod
    def of(y: Array, noise: Noise, loss: Loss) -> "Observations":
        """From readings and noise as they were given, for answers in the dtype of the loss's threshold."""
        noise, dtype = noise.shaped(y.shape[-1]), loss.threshold.dtype
        fits = len(noise.batch_shape) < y.ndim
        if not fits or any(n not in (1, m) for n, m in zip(noise.batch_shape[::-1], y.shape[-2::-1], strict=False)):
            raise ValueError(
                f"{noise.kind} of shape {noise.value.shape} does not fit y of shape {y.shape}. Use vmap for a batch."
            )
        return _gathered(dtype, y, noise, loss)

    def whiten(self, x: Float[Array, "... m k"]) -> Float[Array, "n k"]:
        """L⁻¹x, with a row for each entry of y, which is zero if that is missing."""
        x = jnp.where(self.observed[..., None], x, 0)
        white = self.whitener[..., None] * x if self.whitener.ndim == self.y.ndim else la.matmul(self.whitener, x)
        return white.reshape(self.y.size, x.shape[-1])

    def residuals(self, predicted: Array) -> Float[Array, " n"]:
        return self.whiten((predicted - self.y)[..., None])[:, 0]

    def in_deviations(self, size: Array) -> Float[Array, " n"]:
        """Sizes in the shape of y, each over its reading's deviation."""
        own = self.whitener if self.whitener.ndim == self.y.ndim else la.diagonal(self.whitener)
        return jnp.where(self.observed, lax.stop_gradient(own) * size, 0).ravel()


def _whitened(y: Array, noise: Noise) -> tuple:
    y, observed, bad_y = observation(y)
    weight = noise.weight(observed, root=True)
    own = weight.whitener if noise.dense else jnp.where(observed, jnp.sqrt(jnp.where(observed, weight.diagonal, 1)), 0)
    return y, observed, own, weight.log_normaliser, worst(bad_y, weight.fault)


@la.compiled_wide(0)
def _gathered(dtype: np.dtype, y: Array, noise: Noise, loss: Loss) -> Observations:
    def totals(loss: Loss, observed: Array, logs: Array, faults: Array) -> tuple[Loss, Array, Array]:
        usable = (loss.threshold > int(loss.kind == "cauchy")) & (loss.threshold < jnp.inf)
        loss = Loss(la.patch(~usable, 2.0, loss.threshold.astype(logs.dtype)), loss.kind)
        log_normaliser = _total(logs) + _total(observed.astype(logs.dtype)) * (0.5 * LOG_2PI - loss.log_normaliser())
        fault = worst(jnp.max(faults, initial=0), flag(~usable, LaplaceFault.BAD_THRESHOLD))
        return loss, log_normaliser, fault.astype(dtype)

    batches = y.shape[:-1], noise.batch_shape
    y, observed, whitener, *rest = la.memberwise(lambda *x: _whitened(*opened(x, dtype)), (y, noise), batches)
    return Observations(y, observed, whitener, *la.wide(totals, loss, observed, *rest))


def _total(x: Any) -> Array:
    return la.pairwise_sum(x.ravel(), 0)
