"""Second derivatives of a loss, which give `fit` a scale for each parameter and its own derivative."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from .. import _kernels as la

Vector = Float[Array, " n"]
Loss = Callable[[Vector], Float[Array, ""]]

_PROBES = 16


class Survey(NamedTuple):
    value: Float[Array, ""]
    grad: Vector
    curvature: Vector  # the Hessian's diagonal


def _expand(loss: Loss, x: Vector) -> tuple[Array, Vector, Callable[[Vector], Vector]]:
    """The value, the gradient and products with the Hessian, in reverse mode alone, which `custom_vjp` allows."""
    grad, pull, value = jax.vjp(lambda x: jax.value_and_grad(loss)(x)[::-1], x, has_aux=True)
    return value, grad, lambda v: pull(v)[0]


def survey(loss: Loss, x: Vector, scale: Vector) -> Survey:
    """The loss, its gradient and its Hessian's diagonal, from at most 16 Hessian-vector products.

    Beyond 16 parameters several share a probe, with random signs and sizes `scale`, and the diagonal is an
    estimate. It is then reported as no smaller than its own noise.
    """
    value, grad, along = _expand(loss, x)
    probes = min(len(x), _PROBES)
    probe_of = jnp.arange(len(x)) % probes
    size = scale * jax.random.rademacher(jax.random.key(0), x.shape, x.dtype) if len(x) > probes else scale

    def probe(k: Array, carry: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        own = probe_of == k
        response = along(jnp.where(own, size, 0)) / size
        return jnp.where(own, response, carry[0]), jnp.where(own, carry[1], jnp.hypot(carry[1], response))

    diagonal, others = lax.fori_loop(0, probes, probe, (jnp.zeros_like(x), jnp.zeros_like(x)))
    if len(x) > probes:
        noise = others / probes**0.5
        diagonal = jnp.where(diagonal < -3 * noise, diagonal, jnp.maximum(jnp.abs(diagonal), noise))
    return Survey(value, grad, jnp.where(jnp.isfinite(diagonal), diagonal, 0))


def valleys(loss: Loss, x: Vector, scale: Vector) -> Float[Array, "3 n"]:
    """Directions that a diagonal cannot see: Newton's, and both ways along the least curvature.

    They come from the Hessian, in the units `scale`, on a Krylov space of at most 16 dimensions.
    """
    _, grad, along = _expand(loss, x)
    count = min(len(x), _PROBES)

    def normalised(v: Vector) -> Vector:
        v = v / jnp.maximum(jnp.abs(v).max(), jnp.finfo(v.dtype).tiny)
        return v / jnp.sqrt(jnp.maximum((v * v).sum(), 1))

    def extend(k: Array, carry: tuple[Array, Array, Vector]) -> tuple[Array, Array, Vector]:
        basis, images, v = carry
        v = normalised(v) + 0.01 * normalised(jax.random.normal(jax.random.key(k), x.shape, x.dtype))
        for _ in range(2):
            v = normalised(v - la.matvec(basis.T, la.matvec(basis, v)))
        image = scale * along(scale * v)
        return basis.at[k].set(v), images.at[k].set(image), image

    empty = jnp.zeros((count, len(x)), x.dtype)
    basis, images, _ = lax.fori_loop(0, count, extend, (empty, empty, scale * grad))
    hessian = jnp.nan_to_num(la.matmul(basis, images.T))
    values, vectors = la.eigh(hessian / jnp.maximum(jnp.abs(hessian).max(), jnp.finfo(x.dtype).tiny))
    modes = la.matmul(vectors.T, basis)
    slopes = la.matvec(modes, normalised(scale * grad))
    newton = -la.matvec(modes.T, slopes / (jnp.abs(values) + jnp.finfo(x.dtype).eps))
    return jnp.stack([newton, modes[0], -modes[0]]) * scale[None]


def implicit_minimum(loss: Loss, x: Vector, scale: Vector) -> Vector:
    """`x`, with the derivative that a minimum of `loss` has in all that `loss` closes over.

    By the implicit function theorem that is −H⁻¹ times the derivative of the gradient. It is NaN where
    conjugate gradients, in the units `scale`, cannot solve with H.
    """
    tolerance, scale = float(jnp.finfo(x.dtype).eps) ** 0.5, scale / scale.max()  # it is tiny where the loss is zero

    def solve(hessian: Callable[[Vector], Vector], b: Vector) -> Vector:
        unit = jnp.max(jnp.abs(scale * hessian(scale)))

        def scaled(v: Vector) -> Vector:
            return scale * hessian(scale * v) / unit

        size = jnp.maximum(jnp.max(jnp.abs(scale * b)), jnp.finfo(x.dtype).tiny)
        b = scale * b / size
        v, _ = cg(scaled, b, tol=tolerance**1.75, maxiter=10 * len(x) + 100)
        solved = jnp.max(jnp.abs(scaled(v) - b)) <= 10 * tolerance
        return jnp.where(b.any(), jnp.where(solved, scale * v * (size / unit), jnp.nan), 0)

    def tangent_solve(hessian: Callable[[Vector], Vector], b: Vector) -> Vector:
        return lax.custom_linear_solve(hessian, b, solve, symmetric=True)

    return lax.custom_root(jax.grad(loss), x, lambda _, x: x, tangent_solve)
