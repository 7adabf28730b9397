"""Checks on the values that users give. Each returns finite stand-ins for bad entries, and a fault code."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _kernels as la
from .._core import flag, worst
from .faults import Fault


class Arrival(NamedTuple):
    """What the dtype that a matrix came in says about its entries, when it is scaled to a unit diagonal."""

    spacing: float
    slack: float  # how far from symmetric or semidefinite it may be and still be accepted
    least: float  # the smallest variance that the answers' dtype can hold, and the inverse of the largest

    @staticmethod
    def of(given: Any, dtype: Any) -> "Arrival":
        """For an array of dtype `given`, in a call that answers in `dtype`."""
        eps = float(jnp.finfo(given if jnp.issubdtype(given, jnp.floating) else np.float64).eps)
        return Arrival(
            eps, max(4 * eps, 1e-6 if dtype == np.float64 and eps < 1e-10 else 5e-4), float(np.finfo(dtype).tiny)
        )

    def most_condition(self, dim: int) -> float:
        """Rounding leaves a singular matrix a trace of its inverse of about 1 / spacing; any matrix has at least d."""
        return 0.125 / self.spacing + 16 * dim


def all_entries(condition: Bool[Array, "..."], rank: int = 1) -> Bool[Array, "*batch"]:
    """Whether a condition holds along the last `rank` axes."""
    for _ in range(rank):
        condition = la.fold(jnp.logical_and, condition)
    return condition


def finite(x: Array, rank: int = 1) -> tuple[Array, Array]:
    """`x`, whose members have `rank` axes, and a fault for each member that is not finite."""
    good = jnp.isfinite(x)
    return la.patch(~good, 0.0, x), flag(~all_entries(good, rank), Fault.NOT_FINITE, x.dtype)


def observation(y: Array) -> tuple[Array, Array, Array]:
    """`y` with zeros in its gaps, which entries were observed, and a fault for the infinite ones."""
    observed = ~jnp.isnan(y)
    y, fault = finite(jnp.where(observed, y, 0))
    return y, observed, fault


def _upper(matrix: Array) -> Bool[Array, "*batch d d"]:
    """The upper triangle and the diagonal. A check that skips them is half as long when it is written out."""
    return lax.broadcast_to_rank(~jnp.tri(matrix.shape[-1], k=-1, dtype=bool), matrix.ndim)


def symmetric(matrix: Float[Array, "*batch d d"], arrival: Arrival) -> tuple[Array, Array]:
    """The symmetric part of a matrix, which need not be definite, and a fault if rounding cannot explain the rest."""
    part, fault = finite(la.symmetrise(matrix), 2)
    given, mean = lax.stop_gradient((matrix, part))
    root = jnp.sqrt(jnp.abs(la.diagonal(mean)))
    close = jnp.abs(given - mean) <= 0.5 * arrival.slack * (root[..., None] * root[..., None, :] + jnp.abs(mean))
    return part, worst(fault, flag(~all_entries(close | _upper(close), 2), Fault.ASYMMETRIC))


def as_meant(matrix: Float[Array, "*batch d d"], arrival: Arrival, lenient: bool = False) -> tuple[Array, Array]:
    """A symmetric matrix, made exactly singular if it is singular but for its rounding, and whether it is semidefinite.

    What is taken away is the Schur complement on the coordinates whose pivots are only a residue. With `lenient`, so is
    a negative one within the slack.
    """
    size = jnp.abs(la.diagonal(matrix))
    rank = la.reveal_rank(
        matrix, 4 * arrival.spacing * size, slack=arrival.slack / arrival.spacing / 4 if lenient else 1
    )
    return matrix - la.mirrored(jnp.where(rank.flat[..., None, None], rank.remainder, 0)), rank.flat


def semidefinite(matrix: Float[Array, "*batch d d"], dtype: Any) -> Bool[Array, "*batch"]:
    """Whether a symmetric matrix is positive semidefinite, but for what rounding in `dtype` explains."""
    entries, arrival = la.diagonal(matrix), Arrival.of(dtype, dtype)
    slack = jnp.where(entries == 0, arrival.least, entries * arrival.slack)
    return la.invert(matrix + la.diagonal_matrix(slack)).condition < jnp.inf
