"""The three things that can be upgraded: an energy, a least-squares fit and a field.

A user's function runs in the user's dtype, and outside the library's primitives, so it may be any JAX code. The
arithmetic on its values then runs `inside`, in the working precision.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _kernels as la
from .._beliefs import MEAN_TOLERANCE, VARIANCE_TOLERANCE, Fault, Form, add, fresh, move, readout
from .._core import Function, flag, of_shape, worst
from .._optimize import NOISE, Local, Problem, Scalar, Solve, Step, Vector, inside
from .faults import LaplaceFault
from .losses import Observations

Matrix = Float[Array, "d d"]

_LONG = 512  # entries of an array whose sums round by more than a few ulps


class Terms(NamedTuple):
    """What the user's function adds to the energy about a point."""

    value: Scalar
    gradient: Vector
    curvature: Matrix
    size: Scalar  # of the terms behind the value


class Dense(Problem):
    """A function of few enough coordinates for its curvature to be a matrix, and a prior over them."""

    function: Function
    prior: Form | None

    @property
    def bare(self) -> Self:
        return eqx.tree_at(lambda problem: problem.function, self, None)

    @property
    def exact(self) -> bool:
        """Whether the belief's precision is the Jacobian of the gradient."""
        return True

    def own_terms(self, x: Vector, values: Any) -> Terms:
        """With the curvature that the search uses."""
        raise NotImplementedError

    def own_hessian(self, x: Vector, values: Any) -> tuple[Matrix, Scalar]:
        """The Jacobian of the function's share of the gradient, and its rounding error on a unit diagonal."""
        raise NotImplementedError

    def input_fault(self) -> Array:
        fault = jnp.zeros((), self.dtype) if self.prior is None else self.prior.fault
        return la.wide(lambda fault: of_shape(fault).astype(self.dtype), fault)

    def fits_exactly(self, x: Vector, values: Any) -> Array | bool:
        """Whether no point could have a lower energy."""
        return False

    def model(self, x: Vector, values: Any) -> Local:
        value, gradient, curvature, size = self.own_terms(x, values)
        diagonal = jnp.abs(la.diagonal(curvature))
        if self.prior is not None:
            prior = move(self.prior._replace(scale=jnp.zeros_like(value)), x)
            value, gradient, size = value - prior.scale, gradient - prior.gradient, size + jnp.abs(prior.scale)
            curvature, diagonal = curvature + prior.precision, diagonal + jnp.abs(la.diagonal(prior.precision))
        return Local(value, gradient, diagonal, NOISE * self.eps * size, curvature)

    def with_prior(self, own: Matrix) -> Matrix:
        return own if self.prior is None else own + self.prior.precision

    def inverse(self, curvature: Matrix, keep: Array | None = None) -> tuple[Matrix, Scalar]:
        """The inverse and its condition."""
        inverse = la.invert(la.symmetrise(curvature), keep=keep)
        return inverse.matrix, inverse.condition

    def is_sharp(self, condition: Scalar) -> Bool[Array, ""]:
        return condition * self.resolution <= VARIANCE_TOLERANCE

    def factor(self, curvature: Matrix, added: Vector) -> tuple[Solve, Bool[Array, ""]]:
        inverse, condition = self.inverse(curvature + la.diagonal_matrix(added))
        return lambda b: la.matvec(inverse, b), condition < jnp.inf

    def residual(self, x: Vector) -> Vector:
        """The gradient, whose root is the mode."""
        return self.local(x).gradient

    def solve(self, x: Vector, b: Vector) -> Vector:
        """The inverse Hessian, over the coordinates that it identifies, times b."""
        return self._solve(self.own_hessian(x, self.evaluate(x))[0], b)

    @inside
    def _solve(self, own: Matrix, b: Vector) -> Vector:
        inverse, condition = self.inverse(hessian := self.with_prior(own))

        def partly() -> Matrix:
            noise = self.resolution / VARIANCE_TOLERANCE * jnp.abs(la.diagonal(hessian))
            keep = la.reveal_rank(la.symmetrise(hessian), noise).kept
            return self.inverse(hessian, keep | self.is_sharp(condition))[0]

        inverse = lax.cond(la.everywhere(self.is_sharp(condition)), lambda: inverse, jax.checkpoint(partly))
        return la.matvec(inverse, b).astype(self.dtype)

    def derivatives(self, x: Vector) -> tuple[Any, tuple[Matrix, Scalar] | None]:
        """What `expansion` needs of the user's function."""
        values = self.evaluate(x)
        return values, self.own_hessian(x, values) if self.exact else None

    def expansion(self, x: Vector, values: Any, hessian: tuple[Matrix, Scalar] | None) -> Form:
        """The belief about x, prior included."""
        terms = self.own_terms(x, values)
        curvature, error = (terms.curvature, self.resolution) if hessian is None else hessian
        own = fresh(x, -terms.value, -terms.gradient, la.symmetrise(curvature), jnp.zeros_like(terms.value))
        own = own._replace(rounding=own.rounding.adding(size=error / jnp.finfo(x.dtype).eps * own.weights))
        return self.finished(own if self.prior is None else add(move(self.prior, x), own), values)

    def finished(self, form: Form, values: Any) -> Form:
        return form


