"""Inverse, solve and log-determinant from one factorisation, with closed-form derivatives of any order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from . import elimination
from .elementwise import diagonal, fold, symmetrise
from .primitive import batched_primitive, broadcast_batch
from .products import dot, matmul, matvec
from .sums import pairwise_sum


class Inverse(NamedTuple):
    """What `invert` learns about A and b. Where `condition` is not finite, all the rest is zero."""

    matrix: Float[Array, "*batch d d"]
    logdet: Float[Array, "*batch"]
    # trace(A⁻¹) after scaling A to a unit diagonal; +inf if A is not positive definite, −inf if asymmetric.
    condition: Float[Array, "*batch"]
    solution: Float[Array, "*batch d"]  # A⁻¹b
    quadratic: Float[Array, "*batch"]  # bᵀA⁻¹b


_eliminate = batched_primitive("invert", elimination.schedule, elimination.shapes)


def invert(
    matrix: Float[Array, "*#batch d d"],
    vector: Float[Array, "*#batch d"] | None = None,
    keep: Bool[Array, "*#batch d"] | None = None,
) -> Inverse:
    """Invert the symmetric part of `matrix`, and solve for `vector` if there is one.

    With `keep`, only those rows and columns are inverted, and the rest of the result is zero.
    """
    vectors = () if vector is None else (vector,)
    kept = jnp.ones(matrix.shape[-1], matrix.dtype) if keep is None else keep.astype(matrix.dtype)
    batch = jnp.broadcast_shapes(matrix.shape[:-2], *(x.shape[:-1] for x in (kept, *vectors)))
    kept, *vectors = (broadcast_batch(x, batch, 1) for x in (kept, *vectors))
    inverse, logdet, condition, *solved = _invert(broadcast_batch(matrix, batch, 2), kept, *vectors)
    return Inverse(inverse, logdet, condition, *(solved or (jnp.zeros_like(kept), jnp.zeros_like(logdet))))


@jax.custom_jvp
def _invert(matrix: Array, keep: Array, *vector: Array) -> list[Array]:
    if matrix.shape[-1] > 1:
        return _eliminate.bind(matrix, keep, *vector)
    entry = matrix[..., 0, 0] * keep[..., 0] + (1 - keep[..., 0])
    good = (entry >= jnp.finfo(entry.dtype).tiny) & (entry < jnp.inf)
    inverse = jnp.where(good, keep[..., 0] / entry, 0)
    results = [inverse[..., None, None], jnp.log(jnp.where(good, entry, 1)), jnp.where(good, keep[..., 0], jnp.inf)]
    for b in vector:
        results += [inverse[..., None] * b, inverse * b[..., 0] * b[..., 0]]
    return results


def _invert_jvp(primals: tuple, tangents: tuple) -> tuple[list[Array], list[Array]]:
    results = inverse, _, condition, *solved = _invert(*primals)
    d_matrix, _, *d_vector = (jnp.zeros(t.shape, t.dtype) if type(t) is SymbolicZero else t for t in tangents)
    d_logdet = pairwise_sum(pairwise_sum(inverse * d_matrix, -2), -1)
    d_inverse = -symmetrise(matmul(inverse, matmul(d_matrix, inverse)))
    d_results = [d_inverse, d_logdet, jnp.zeros_like(condition)]
    if solved:
        x, moved = solved[0], matvec(symmetrise(d_matrix), solved[0])
        d_results += [matvec(inverse, d_vector[0] - moved), dot(x, 2 * d_vector[0] - moved)]
    return results, d_results


_invert.defjvp(_invert_jvp, symbolic_zeros=True)


def asymmetric(matrix: Float[Array, "*batch d d"]) -> Bool[Array, "*batch"]:
    """Whether a matrix, which need not be definite, is further from symmetric than rounding explains."""
    root = jnp.sqrt(jnp.maximum(jnp.abs(diagonal(matrix)), 0))
    size = root[..., None] * root[..., None, :] + jnp.abs(matrix)
    excess = jnp.abs(matrix - matrix.mT) > elimination.asymmetry_tolerance(matrix.dtype) * size
    return fold(jnp.logical_or, fold(jnp.logical_or, excess))
