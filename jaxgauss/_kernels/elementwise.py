"""Small array helpers, written so that XLA fuses them with their neighbours."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Bool, Float

from . import entries
from .lanes import SHORT, rule


def fold(op: Callable[[Array, Array], Array], x: Array, axis: int = -1) -> Array:
    """Reduce a non-empty axis with a binary ufunc, such as `jnp.add` or `jnp.logical_and`."""
    axis %= x.ndim
    if x.shape[axis] > SHORT:
        return op.reduce(x, axis)  # pyright: ignore[reportFunctionMemberAccess]
    return reduce(op, (lax.index_in_dim(x, k, axis, keepdims=False) for k in range(x.shape[axis])))


def all_finite(*arrays: Array) -> Bool[Array, ""]:
    return reduce(jnp.logical_and, (fold(jnp.logical_and, jnp.isfinite(x).ravel()) for x in arrays))


def diagonal(matrix: Float[Array, "*batch d d"]) -> Float[Array, "*batch d"]:
    """The diagonal as a strided slice, where `jnp.diagonal` would gather."""
    dim = matrix.shape[-1]
    return lax.slice_in_dim(matrix.reshape(*matrix.shape[:-2], dim * dim), 0, None, dim + 1, axis=-1)


def diagonal_matrix(entries: Float[Array, "*batch d"]) -> Float[Array, "*batch d d"]:
    eye = jnp.eye(entries.shape[-1], dtype=entries.dtype)
    return entries[..., None] * lax.broadcast_to_rank(eye, entries.ndim + 1)


def symmetrise(matrix: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    return matrix if matrix.shape[-1] == 1 else 0.5 * (matrix + matrix.mT)


def leading_bits(x: Float[Array, "..."], count: int) -> Float[Array, "..."]:
    """`x` cut to `count` bits after its first."""
    info = jnp.finfo(x.dtype)
    bits, drop = lax.bitcast_convert_type(x, jnp.dtype(f"int{info.bits}")), info.nmant - count
    return lax.bitcast_convert_type(bits >> drop << drop, x.dtype)


@jax.custom_jvp
def patch(bad: Bool[Array, "..."], stand_in: Array | float, x: Float[Array, "..."]) -> Float[Array, "..."]:
    """`where(bad, stand_in, x)` with the derivative of `x` everywhere.

    Arithmetic on the stand-in stays finite, so a zero cotangent comes back as zero, and the NaN cotangent
    of a refused value still reaches `x`.
    """
    return jnp.where(bad, stand_in, x)


@patch.defjvp
def _patch_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    patched = patch(*primals)
    return patched, jnp.broadcast_to(tangents[2], patched.shape)


@jax.custom_jvp
def reciprocal(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """1/x, with a derivative that never forms 1/x², which overflows float32 in small units."""
    return 1 / x


@reciprocal.defjvp
def _reciprocal_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = reciprocal(*primals)
    return inverse, -(tangents[0] * inverse) * inverse


def everywhere(condition: Bool[Array, "..."], fewest: int = 0) -> Bool[Array, ""]:
    """Whether `condition` holds for all members, those of enclosing `vmap`s too.

    A `lax.cond` on it stays a branch under `vmap`, so use it only to choose a shortcut to the same answer. The other
    branch must be right for every member, as a program that is written out may always take it, and it must choose the
    same anchors, as a derivative may take the one branch while the value took the other.

    With under `fewest` members it is false, so that a shortcut which pays only for a batch is not compiled.
    """
    return _everywhere.bind(condition, fewest=fewest)


def _holds(condition: Array, fewest: int) -> Array:
    return jnp.all(condition) & (condition.size >= fewest)


_everywhere = Primitive("jaxgauss_everywhere")
_everywhere.def_impl(_holds)
_everywhere.def_abstract_eval(lambda condition, **_: jax.make_jaxpr(jnp.all)(condition).out_avals[0])
batching.primitive_batchers[_everywhere] = lambda operands, _, fewest: (everywhere(operands[0], fewest), None)
mlir.register_lowering(_everywhere, mlir.lower_fun(_holds, multiple_results=False))
rule(_everywhere.name)(lambda _, __, condition: [condition.all()])
entries.rule(_everywhere.name)(lambda graph, condition, **_: graph.shortcut(condition))


def mirrored(matrix: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """The lower triangle and its reflection, for a matrix that is symmetric but for rounding.

    When a program is written out, the upper triangle is then never computed.
    """
    return jnp.where(lax.broadcast_to_rank(jnp.tri(matrix.shape[-1], dtype=bool), matrix.ndim), matrix, matrix.mT)
