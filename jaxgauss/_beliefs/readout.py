"""Answers read from a form. Each comes with a fault code, and is NaN where that is not zero."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _kernels as la
from .._core import answer, flag, of_shape, worst
from .faults import Fault
from .form import Form, error_at, move, rise
from .noise import LOG_2PI
from .rounding import MEAN_TOLERANCE, SCALE_TOLERANCE, spacing, within
from .values import finite

_ULPS = 8  # of the float that returns a logarithm, which are allowed on top of the tolerance

Answer = tuple[Array, Array]


class Logarithm(NamedTuple):
    """A log value or log evidence, with how far rounding may have moved it."""

    value: Float[Array, "*batch"]
    error: Float[Array, "*batch"]
    fault: Float[Array, "*batch"]

    def judged(self, dtype: Any) -> Answer:
        """The value as an answer of `dtype`."""
        allowed = SCALE_TOLERANCE + _ULPS * float(jnp.finfo(dtype).eps) * jnp.abs(self.value)
        sound = (self.error <= allowed) & jnp.isfinite(self.value)
        return answer(self.value, self.fault, flag(~sound, Fault.ROUNDED_SCALE))


class Solution(NamedTuple):
    """A form's precision inverted, with the step from the anchor to the mean as `inverse.solution`."""

    inverse: la.Inverse
    variance_error: Float[Array, "*batch"]  # relative
    scale_error: Float[Array, "*batch"]  # of log b at the mean, in nats
    fault: Float[Array, "*batch"]  # of the covariance

    @property
    def mean_error_squared(self) -> Float[Array, "*batch"]:
        """In standard deviations."""
        return 2 * self.scale_error * self.variance_error

    @property
    def mean_fault(self) -> Float[Array, "*batch"]:
        return worst(self.fault, flag(~(self.mean_error_squared <= MEAN_TOLERANCE**2), Fault.ROUNDED_MEAN))


def solve(form: Form, root: bool = False) -> Solution:
    inverse = la.invert(form.precision, form.gradient, root=root)
    error = form.rounding.of_variance(inverse)
    fault = worst(of_shape(form.fault), flag(~within(error), Fault.IMPROPER))
    return Solution(inverse, error, error_at(form, inverse.solution), fault)


def log_volume(inverse: la.Inverse, dim: int | Array) -> Float[Array, "*batch"]:
    """log ∫ exp(gᵀu − ½ uᵀΛu) du."""
    return 0.5 * (inverse.quadratic - inverse.logdet + dim * LOG_2PI)


def integral(form: Form, solved: Solution) -> Logarithm:
    """log ∫ b."""
    value = form.scale + log_volume(solved.inverse, form.anchor.shape[-1])
    error = solved.scale_error + jnp.minimum(solved.variance_error, 1)
    return Logarithm(value, error, worst(form.fault, solved.fault))


def moments(form: Form) -> tuple[Answer, Answer, Logarithm]:
    """The mean, the covariance and the evidence. They are one program, so that reading all three factors Λ once."""
    solved = solve(form)
    mean = answer(form.anchor + solved.inverse.solution, solved.mean_fault)
    return mean, answer(solved.inverse.matrix, solved.fault), integral(form, solved)


def std(form: Form) -> Answer:
    solved = solve(form)
    variance = solved.inverse.diagonal
    return answer(jnp.sqrt(la.patch(variance <= 0, 1.0, variance)), solved.fault)


def is_proper(form: Form) -> Bool[Array, "*batch"]:
    return solve(form).fault == 0


def info(form: Form) -> Answer:
    return answer(form.gradient + la.matvec(form.precision, form.anchor), of_shape(form.fault))


def precision(form: Form) -> Answer:
    return answer(form.precision, of_shape(form.fault))


def log_value(form: Form, x: Float[Array, "*batch d"]) -> Logarithm:
    x, fault = finite(x)
    step = x - form.anchor
    return Logarithm(form.scale + rise(form, step), error_at(form, step), worst(form.fault, fault))


def log_partition(form: Form) -> Logarithm:
    """½ μᵀΛμ − ½ log det Λ + (d/2) log 2π."""
    solved = solve(form)
    mean = form.anchor + solved.inverse.solution
    value = 0.5 * (la.dot(mean, la.matvec(form.precision, mean)) - solved.inverse.logdet + len(mean) * LOG_2PI)
    error = 0.5 * error_at(form._replace(gradient=jnp.zeros_like(mean)), mean)
    return Logarithm(value, jnp.maximum(error, solved.scale_error), solved.mean_fault)


def entropy(form: Form) -> Answer:
    """½ log det(2πe Σ)."""
    solved = solve(form)
    return answer(0.5 * (len(form.anchor) * (1 + LOG_2PI) - solved.inverse.logdet), solved.fault)


def squared_distance(form: Form, x: Array, solved: Solution) -> Answer:
    """(x − μ)ᵀ Λ (x − μ) and its fault, with the value still finite."""
    x, fault = finite(x)
    offset = (x - form.anchor) - solved.inverse.solution
    return la.dot(offset, la.matvec(form.precision, offset)), worst(solved.mean_fault, fault)


def mahalanobis_sq(form: Form, x: Array) -> Answer:
    return answer(*squared_distance(form, x, solve(form)))


def log_density(form: Form, x: Array, solved: Solution) -> Answer:
    """log N(x; μ, Σ) and its fault, with the value still finite."""
    squared, fault = squared_distance(form, x, solved)
    return 0.5 * (solved.inverse.logdet - x.shape[-1] * LOG_2PI - squared), fault


def log_prob(form: Form, x: Array) -> Answer:
    return answer(*log_density(form, x, solve(form)))


def sample(form: Form, z: Float[Array, " d"]) -> Answer:
    """μ + U z, with UUᵀ = Σ."""
    solved = solve(form, root=True)
    assert solved.inverse.root is not None
    return answer(form.anchor + solved.inverse.solution + la.matvec(solved.inverse.root, z), solved.mean_fault)


def normalized(form: Form) -> tuple[Form, Array]:
    """The form about its mean, with an integral of 1, and its fault. The old scale is gone, and so is its error."""
    solved = solve(form)
    centred = move(form, lax.stop_gradient(form.anchor + solved.inverse.solution))
    scale = -log_volume(la.invert(centred.precision, centred.gradient), len(form.anchor))
    # The mean may have slipped, which changes no integral.
    slip = jnp.where(solved.mean_fault == 0, solved.mean_error_squared, 0)
    rounding = form.rounding._replace(scale=spacing(scale) * jnp.abs(lax.stop_gradient(scale))).shifted(slip)
    return centred._replace(scale=scale, rounding=rounding, fault=solved.mean_fault), solved.mean_fault
