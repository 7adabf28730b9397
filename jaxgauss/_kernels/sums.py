"""Sums whose rounding error does not grow with the number of terms."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array, Int

from .elementwise import SHORT, fold

_BRANCHES = 8
_TERMS_PER_SLOT = 16


def _short_reduction(xs: list[Array], axis: int, summed: int) -> list[Array]:
    """Sums of the first `summed` arrays and maxima of the rest, in one reduction that XLA fuses with their makers."""
    ops = [jnp.add] * summed + [jnp.maximum] * (len(xs) - summed)
    if len(xs) == 1 and xs[0].shape[axis]:  # alone, it would go to a library routine that is slow here
        return [fold(ops[0], xs[0], axis)]
    # Opaque zeros stop XLA from evaluating a sum of constants, slowly, as it compiles.
    zeros = lax.optimization_barrier([jnp.zeros((), x.dtype) for x in xs])
    return list(lax.reduce(xs, zeros, lambda a, b: [op(*x) for op, *x in zip(ops, a, b, strict=True)], (axis,)))


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _by_tree(xs: list[Array], axis: int, summed: int) -> list[Array]:
    """The same for arrays of one shape and any length, as a tree of short reductions."""
    while (length := xs[0].shape[axis]) > SHORT:
        size = -(-length // _BRANCHES)
        padding = [(0, size * _BRANCHES - length if i == axis else 0) for i in range(xs[0].ndim)]
        shape = (*xs[0].shape[:axis], _BRANCHES, size, *xs[0].shape[axis + 1 :])
        # The barrier keeps XLA from merging the levels back into one running sum.
        xs = lax.optimization_barrier(_short_reduction([jnp.pad(x, padding).reshape(shape) for x in xs], axis, summed))
    return [x.squeeze(axis) for x in xs] if length == 1 else _short_reduction(xs, axis, summed)


@partial(_by_tree.defjvp, symbolic_zeros=True)
def _by_tree_jvp(axis: int, summed: int, primals: tuple, tangents: tuple) -> tuple[list[Array], list[Any]]:
    # A plain sum transposes to a broadcast.
    results = _by_tree(primals[0], axis, summed)
    return results, [
        t.sum(axis) if i < summed and not isinstance(t, SymbolicZero) else zero_from_primal(x, symbolic_zeros=True)
        for i, (t, x) in enumerate(zip(tangents[0], results, strict=True))
    ]


def pairwise_sum(x: Array, axis: int) -> Array:
    """The sum along an axis, as a tree of short sums."""
    return _by_tree([x], axis % x.ndim, 1)[0]


def sums_and_maxima[Terms, Others](summed: Terms, largest: Others, axis: int) -> tuple[Terms, Others]:
    """Pairwise sums of one pytree's leaves, and maxima of another's, which are not negative and have no gradient.

    The axis may be sharded. Each device then reduces its own part, and one more reduction ends it.
    """
    leaves, structure = jax.tree.flatten((summed, lax.stop_gradient(largest)))
    count, parts = len(jax.tree.leaves(summed)), math.gcd(leaves[0].shape[axis], jax.device_count())
    results = {}
    for shape in dict.fromkeys(x.shape for x in leaves):
        alike = {i: x for i, x in enumerate(leaves) if x.shape == shape}
        split = (*shape[:axis], parts, shape[axis] // parts, *shape[axis + 1 :])
        found = _by_tree([x.reshape(split) for x in alike.values()], axis + 1, sum(i < count for i in alike))
        results |= {i: x.sum(axis) if i < count else x.max(axis) for i, x in zip(alike, found, strict=True)}
    return structure.unflatten([results[i] for i in range(len(leaves))])


def _scramble(count: int) -> Array:
    """A fixed hash of 0, 1, ..., so that no pattern in the ids can crowd one slot."""
    bits = jnp.arange(count, dtype=jnp.uint32)
    for _ in range(2):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x9E3779B1)
    return (bits >> 1 ^ bits >> 16).astype(jnp.int32)


def segment_sum(
    ids: Int[Array, " n"], groups: int, longest: int | None = None
) -> tuple[Callable[[Array], Array], Int[Array, " groups"]]:
    """Plan sums over the first axis within groups, with no sort. `ids` lie in [0, groups).

    While the `longest` group, or else the average one, is long, a level deals each group's terms into one slot for
    about every 16, so that the sum is a tree. The second result is about how many additions a term of each group goes
    through.
    """
    levels, owner, terms = [], ids, len(ids)
    counts = jnp.zeros(groups, jnp.int32).at[ids].add(1)
    while (longest or len(ids) / groups) > 2 * _TERMS_PER_SLOT ** (1 + len(levels)):
        terms = -(-terms // _TERMS_PER_SLOT)
        counts = -(-counts // _TERMS_PER_SLOT)
        first, size = jnp.cumsum(counts, dtype=jnp.int32) - counts, min(len(ids), terms + groups)
        slot = first[owner] + lax.rem(_scramble(len(owner)), jnp.maximum(counts, 1)[owner])
        levels.append((slot, size))
        owner = jnp.zeros(size, ids.dtype).at[slot].max(owner)  # unused slots add zeros to group 0
    levels.append((owner, groups))

    slots, sizes = zip(*levels, strict=True)
    return lambda x: _sum_by_levels(sizes, x, slots, ids), counts + _TERMS_PER_SLOT * (len(levels) - 1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_by_levels(sizes: tuple[int, ...], x: Array, slots: tuple[Array, ...], ids: Array) -> Array:
    for slot, size in zip(slots, sizes, strict=True):
        x = jax.ops.segment_sum(x, slot, size)
    return x


@_sum_by_levels.defjvp
def _sum_by_levels_jvp(sizes: tuple[int, ...], primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # One level transposes to one gather.
    return _sum_by_levels(sizes, *primals), jax.ops.segment_sum(tangents[0], primals[2], sizes[-1])
