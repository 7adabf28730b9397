"""An affine map in extended precision, for when its terms are much larger than their sum."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .elementwise import SHORT, leading_bits
from .primitive import broadcast_batch
from .products import matvec
from .sums import two_sum


@jax.custom_jvp
def precise_affine(
    matrix: Float[Array, "*#batch m d"], x: Float[Array, "*batch d"], offset: Float[Array, "*batch m"]
) -> tuple[Array, Array]:
    """matrix x + offset, as a float and the rest. The derivative is all in the first.

    Products of the factors' leading halves are exact, and are summed without loss; the other products are so
    small that their rounding does not matter.
    """
    half = (jnp.finfo(x.dtype).nmant - 1) // 2

    def add_column(k: int | Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        a = broadcast_batch(lax.dynamic_index_in_dim(matrix, k, -1, False), x.shape[:-1], 1)
        b = lax.dynamic_index_in_dim(x, k, -1)
        a_high, b_high = leading_bits(a, half), leading_bits(b, half)
        total, lost = two_sum(sums[0], a_high * b_high)
        return total, sums[1] + (lost + (a_high * (b - b_high) + (a - a_high) * b))

    sums = add_column(0, (offset, jnp.zeros_like(offset)))
    if x.shape[-1] > SHORT:
        return two_sum(*lax.fori_loop(1, x.shape[-1], add_column, sums))
    for k in range(1, x.shape[-1]):
        sums = add_column(k, sums)
    return two_sum(*sums)


@precise_affine.defjvp
def _precise_affine_jvp(primals: tuple, tangents: tuple) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (matrix, x, _), (d_matrix, dx, d_offset) = primals, tangents
    value, rest = precise_affine(*primals)
    return (value, rest), (matvec(d_matrix, x) + matvec(matrix, dx) + d_offset, jnp.zeros_like(rest))
