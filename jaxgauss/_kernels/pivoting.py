"""Eliminations for matrices that are singular or not symmetric. They are differentiated as they are written."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .elementwise import diagonal, patch
from .rank import at, for_each


class LDL(NamedTuple):
    """A = lower diag(pivots) lowerᵀ, with ones on the diagonal of `lower`."""

    lower: Float[Array, "d d"]
    inverse: Float[Array, "d d"]  # of lower
    pivots: Float[Array, " d"]

    def roots(self) -> tuple[Array, Array]:
        """S with SSᵀ = A, and the matrix that inverts it on its range."""
        positive = self.pivots > 0
        size = jnp.sqrt(jnp.where(positive, self.pivots, 1))
        return self.lower * jnp.where(positive, size, 0)[None], jnp.where(positive, 1 / size, 0)[:, None] * self.inverse


def ldl(matrix: Float[Array, "d d"], residue: float = 4) -> LDL:
    """Factor a semidefinite matrix, in order. A pivot within `residue` ulps of its diagonal entry becomes zero."""
    floor = residue * jnp.finfo(matrix.dtype).eps * lax.stop_gradient(diagonal(matrix))
    position, eye = jnp.arange(len(matrix), dtype=jnp.int32), jnp.eye(len(matrix), dtype=matrix.dtype)

    def turn(k: Any, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        a, lower, inverse, pivots = carry
        row = at(a, k, 0)[0]
        pivot = at(row, k, 0)
        usable = pivot > at(floor, k, 0)
        factor = jnp.where(usable & (position > k), row * (1 / jnp.where(usable, pivot, 1)), 0)[:, None]
        lower = jnp.where((position == k)[None], lower + factor, lower)
        pivots = jnp.where(position == k, patch(~usable, 0.0, pivot), pivots)
        return a - factor * row[None], lower, inverse - factor * at(inverse, k, 0), pivots

    eye += jnp.zeros_like(matrix)  # so that inside shard_map it varies as the matrix does
    return LDL(*for_each(len(matrix), turn, (matrix, eye, eye, jnp.zeros_like(floor)))[1:])


def general_inverse(matrix: Float[Array, "d d"]) -> tuple[Float[Array, "d d"], Float[Array, ""]]:
    """The inverse and log |det|, by Gauss-Jordan elimination with row pivoting. A singular matrix has a finite one."""
    dim = len(matrix)

    def turn(carry: tuple[Array, Array], k: Array) -> tuple[tuple, tuple]:
        a, used = carry
        column = lax.dynamic_index_in_dim(a, k, 1, False)
        chosen = jnp.arange(dim) == jnp.where(used, -1, jnp.abs(column)).argmax()
        found = jnp.where(chosen, column, 0).sum()
        pivot = jnp.where(found == 0, 1, found)
        row, log = jnp.where(chosen[:, None], a, 0).sum(0) / pivot, jnp.log(jnp.abs(pivot))
        a = jnp.where(chosen[:, None], row[None], a - column[:, None] * row[None])
        return (a, used | chosen), (chosen, jnp.where(found == 0, -jnp.inf, log))

    start = jnp.concatenate([matrix, jnp.eye(dim, dtype=matrix.dtype)], 1), jnp.zeros_like(matrix[0], bool)
    (a, _), (order, logs) = lax.scan(turn, start, jnp.arange(dim))
    return jnp.where(order[:, :, None], a[None, :, dim:], 0).sum(1), logs.sum()
