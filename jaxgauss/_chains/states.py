"""Every step's state, filtered or smoothed, as an affine function of δ plus noise."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import _linalg as la
from .._beliefs.affine import Affine, PreciseAffine
from .._beliefs.form import Form, broadcast
from .._beliefs.noise import VARIANCE_TOLERANCE, Noise
from .._beliefs.predict import predict
from .._beliefs.refusal import Fault, flag
from .backward import Back, backward
from .chain import Chain
from .forward import Run, Track, informed
from .gains import Spread


class States(NamedTuple):
    """x = reference + mean + reach δ + N(0, cov). δ's form has the time axis only if it changes."""

    unknowns: Form
    reference: Float[Array, "*T d"]
    mean: Float[Array, "*T d"]
    reach: Float[Array, "*T d d"]
    cov: Float[Array, "*T d d"]

    def belief(self) -> tuple[Form, Array]:
        offset, lost = la.two_sum(self.reference, self.mean)
        zeros = Affine(jnp.zeros_like(self.reach), lost, jnp.zeros_like(lost))
        affine = PreciseAffine(zeros._replace(matrix=self.reach, offset=offset), zeros)
        form, fault = predict(self.unknowns, affine, Noise(self.cov, "cov"), self.cov.dtype)
        # The covariance is indefinite only by the residue of a direction with no variance.
        singular = jnp.where(form.fault == int(Fault.BAD_COVARIANCE), int(Fault.INFINITE_PRECISION), form.fault)
        return form._replace(fault=singular), fault


def unknowns_so_far(chain: Chain, found: Run) -> Form:
    """δ's form after each step."""
    design, white = -found.reach.white, found.means.track.white
    sums = found.terms, la.matmul(design.mT, white)[..., 0], la.matmul(design.mT, design)
    prior = broadcast(found.means.prior, (len(white),), white.dtype)
    return informed(prior, *(jnp.cumsum(x, 0) for x in sums), chain.start.spread)


def filtered(chain: Chain, found: Run) -> States:
    reference, track = found.means.reference[:-1], found.means.track
    return States(
        unknowns_so_far(chain, found), reference, track.filtered[..., 0], found.reach.filtered, found.spreads.filtered
    )


def following(found: Run) -> States:
    """The prediction for the step after the last."""
    means = found.means
    return States(means.posterior, means.reference[-1], means.track.next[:, 0], found.reach.next, found.last_cov)


def correct(chain: Chain, spreads: Spread, track: Track) -> Float[Array, "T d k"]:
    """The smoothed columns: the filtered ones plus P Fᵀ r, with the filtered P and the next step's r."""

    def emit(step: Back, row: tuple[Array, Array]) -> Array:
        return row[0] + la.matmul(row[1], la.matmul(step.move.matrix.T, step.later.columns))

    return backward(chain, spreads.gain, track.white, emit, (track.filtered, spreads.filtered))[1]


def smoothed(chain: Chain, found: Run) -> tuple[States, Float[Array, "T d d"], Array]:
    """The states, each one's covariance with the next given δ, and a fault.

    With e the filtered error, P its covariance, w the next push and G = P Fᵀ, the smoothed error is
    (I − GNF) e − G (N w + ω). Its covariance is a sum of squares, where the usual P − GNGᵀ cancels after a long gap.
    """
    spreads, means, dtype = found.spreads, found.means, chain.ys.dtype

    def emit(step: Back, row: tuple[Array, Array]) -> tuple:
        (cov, gain), matrix, noise = row, step.move.matrix, step.fresh
        cross = la.matmul(cov, matrix.T)
        pulled, pushed = la.matmul(cross, step.later.square), la.matmul(cross, noise)
        left = jnp.eye(len(cov), dtype=dtype) - la.matmul(pulled, matrix)
        kept = la.matmul(left, cov)
        total = la.matmul(kept, left.T) + la.matmul(pushed, cross.T)
        size = la.matvec(left * left, la.diagonal(cov)) + la.matvec(cross * cross, la.diagonal(noise))
        # This smoothed error's share of the prediction's error and of ω, and its covariances with the next ones.
        moved = la.matmul(left, gain)
        of_error = left - la.matmul(moved, step.sensor.matrix)
        of_noise = la.matmul(moved, step.sensor.noise_times(step.leak.T)) + la.matmul(pushed, step.transport)
        return total, size, of_error, of_noise, la.matmul(matrix, kept.T) - step.move.noise_times(pulled.T), cross.T

    rows = spreads.filtered, spreads.gain.gain
    _, (cov, size, of_error, of_noise, with_error, with_noise) = backward(chain, spreads.gain, None, emit, rows)
    lagged = la.matmul(of_error[1:], with_error[:-1]) + la.matmul(of_noise[1:], with_noise[:-1])
    mean, reach = correct(chain, spreads, means.track)[..., 0], correct(chain, spreads, found.reach)

    # An exact sensor can leave a variance of zero, which has no relative error.
    eps = jnp.finfo(dtype).eps
    excused = jnp.where((chain.sensor.var == 0).any(), eps**0.5 * la.diagonal(spreads.predicted), 0)
    least = la.diagonal(cov) + la.matvec(reach * reach, chain.start.spread)
    blurred = lax.stop_gradient(eps * size > VARIANCE_TOLERANCE * least + excused + jnp.finfo(dtype).tiny).any()
    states = States(means.posterior, means.reference[:-1], mean, reach, cov)
    return states, lagged, flag(blurred, Fault.ROUNDED_CHAIN, dtype)


def each_step(f: Callable[..., Any], dim: int, *rows: Any) -> Any:
    """`vmap` over time, in tiles."""
    return jax.vmap(lambda *row: la.memberwise(f, dim, *row))(*rows)
