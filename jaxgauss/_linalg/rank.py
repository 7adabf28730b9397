"""Which coordinates a singular precision pins down."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .elementwise import fold


def independent(
    matrix: Float[Array, "*batch d d"], noise: Float[Array, "*batch d"], allowed: Bool[Array, "*batch d"]
) -> tuple[Bool[Array, "*batch d"], Bool[Array, "*batch"]]:
    """Eliminate, in order, each `allowed` coordinate whose pivot is clear of the noise, and say which those are.

    Entry (i, j) is taken to be uncertain by √(noise[i] noise[j]). The second result says whether the allowed
    coordinates that remain are flat: whether their rows have vanished, as they do in a semidefinite matrix.
    """
    matrix, noise = lax.stop_gradient((matrix, noise))
    position = lax.broadcasted_iota(jnp.int32, noise.shape, noise.ndim - 1)

    def row_noise(rows: Array) -> Array:
        return fold(jnp.add, rows * rows * noise[..., None, :])

    def turn(k: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, basis, kept = carry  # a is the matrix in the coordinates that are the rows of basis
        row, direction = (lax.dynamic_index_in_dim(x, k, -2) for x in (a, basis))
        pivot = lax.dynamic_index_in_dim(row[..., 0, :], k, -1)
        use = lax.dynamic_index_in_dim(allowed, k, -1) & (pivot > row_noise(direction))
        kept |= use & (position == k)
        factor = jnp.where(use & ~kept, row[..., 0, :] / pivot, 0)[..., None]
        return a - factor * row, basis - factor * direction, kept

    eye = jnp.zeros_like(matrix) + (position[..., None] == position[..., None, :]).astype(matrix.dtype)
    start = matrix, eye, jnp.zeros_like(noise, bool)
    a, basis, kept = lax.fori_loop(jnp.int32(0), jnp.int32(matrix.shape[-1]), turn, start)
    size = jnp.sqrt(row_noise(basis))
    left = (jnp.abs(a) > size[..., None] * size[..., None, :]) & (allowed & ~kept)[..., None] & ~kept[..., None, :]
    return kept, ~fold(jnp.logical_or, fold(jnp.logical_or, left))
