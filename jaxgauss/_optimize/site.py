"""A point of a loss, and the lengths that its parameters and their dtype suggest there."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from .. import _kernels as la
from .either import namespace

Vector = Float[Any, " n"]  # of NumPy or of JAX
Scalar = Float[Any, ""]
Flag = Bool[Any, ""]

STRIDE = 3  # the most that one step may change a logarithm


class Point(NamedTuple):
    x: Vector
    value: Scalar
    gradient: Vector

    @property
    def finite(self) -> Flag:
        xp = namespace(self.x)
        return xp.isfinite(self.value) & xp.isfinite(self.gradient).all() & xp.isfinite(self.x).all()


class Space(NamedTuple):
    """What is known of each parameter."""

    start: Vector
    unitless: Bool[Any, " n"]
    logarithmic: Bool[Any, " n"]  # so its optimum may be minus infinity
    free: Bool[Any, " n"]  # false if the user's optimiser holds it fixed


class Site:
    """The point `here`, in the working precision, of parameters that the loss takes in `dtype`."""

    def __init__(self, space: Space, here: Point, dtype: np.dtype) -> None:
        self.space, self.here, self.dtype, self.xp = space, here, dtype, namespace(here.x)
        self.eps = float(jnp.finfo(dtype).eps)
        # The curvature along a probe, as a share of the loss. Less would trust an inner iteration's gradient too far.
        self.share = max(self.eps, 1e-10)

    @property
    def reach(self) -> Vector:
        """A length for each parameter, where the curvature suggests none."""
        size = abs(self.here.x)
        return self.xp.where(self.space.logarithmic | (size == 0) | (self.space.unitless & (size < 1)), 1, size)

    @property
    def size(self) -> Vector:
        """What a parameter's ulps are relative to. The start stands in where the optimum is zero."""
        return abs(self.here.x) + self.xp.where(self.space.unitless, 1, self.eps * abs(self.space.start))

    def strides(self, moves: Float[Any, "*k n"]) -> Float[Any, "*k n"]:
        """Moves as shares of the most that one step may change each parameter that has no units."""
        return moves * self.space.unitless / (STRIDE * self.reach)

    def rounded(self, x: Vector) -> Vector:
        return (x.astype(self.dtype) if self.xp is np else la.rounded(x, self.dtype)).astype(x.dtype)