class _Differentiated(Dense):
    """A problem whose `evaluate` gives a value, a gradient and that gradient's Jacobian, all in the user's dtype."""

    symmetric: ClassVar[bool] = True

    def gradient(self, x: Vector) -> Vector:
        raise NotImplementedError

    def own_terms(self, x: Vector, values: tuple[Scalar, Vector, Matrix]) -> Terms:
        return Terms(*values, jnp.abs(values[0]))

    def own_hessian(self, x: Vector, values: tuple[Scalar, Vector, Matrix]) -> tuple[Matrix, Scalar]:
        return _whitened_jacobian(self.function, self.gradient, x, values[2], self.symmetric)


class Field(_Differentiated):
    """It has no energy, and its Jacobian need not be symmetric."""

    symmetric: ClassVar[bool] = False

    def gradient(self, x: Vector) -> Vector:
        return self.function(x)

    def evaluate(self, x: Vector) -> tuple[Scalar, Vector, Matrix]:
        return jnp.zeros((), x.dtype), *self.function.with_jacobian(x)

    def inverse(self, curvature: Matrix, keep: Array | None = None) -> tuple[Matrix, Scalar]:
        """M⁻¹ = (S + KᵀS⁻¹K)⁻¹ MᵀS⁻¹ for M = S + K, symmetric plus skew. Unlike MᵀM, it squares no condition."""
        even, odd = la.symmetrise(curvature), 0.5 * (curvature - curvature.T)
        first, condition = super().inverse(even, keep)
        second, _ = super().inverse(even - la.matmul(odd, la.matmul(first, odd)), keep)
        return second - la.matmul(second, la.matmul(odd, first)), condition

    def model(self, x: Vector, values: Any) -> Local:
        local = super().model(x, values)
        return local._replace(value=jnp.zeros_like(local.value), noise=jnp.ones_like(local.noise))

    def agreement(self, old: Local, new: Local, step: Step, scale: Vector) -> Scalar:
        """How well the model foretold the field. So the search follows the flow −g, downhill, with error control."""
        miss = new.gradient + step.added * step.move
        return 1 - jnp.sqrt(la.dot(miss, miss / scale) / la.dot(old.gradient, old.gradient / scale))

    def finished(self, form: Form, values: Any) -> Form:
        solved, zero = readout.solve(form), jnp.zeros_like(form.scale)
        proper = solved.fault == 0
        return form._replace(
            scale=jnp.where(proper, -readout.log_volume(solved.inverse, len(form.anchor)), 0),
            rounding=form.rounding._replace(scale=zero),
            fault=worst(of_shape(form.fault), flag(~proper, Fault.INFINITE_SCALE)),
        )


class Energy(_Differentiated):
    def gradient(self, x: Vector) -> Vector:
        return self.function.gradient(x, jnp.ones(self.function.shape, x.dtype))

    def evaluate(self, x: Vector) -> tuple[Scalar, Vector, Matrix]:
        return self.function(x).reshape(()), *self.function.with_jacobian(x, self.gradient)


def _whitened_jacobian(
    function: Function, gradient: Callable[[Vector], Vector], x: Vector, rough: Matrix, symmetric: bool
) -> tuple[Matrix, Scalar]:
    """A gradient's Jacobian in the user's dtype, and its rounding error on a unit diagonal.

    Long sums in the user's function round by hundreds of ulps, which swamps a weak direction. Taken again along
    directions that whiten the Jacobian, each is accurate in its own units, and the asymmetry shows what is left.
    """
    eps, eye = float(jnp.finfo(x.dtype).eps), jnp.eye(len(x), dtype=x.dtype)
    if function.largest <= _LONG:
        return rough, jnp.full((), eps, x.dtype)
    found, frame = rough, (eye, eye, jnp.full_like(x[0], jnp.inf))
    for damping in (eps**0.3, eps**0.7):
        guide = lax.stop_gradient(la.symmetrise(found))
        entries = jnp.abs(la.diagonal(guide))
        guide += la.diagonal_matrix(jnp.where(entries > 0, damping * entries, 1))
        inverse = la.invert(guide, jnp.zeros_like(entries), root=True)
        root = cast(Array, inverse.root)
        better = root, la.matmul(root.T, guide), inverse.condition
        frame = root, back, _ = tuple(
            jnp.where(inverse.condition < jnp.inf, *pair) for pair in zip(better, frame, strict=True)
        )
        along = function.with_jacobian(jnp.zeros_like(x), lambda z, root=root: gradient(x + la.matvec(root, z)))[1]
        found = la.matmul(along, back)
    white = lax.stop_gradient(la.matmul(frame[0].T, la.matmul(found, frame[0])))
    return found, eps + int(symmetric) * jnp.abs(white - white.T).max() / frame[2]


