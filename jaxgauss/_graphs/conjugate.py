"""The joint's linear equations by conjugate gradients, which need no fill."""

import math
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _kernels as la
from .sparse import Blocks, by_dimension, joined, times
from .structure import Structure

Columns = Float[Array, "N k"]


class Equations(eqx.Module):
    """Λx = gradient, as an implicit equation. The variables' rough covariances are the preconditioner."""

    blocks: Blocks
    gradient: Float[Array, " N"]
    covs: dict[int, Array]
    max_steps: Array
    structure: Structure = eqx.field(static=True)

    def iterate(self, b: Columns, tolerance: float) -> tuple[Columns, Bool[Array, ""]]:
        """Λ⁻¹b, which is NaN if Λ shows negative curvature, and whether it converged. No step makes it worse."""
        blocks, covs = lax.stop_gradient((self.blocks, self.covs))
        unit = jnp.abs(b).max(0, keepdims=True)
        unit = jnp.where(unit == 0, 1, unit)

        def inner(x: Columns, y: Columns) -> Array:
            return (x * y).sum(0, keepdims=True)

        def precondition(x: Columns) -> Columns:
            return joined(self.structure, jax.tree.map(la.matmul, covs, by_dimension(self.structure, x)))

        def step(carry: tuple) -> tuple:
            steps, x, rest, direction, size = carry
            image, live = times(self.structure, blocks, direction), size > goal
            curvature = inner(direction, image)
            length = jnp.where(live, jnp.where(curvature > 0, size / curvature, jnp.nan), 0)
            x, rest = x + length * direction, rest - length * image
            eased = precondition(rest)
            new = inner(rest, eased)
            return steps + 1, x, rest, eased + jnp.where(live, new / size, 0) * direction, new

        first = precondition(b / unit)
        size = inner(b / unit, first)
        goal, start = tolerance**2 * size, (jnp.int32(0), 0 * first, b / unit, first, size)
        _, x, _, _, size = lax.while_loop(lambda c: (c[0] < self.max_steps) & (c[-1] > goal).any(), step, start)
        return (x + 0 * size) * unit, ~(size > goal).any()

    def roughly(self, b: Columns) -> tuple[Columns, Bool[Array, ""]]:
        """To a tolerance that still notices one weak direction among all."""
        return self.iterate(b, 0.01 / math.sqrt(len(b)))

    def residual(self, x: Array) -> Array:
        return times(self.structure, self.blocks, x[:, None])[:, 0] - self.gradient

    def solve(self, _: Array, b: Array) -> Array:
        def solve(_: object, b: Columns) -> Columns:
            x, converged = self.iterate(b, float(jnp.finfo(b.dtype).eps) ** 0.75)
            return jnp.where(converged, x, jnp.nan)

        apply = partial(times, self.structure, self.blocks)
        return lax.custom_linear_solve(apply, b[:, None], solve, symmetric=True)[:, 0]
