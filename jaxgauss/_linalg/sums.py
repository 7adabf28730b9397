"""Sums whose rounding error does not grow with the number of terms."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .elementwise import SHORT

_TERMS_PER_SLOT = 16


def two_sum(a: Float[Array, "..."], b: Float[Array, "..."]) -> tuple[Array, Array]:
    """a + b, and exactly what rounding took from it (Knuth). The derivative is all in the sum."""
    total = a + b
    from_b = total - a
    return total, lax.stop_gradient((a - (total - from_b)) + (b - from_b))


def _tree(terms: list[Array]) -> Array:
    half = len(terms) // 2
    return _tree(terms[:half]) + _tree(terms[half:]) if half else terms[0]


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def pairwise_sum(x: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """Sum along an axis as a balanced tree; XLA promises no order for its own reductions."""
    axis %= x.ndim
    if x.shape[axis] == 0:
        return x.sum(axis)
    while True:
        length = x.shape[axis]
        parts = min(length, SHORT)
        size = -(-length // parts)
        x = jnp.pad(x, [(0, parts * size - length if i == axis else 0) for i in range(x.ndim)])
        x = _tree([lax.slice_in_dim(x, k * size, (k + 1) * size, axis=axis) for k in range(parts)])
        if size == 1:
            return x.squeeze(axis)


@pairwise_sum.defjvp
def _pairwise_sum_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return pairwise_sum(primals[0], axis), tangents[0].sum(axis)  # transposes to a plain broadcast


def _scramble(count: int) -> Array:
    """A fixed hash of 0, 1, ..., so that no pattern in the ids can crowd one slot."""
    bits = jnp.arange(count, dtype=jnp.uint32)
    for _ in range(2):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x9E3779B1)
    return (bits >> 1 ^ bits >> 16).astype(jnp.int32)


def segment_sum(ids: Int[Array, " n"], groups: int) -> Callable[[Array], Array]:
    """Plan sums over the first axis within groups, as a tree and with no sort. `ids` lie in [0, groups).

    Each level deals a group's terms into one slot for about every 16, so no running sum is long, however
    uneven the groups. A level has at most n/16 + groups slots.
    """
    levels, owner, terms = [], ids, len(ids)
    counts = jnp.zeros(groups, jnp.int32).at[ids].add(1)
    while terms > 2 * _TERMS_PER_SLOT:
        terms = -(-terms // _TERMS_PER_SLOT)
        counts = -(-counts // _TERMS_PER_SLOT)
        first, size = jnp.cumsum(counts, dtype=jnp.int32) - counts, min(len(ids), terms + groups)
        slot = first[owner] + lax.rem(_scramble(len(owner)), jnp.maximum(counts, 1)[owner])
        levels.append((slot, size))
        owner = jnp.zeros(size, ids.dtype).at[slot].max(owner)  # unused slots add zeros to group 0
    levels.append((owner, groups))

    def total(x: Array) -> Array:
        tree = lax.stop_gradient(x)
        for slot, size in levels:
            tree = jax.ops.segment_sum(tree, slot, size)
        return _with_derivative_of_sum(tree, x, ids)

    return total


@jax.custom_jvp
def _with_derivative_of_sum(total: Array, x: Array, ids: Array) -> Array:
    return total


@_with_derivative_of_sum.defjvp
def _segment_sum_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    total, _, ids = primals
    return _with_derivative_of_sum(*primals), jax.ops.segment_sum(tangents[1], ids, len(total))
