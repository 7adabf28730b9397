"""Keeping a failed member's NaN out of the gradients of the others.

Where a search fails, the user's function may have NaN derivatives, so the gradient takes a way round it. That way
passes on a refused answer's NaN, and also the zero of a member that `where` dropped.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import _kernels as la

_MOST_CUT = 4096  # entries of an array that is copied for each member, to cut its gradient for some


def bypassed[T](inputs: T, fault: Float[Array, ""]) -> tuple[T, Float[Array, ""]]:
    """The inputs with no derivative if there is a fault, and a zero whose derivative reaches all of them."""

    def zero(arrays: list[Array]) -> Array:
        return la.patch(jnp.array(True), 0.0, sum((x.sum().astype(dtype) for x in arrays), jnp.zeros((), dtype)))

    (floats, rest), dtype = eqx.partition(inputs, eqx.is_inexact_array), fault.dtype
    cut = jax.tree.map(lambda x: la.held_where(fault != 0, x) if x.size <= _MOST_CUT else x, floats)
    return eqx.combine(cut, rest), la.wide(zero, jax.tree.leaves(floats))
