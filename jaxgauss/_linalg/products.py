"""Matrix products at full precision, fast across a batch of small operands."""

import operator
from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array, Float

from .elementwise import SHORT
from .primitive import batched_primitive, broadcast_batch
from .sums import pairwise_sum

_ROWS_PER_BLOCK = 32


def _schedule(a: Array, b: Array, **_: object) -> list[Array]:
    inner = a.shape[-1]
    if not 0 < inner <= SHORT:
        return [jnp.matmul(a, b, precision=lax.Precision.HIGHEST)]
    # A batched dot pays a fixed price for each matrix; a sum of outer products is one elementwise kernel.
    terms = (
        lax.slice_in_dim(a, k, k + 1, axis=-1) * lax.slice_in_dim(b, k, k + 1, axis=-2) for k in range(inner)
    )
    return [reduce(operator.add, terms)]


# A primitive, because differentiating the written-out sum would transpose it into slow pads and reductions.
_matmul = batched_primitive(
    "matmul", _schedule, lambda a, b: [a.sum(-1)[..., None] * b.sum(-2)[..., None, :]]
)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    (a, b), (da, db) = primals, tangents
    terms = [matmul(x, y) for x, y in ((da, b), (a, db)) if ad.Zero not in (type(x), type(y))]
    return [matmul(a, b)], [reduce(operator.add, terms)]


def _transpose(cotangents: Sequence[Array], a: Array, b: Array) -> tuple[Array | None, Array | None]:
    (cotangent,) = cotangents
    if type(cotangent) is ad.Zero:
        return None, None
    return (matmul(cotangent, b.mT), None) if ad.is_undefined_primal(a) else (None, matmul(a.mT, cotangent))


ad.primitive_jvps[_matmul] = _jvp
ad.primitive_transposes[_matmul] = _transpose


def matmul(a: Float[Array, "*#batch m k"], b: Float[Array, "*#batch k n"]) -> Float[Array, "*batch m n"]:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if max(a.shape[-2:] + b.shape[-1:]) > SHORT and a.shape[:-2] != b.shape[:-2]:
        # One large matrix shared by many members must not be copied for each of them.
        return jnp.einsum("...mk,...kn->...mn", a, b, precision=lax.Precision.HIGHEST)
    a, b = broadcast_batch(a, batch, 2), broadcast_batch(b, batch, 2)
    return a * b if a.shape[-2:] == b.shape[-2:] == (1, 1) else _matmul.bind(a, b)[0]


def matvec(
    matrix: Float[Array, "*#batch m k"], vector: Float[Array, "*#batch k"]
) -> Float[Array, "*batch m"]:
    return matmul(matrix, vector[..., None])[..., 0]


def dot(a: Float[Array, "*#batch k"], b: Float[Array, "*#batch k"]) -> Float[Array, "*batch"]:
    return matvec(a[..., None, :], b)[..., 0]


def gram(a: Float[Array, "*#batch k m"], b: Float[Array, "*#batch k n"]) -> Float[Array, "*batch m n"]:
    """aᵀb, summed pairwise over blocks of rows so that rounding does not grow with their number."""
    rows, size = a.shape[-2], max(_ROWS_PER_BLOCK, min(a.shape[-1], b.shape[-1]))
    if rows <= size:
        return matmul(a.mT, b)

    def blocks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -rows % size), (0, 0)])
        return padded.reshape(*x.shape[:-2], -(-rows // size), size, x.shape[-1])

    return pairwise_sum(matmul(blocks(a).mT, blocks(b)), -3)
