"""Sums whose rounding error does not grow with the number of terms."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .elementwise import SHORT, fold

Terms = TypeVar("Terms")

_BRANCHES = 8
_TERMS_PER_SLOT = 16


def two_sum(a: Float[Array, "..."], b: Float[Array, "..."]) -> tuple[Array, Array]:
    """a + b, and exactly what rounding took from it (Knuth). The derivative is all in the sum."""
    total = a + b
    from_b = total - a
    return total, lax.stop_gradient((a - (total - from_b)) + (b - from_b))


def _short_sums(terms: list[Array], axis: int) -> list[Array]:
    """One reduction for all the arrays, which XLA fuses with whatever makes them."""
    if len(terms) == 1 and terms[0].shape[axis]:  # alone, it would go to a library routine that is slow here
        return [fold(jnp.add, terms[0], axis)]
    # Opaque zeros stop XLA from evaluating a sum of constants, slowly, as it compiles.
    zeros = lax.optimization_barrier([jnp.zeros((), x.dtype) for x in terms])
    return list(lax.reduce(terms, zeros, lambda a, b: [x + y for x, y in zip(a, b, strict=True)], (axis,)))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def pairwise_sum(terms: Terms, axis: int) -> Terms:
    """Sum an array, or a tuple of arrays of one shape, along an axis, as a tree of short sums."""
    xs, structure = jax.tree.flatten(terms)
    axis %= xs[0].ndim
    while (length := xs[0].shape[axis]) > SHORT:
        size = -(-length // _BRANCHES)
        padding = [(0, size * _BRANCHES - length if i == axis else 0) for i in range(xs[0].ndim)]
        shape = (*xs[0].shape[:axis], _BRANCHES, size, *xs[0].shape[axis + 1 :])
        # The barrier keeps XLA from merging the levels back into one running sum.
        xs = lax.optimization_barrier(_short_sums([jnp.pad(x, padding).reshape(shape) for x in xs], axis))
    return structure.unflatten([x.squeeze(axis) for x in xs] if length == 1 else _short_sums(xs, axis))


@pairwise_sum.defjvp
def _pairwise_sum_jvp(axis: int, primals: tuple[Terms], tangents: tuple[Terms]) -> tuple[Terms, Terms]:
    # A plain sum transposes to a broadcast.
    return pairwise_sum(primals[0], axis), jax.tree.map(lambda x: x.sum(axis), tangents[0])


def batch_sum(terms: Terms, axis: int) -> Terms:
    """`pairwise_sum` along an axis that may be sharded. Each device sums its own part, and one reduction ends it."""
    parts = math.gcd(jax.tree.leaves(terms)[0].shape[axis], jax.device_count())
    if parts == 1:
        return pairwise_sum(terms, axis)
    split = jax.tree.map(
        lambda x: x.reshape(*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :]), terms
    )
    return jax.tree.map(lambda x: x.sum(axis), pairwise_sum(split, axis + 1))


def batch_max(x: Array, axis: int) -> Array:
    """The largest of zero and the entries along an axis that may be sharded."""
    return fold(jnp.maximum, x, axis) if x.shape[axis] and jax.device_count() == 1 else x.max(axis, initial=0)


def _scramble(count: int) -> Array:
    """A fixed hash of 0, 1, ..., so that no pattern in the ids can crowd one slot."""
    bits = jnp.arange(count, dtype=jnp.uint32)
    for _ in range(2):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x9E3779B1)
    return (bits >> 1 ^ bits >> 16).astype(jnp.int32)


def segment_sum(ids: Int[Array, " n"], groups: int) -> Callable[[Terms], Terms]:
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

    slots, sizes = zip(*levels, strict=True)
    return lambda terms: jax.tree.map(lambda x: _sum_by_levels(sizes, x, slots, ids), terms)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_by_levels(sizes: tuple[int, ...], x: Array, slots: tuple[Array, ...], ids: Array) -> Array:
    for slot, size in zip(slots, sizes, strict=True):
        x = jax.ops.segment_sum(x, slot, size)
    return x


@_sum_by_levels.defjvp
def _sum_by_levels_jvp(sizes: tuple[int, ...], primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # One level transposes to one gather.
    return _sum_by_levels(sizes, *primals), jax.ops.segment_sum(tangents[0], primals[2], sizes[-1])
