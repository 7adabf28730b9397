"""Schedules that invert a batch of symmetric positive definite matrices.

Small matrices go through symmetric Gauss-Jordan elimination, elementwise across the batch. With D a diagonal
of powers of two just above A's, pivot k is the rank-one update

    A ← A − wwᵀ,  w = (A[k] − D[k]) / √A[k, k],

and after the last one A holds 2D − D A⁻¹ D. The pivots are Cholesky's. A right-hand side b rides along as a
border, which ends as D A⁻¹b, with −bᵀA⁻¹b in the corner. A pivot that is not positive spreads NaN.

Arrays here are (outer, row, column, inner), with the batch on either the outer or the inner axis.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array

from .elementwise import SHORT, fold

_UNROLLED_DIM = {"cpu": 4, "accelerator": SHORT}
_TILED_DIM = 64
_TILE_BYTES = 2**16
_LANES = 8

Eliminate = Callable[[Array, Array], tuple[Array, Array]]


def asymmetry_tolerance(dtype: jnp.dtype) -> float:
    """How far a matrix scaled to a unit diagonal may be from its transpose by rounding alone."""
    return 1e-6 if dtype == jnp.float64 else 5e-4


def _power_of_two_above(x: Array) -> Array:
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{info.bits}"))
    return 2 * lax.bitcast_convert_type(bits >> info.nmant << info.nmant, x.dtype)


def _diagonal(a: Array) -> Array:
    outer, size, _, inner = a.shape
    return lax.slice_in_dim(a.reshape(outer, size * size, inner), 0, None, size + 1, axis=1)


def _pivot(row: Array, scale: Array, k: int | Array) -> tuple[Array, Array]:
    """The vector w and the log of the pivot, from row k."""
    at = partial(lax.dynamic_index_in_dim, index=k, axis=1, allow_negative_indices=False)
    unit = (jnp.arange(row.shape[1]) == k).astype(row.dtype)[None, :, None]
    return (row - unit * at(scale)) * lax.rsqrt(at(row)), jnp.log(at(row))[:, 0]


def _unrolled(a: Array, scale: Array) -> tuple[Array, Array]:
    """Each row is brought up to date only when it is needed, so the matrices are written once."""
    done, logs = [], []
    for k in range(scale.shape[1]):
        row = a[:, k]
        for w in done:
            row = row - w * w[:, k, None]
        w, log = _pivot(row, scale, k)
        done.append(w)
        logs.append(log)
    for w in done:
        a = a - w[:, :, None] * w[:, None]
    return a, sum(logs[1:], logs[0])


def _looped(a: Array, scale: Array) -> tuple[Array, Array]:
    """One loop body for any size. Carrying w to the next turn lets XLA update in place, vectorised."""
    dim = scale.shape[1]

    def turn(k: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, w, logdet = carry
        a = a - w[:, :, None] * w[:, None]
        last = jnp.minimum(k, dim - 1)
        w, log = _pivot(lax.dynamic_index_in_dim(a, last, 1, False, allow_negative_indices=False), scale, last)
        return a, w, jnp.where(k < dim, logdet + log, logdet)

    a, _, logdet = lax.fori_loop(0, dim + 1, turn, (a, jnp.zeros_like(a[:, 0]), jnp.zeros_like(a[:, 0, 0])))
    return a, logdet


def _cholesky(a: Array, scale: Array) -> tuple[Array, Array]:
    """All pivots as one block, by LAPACK or cuSOLVER."""
    dim, a = scale.shape[1], a[..., 0]
    factor = lax.linalg.cholesky(a[:, :dim, :dim], symmetrize_input=False)
    w = solve_triangular(factor, a[:, :dim] - scale * jnp.eye(dim, a.shape[1], dtype=a.dtype)[None], lower=True)
    a = a - jnp.matmul(w.mT, w, precision=lax.Precision.HIGHEST)
    return a[..., None], 2 * jnp.log(_diagonal(factor[..., None])).sum(1)


def _invert(eliminate: Eliminate, a: Array, keep: Array, *vector: Array) -> list[Array]:
    """Mask, check, eliminate and unscale. See `invert` for the results."""
    dim, dtype = a.shape[1], a.dtype
    eye = jnp.eye(dim, dtype=dtype)[None, :, :, None]
    # Masking by multiplication lets a NaN in a left-out row still count as an error.
    a = a * (keep[:, :, None] * keep[:, None]) + eye * (1 - keep[:, None])
    entries = _diagonal(a)
    scale = _power_of_two_above(entries)
    unscale = keep / scale
    skew = 0.5 * (a - a.swapaxes(1, 2))
    asymmetry = fold(jnp.add, fold(jnp.add, (skew * unscale[:, :, None]) * (skew * unscale[:, None]), 1), 1)
    a = a - skew
    for b in vector:
        corner = jnp.pad(b, ((0, 0), (0, 1), (0, 0)))
        a = jnp.concatenate([jnp.concatenate([a, b[:, :, None]], 2), corner[:, None]], 1)
    a, logdet = eliminate(a, scale)
    inverse_entries = (2 * scale - _diagonal(a)[:, :dim]) * unscale * unscale
    condition = fold(jnp.add, entries * inverse_entries, 1)
    condition = jnp.where(jnp.isfinite(condition + logdet), condition, jnp.inf)
    condition = jnp.where(asymmetry > (asymmetry_tolerance(dtype) / 2) ** 2, -jnp.inf, condition)
    good = jnp.isfinite(condition)
    inverse = (2 * eye * scale[:, None] - a[:, :dim, :dim]) * unscale[:, :, None] * unscale[:, None]
    results = [jnp.where(good[:, None, None], inverse, 0), jnp.where(good, logdet, 0), condition]
    if vector:
        results += [jnp.where(good[:, None], a[:, dim, :dim] * unscale, 0), jnp.where(good, -a[:, dim, dim], 0)]
    return results


def _batch_outer(eliminate: Eliminate, *operands: Array) -> list[Array]:
    return [x[..., 0] for x in _invert(eliminate, *(x[..., None] for x in operands))]


def _batch_inner(eliminate: Eliminate, *operands: Array) -> list[Array]:
    return [jnp.moveaxis(x[0], -1, 0) for x in _invert(eliminate, *(jnp.moveaxis(x, 0, -1)[None] for x in operands))]


def _in_tiles(kernel: Callable[..., list[Array]], size: int, *operands: Array) -> list[Array]:
    """Apply a kernel to `size` members at a time. The last tile overlaps its neighbour, so none is padded."""
    count = len(operands[0])
    if count <= size:
        return kernel(*operands)

    def tile(k: Array, results: list[Array]) -> list[Array]:
        start = jnp.minimum(k * size, count - size)
        parts = kernel(*(lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False) for x in operands))
        put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0, allow_negative_indices=False)
        return [put(result, part) for result, part in zip(results, parts, strict=True)]

    return lax.fori_loop(0, -(-count // size), tile, [jnp.zeros_like(x) for x in shapes(*operands)])


def shapes(a: Array, keep: Array, *vector: Array) -> list[Array]:
    """Arrays with the types of the results."""
    scalar = a.sum((-2, -1)) + keep.sum(-1) + sum(b.sum(-1) for b in vector)
    return [a + scalar[..., None, None], scalar, scalar] + [keep + scalar[..., None], scalar] * len(vector)


def schedule(*operands: Array, platform: str, devices: int) -> list[Array]:
    """Choose how to run, by platform, matrix size and batch size."""
    *batch, dim, _ = operands[0].shape
    count = math.prod(batch)
    if dim <= _UNROLLED_DIM[platform]:
        run = partial(_batch_outer, _unrolled)
    elif platform != "cpu" or devices > 1:  # a loop over the batch would serialise a GPU, or gather shards
        run = partial(_batch_outer, _looped if dim <= SHORT else _cholesky)
    elif dim <= SHORT or (dim <= _TILED_DIM and count >= _LANES):
        # An odd number of vectors in a tile keeps the rows of a transposed tile in different cache sets.
        vectors = max(_TILE_BYTES // (dim * dim * _LANES * operands[0].dtype.itemsize), 2) | 1
        run = partial(_in_tiles, partial(_batch_inner, _looped), vectors * _LANES)
    else:
        # One at a time: two batched LAPACK calls at once can each wait for ever on XLA's thread pool.
        run = partial(_in_tiles, partial(_batch_outer, _cholesky), 1)
    results = run(*(x.reshape(count, *x.shape[len(batch) :]) for x in operands))
    return [x.reshape((*batch, *x.shape[1:])) for x in results]
