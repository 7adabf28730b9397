"""Derivatives of a solution, by the implicit function theorem and not through the search that found it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .. import _kernels as la


@jax.custom_jvp
def with_implicit_derivative[T](equation: Any, x: T) -> T:
    """`x`, with the derivatives of a root of `equation.residual`, to any order.

    `equation` is a pytree of all that the root depends on. `equation.solve(x, b)` is J⁻¹b, for J the Jacobian of the
    residual at x.
    """
    return x


@partial(with_implicit_derivative.defjvp, symbolic_zeros=True)
def _jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    equation, x = primals[0], with_implicit_derivative(*primals)
    _, change = la.jvp_of_moving(lambda equation: equation.residual(x), (equation,), tangents[:1])
    return x, jax.tree.map(jnp.negative, equation.solve(x, change))
