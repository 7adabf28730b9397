"""The mean of a linear model, evaluated with about half as many digits again as its dtype holds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import _linalg as la
from .construct import finite
from .refusal import worst


class Affine(NamedTuple):
    """x ↦ matrix (x − about) + offset."""

    matrix: Float[Array, "*batch m d"]
    offset: Float[Array, "*batch m"]
    about: Float[Array, "*batch d"]

    def broadcast(self, batch_shape: tuple[int, ...]) -> "Affine":
        return Affine(*(la.broadcast_batch(x, batch_shape, rank) for x, rank in zip(self, (2, 1, 1), strict=True)))


class PreciseAffine(NamedTuple):
    """An affine map, and what the cast to its dtype took from each part."""

    parts: Affine
    lost: Affine

    def usable(self, dtype: Any) -> tuple["PreciseAffine", Array]:
        """The map in `dtype` with finite stand-ins, and its faults."""
        cast = jax.tree.map(lambda x: x.astype(dtype), self.parts)
        matrix, offset, about = finite(cast.matrix, 2), finite(cast.offset), finite(cast.about)
        lost = self.lost
        if jnp.dtype(dtype).itemsize < self.parts.matrix.dtype.itemsize:
            lost = jax.tree.map(
                lambda wide, x: jnp.nan_to_num(wide - x.astype(wide.dtype), False, 0, 0, 0), self.parts, cast
            )
        lost = lax.stop_gradient(jax.tree.map(lambda x: x.astype(dtype), lost))
        return PreciseAffine(Affine(matrix[0], offset[0], about[0]), lost), worst(matrix[1], offset[1], about[1])

    def at(self, x: Float[Array, "*batch d"]) -> tuple[Array, Array]:
        """The value at `x`, which has the whole batch shape, as a float and the small rest of it."""
        batch = x.shape[:-1]
        (_, offset, about), (_, offset_lost, about_lost) = self.parts.broadcast(batch), self.lost.broadcast(batch)
        step, step_lost = la.two_sum(x, -about)
        value, rest = la.precise_affine(self.parts.matrix, step, offset)
        small = la.matvec(self.parts.matrix, step_lost - about_lost) + la.matvec(self.lost.matrix, step)
        return value, lax.stop_gradient(rest) + small + offset_lost