class LeastSquares(Dense):
    data: Observations
    full: bool = eqx.field(static=True)  # whether the belief has the whole Hessian

    @property
    def exact(self) -> bool:
        return self.full

    @property
    def resolution(self) -> float:
        """JᵀJ is formed in the working precision. The rounding of J moves a variance by about 2ε √condition."""
        return float(jnp.finfo(la.working_dtype(self.dtype)).eps) + 4 * self.eps**2 / VARIANCE_TOLERANCE

    def input_fault(self) -> Array:
        return worst(self.data.fault, super().input_fault())

    def evaluate(self, x: Vector) -> tuple[Array, Array]:
        predicted, jacobian = self.function.with_jacobian(x)
        return predicted.reshape(self.data.y.shape), jacobian.reshape(*self.data.y.shape, len(x))

    def _rounding(self, x: Vector, values: tuple[Array, Array]) -> Float[Array, " n"]:
        """About how far the user's floats, which hold x and the prediction, move each whitened residual."""
        predicted, jacobian, x = lax.stop_gradient((*values, x))
        size = jnp.maximum(jnp.abs(predicted), la.matvec(jnp.abs(jacobian), jnp.abs(x)))
        return self.eps * self.data.in_deviations(size)

    def own_terms(self, x: Vector, values: tuple[Array, Array]) -> Terms:
        u, jacobian = self.data.residuals(values[0]), self.data.whiten(values[1])
        cost, weight, _ = self.data.loss(u)
        value, size = la.pairwise_sum(cost, 0), la.pairwise_sum(jnp.abs(weight * u) * self._rounding(x, values), 0)
        # Beside a missing reading too, a NaN would reach the derivatives.
        value = jnp.where(la.all_finite(values[0]), value, jnp.inf)
        curvature = la.mirrored(la.gram(jacobian, weight[:, None] * jacobian))
        return Terms(value, la.gram(jacobian, (weight * u)[:, None])[:, 0], curvature, value + size / self.eps)

    def own_hessian(self, x: Vector, values: tuple[Array, Array]) -> tuple[Matrix, Scalar]:
        """Jᵀ diag(ρ″) J plus the function's own curvature, weighted by the cost's gradient in its values."""
        cotangent = self._cotangent(values[0]).reshape(self.function.shape)
        gradient = partial(self.function.gradient, cotangent=cotangent)
        try:
            bend = self.function.with_jacobian(x, gradient)[1]
        except ValueError:
            if self.full:
                raise
            # It has no second derivative, like an ODE's adjoint. Then this matrix only judges the end of the search.
            steps = jnp.diag(self.eps ** (1 / 3) * jnp.where(x == 0, 1, jnp.abs(x)))
            ahead, behind = jnp.split(jax.vmap(gradient)(x[None] + jnp.concatenate([steps, -steps])), 2)
            bend = (ahead - behind) / (2 * la.diagonal(steps)[:, None])
        return self._hessian(values, bend)

    @inside
    def _cotangent(self, predicted: Array) -> Array:
        return jax.grad(lambda x: self.data.loss(self.data.residuals(x))[0].sum())(predicted).astype(self.dtype)

    @inside
    def _hessian(self, values: tuple[Array, Array], bend: Matrix) -> tuple[Matrix, Scalar]:
        jacobian, second = self.data.whiten(values[1]), self.data.loss(self.data.residuals(values[0]))[2]
        hessian = la.mirrored(la.gram(jacobian, second[:, None] * jacobian)) + la.symmetrise(bend)
        share = jnp.abs(la.diagonal(bend)) / jnp.where(la.diagonal(hessian) > 0, la.diagonal(hessian), jnp.inf)
        return hessian, lax.stop_gradient(self.resolution + self.eps * la.fold(jnp.maximum, share))

    def fits_exactly(self, x: Vector, values: tuple[Array, Array]) -> Array:
        return (jnp.abs(self.data.residuals(values[0])) <= self.eps**0.375 + NOISE * self._rounding(x, values)).all()

    def finished(self, form: Form, values: tuple[Array, Array]) -> Form:
        """The predictions round independently from one to the next, so their effects add in squares."""
        u, error = lax.stop_gradient(self.data.residuals(values[0])), 0.25 * self._rounding(form.anchor, values)
        misfit, moved = (la.pairwise_sum(x * x, 0) for x in (self.data.loss(u)[1] * u * error, error))
        count = la.pairwise_sum(self.data.observed.astype(u.dtype).ravel(), 0)
        return form._replace(
            scale=form.scale + self.data.log_normaliser,
            rounding=form.rounding.adding(scale=jnp.sqrt(lax.stop_gradient(misfit))),
            fault=worst(form.fault, flag(moved > MEAN_TOLERANCE**2 * count, LaplaceFault.COARSE)),
        )
