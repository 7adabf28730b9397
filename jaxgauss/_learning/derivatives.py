"""The derivatives of a minimum in all that its loss sees. They are traced only if something asks for them."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool, Float

from .. import _kernels as la
from .._core import Function, bypassed, with_implicit_derivative
from .._optimize import MOST_SURVEYED, Curvature

Vector = Float[Array, " n"]


class _Stationary(eqx.Module):
    """The gradient is zero along the rows of `basis`, in which the Hessian is near the identity.

    A basis of one axis is a diagonal one.
    """

    loss: Function
    basis: Array

    def residual(self, x: Vector) -> Vector:
        return jax.grad(self.loss)(x)

    def solve(self, x: Vector, b: Vector) -> Vector:
        """H⁻¹b by conjugate gradients. It is NaN where they fail."""
        info, times = jnp.finfo(x.dtype), jnp.multiply if self.basis.ndim == 1 else la.matvec

        def hessian(v: Vector) -> Vector:
            return times(self.basis, jax.jvp(self.residual, (x,), (times(self.basis.T, v),))[1])

        def checked(hessian: Callable[[Vector], Vector], b: Vector) -> Vector:
            size = jnp.maximum(jnp.abs(b).max(), info.tiny)
            v, _ = cg(hessian, b / size, tol=float(info.eps) ** 0.8, maxiter=10 * len(x) + 100)
            solved = jnp.abs(hessian(v) - b / size).max() <= float(info.eps) ** 0.25
            return jnp.where(b.any(), jnp.where(solved, v * size, jnp.nan), 0)

        return times(self.basis.T, lax.custom_linear_solve(hessian, times(self.basis, b), checked, symmetric=True))


@jax.custom_jvp
def _value_at(loss: Function, x: Vector, value: Array) -> Array:
    return value


@partial(_value_at.defjvp, symbolic_zeros=True)
def _value_at_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """At a minimum the loss does not change with x, to first order."""
    return _value_at(*primals), la.jvp_of_moving(lambda loss: loss(primals[1]), primals[:1], tangents[:1])[1]


def _unless(differentiable: Array | bool, bypass: Array) -> Array:
    """A zero that makes any cotangent NaN, but for the zero of a member that was dropped."""

    def spoil(_: object, b: Array) -> Array:
        return jnp.where(differentiable | (b == 0), jnp.zeros_like(b), jnp.nan)

    return lax.custom_linear_solve(lambda b: b, bypass, spoil, symmetric=True)


def differentiable(
    loss: Function, x: Vector, value: Array, curvature: Curvature, converged: Bool[Array, ""]
) -> tuple[Vector, Array, Array]:
    """The minimum and its value with their derivatives, which a failed fit has not; and a zero that has none."""
    open_ended = (curvature.flat | curvature.sinking)[:, None] | (curvature.scales == 0)[None] | curvature.bound[None]
    basis = jnp.where(open_ended, 0, curvature.modes) if len(x) <= MOST_SURVEYED else curvature.scales
    loss, bypass = bypassed(loss, (~converged).astype(x.dtype))
    x = la.held_where(~converged, with_implicit_derivative(_Stationary(loss, basis), x))
    zero = _unless(converged, bypass)
    return x + zero, _value_at(loss, x, value) + zero, _unless(False, bypass)
