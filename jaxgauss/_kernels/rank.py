"""Symmetric elimination that tells which pivots are real, and which are only a residue of rounding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .elementwise import fold

_UNROLLED = 6


def for_each[T](count: int, turn: Callable[[Any, T], T], carry: T) -> T:
    """`lax.fori_loop` from zero. A short one is unrolled, so that it can be written out entry by entry."""
    if count > _UNROLLED:
        return lax.fori_loop(jnp.int32(0), jnp.int32(count), turn, carry)
    for k in range(count):
        carry = turn(k, carry)
    return carry


def at(x: Array, k: Any, axis: int) -> Array:
    """Entry `k` of a loop's index along an axis, which stays with length 1."""
    if isinstance(k, int):
        return lax.slice_in_dim(x, k, k + 1, axis=axis % x.ndim)
    return lax.dynamic_index_in_dim(x, k, axis % x.ndim, allow_negative_indices=False)


class Rank(NamedTuple):
    """None of it has a gradient."""

    kept: Bool[Array, "*batch d"]  # the coordinates that were eliminated
    remainder: Float[Array, "*batch d d"]  # the Schur complement on the others, and zero beside the kept ones
    flat: Bool[Array, "*batch"]  # whether the remainder vanishes in the rows that were tried, as if semidefinite
    added: Float[Array, "*batch d"]  # to the diagonal, by `boosts`


def reveal_rank(
    matrix: Float[Array, "*batch d d"],
    noise: Float[Array, "*batch d"],
    count: int | None = None,
    boosts: Float[Array, "*batch d"] | None = None,
    slack: float = 1,
) -> Rank:
    """Eliminate, in order, each of the first `count` coordinates whose pivot is clear of the noise.

    Entry (i, j) is taken to be uncertain by √(noise[i] noise[j]). With `boosts`, a pivot that is not clear is raised
    by its boost, and by twice its size if it is negative, and is then eliminated too. The remainder counts as flat
    within `slack` times the noise.
    """
    matrix, noise, boosts = lax.stop_gradient((matrix, noise, boosts))
    position = lax.broadcasted_iota(jnp.int32, noise.shape, noise.ndim - 1)
    count = matrix.shape[-1] if count is None else count

    def noise_of(rows: Array) -> Array:
        return fold(jnp.add, rows * rows * noise[..., None, :])

    def turn(k: Any, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        a, basis, kept, added = carry  # a is the matrix in the coordinates that are the rows of basis
        row, direction = at(a, k, -2), at(basis, k, -2)
        pivot = at(row[..., 0, :], k, -1)
        clear = pivot > noise_of(direction)
        if boosts is not None:
            boost = jnp.where(clear, 0, at(boosts, k, -1) + 2 * jnp.maximum(-pivot, 0))
            pivot, clear, added = pivot + boost, jnp.ones_like(clear), jnp.where(position == k, boost, added)
        kept |= clear & (position == k)
        factor = jnp.where(kept | (position == k), 0, row[..., 0, :] * jnp.where(clear, 1 / pivot, 0))[..., None]
        return a - factor * row, basis - factor * direction, kept, added

    eye = jnp.zeros_like(matrix) + (position[..., None] == position[..., None, :]).astype(matrix.dtype)
    a, basis, kept, added = for_each(count, turn, (matrix, eye, jnp.zeros_like(noise, bool), jnp.zeros_like(noise)))
    remainder, size = jnp.where(kept[..., None] | kept[..., None, :], 0, a), jnp.sqrt(slack * noise_of(basis))
    vanishes = (jnp.abs(remainder) <= size[..., None] * size[..., None, :]) | (position >= count)[..., None]
    return Rank(kept, remainder, fold(jnp.logical_and, fold(jnp.logical_and, vanishes)), added)
