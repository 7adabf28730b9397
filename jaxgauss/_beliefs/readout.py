"""Answers read from a form. Each comes with a fault code, and is NaN where that is not zero."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import _linalg as la
from .arrays import common_batch, require_last_axis
from .construct import finite
from .form import Form, broadcast, error_growth, memberwise, move
from .noise import LOG_2PI, VARIANCE_TOLERANCE
from .refusal import Fault, answer, flag, of_shape, worst

MEAN_TOLERANCE = 0.1  # standard deviations
SCALE_TOLERANCE = 0.1  # nats
# Allowed on top of those, in eps times the answer itself. An evidence is a sum of many rounded terms.
_MEAN_SPACINGS, _SCALE_SPACINGS = 2, 8

Answer = tuple[Array, Array]


class Solved(NamedTuple):
    inverse: la.Inverse
    variance_error: Float[Array, "*batch"]  # relative
    scale_error: Float[Array, "*batch"]  # of log b at the mean, in nats
    fault: Float[Array, "*batch"]


def variance_error(curvature: Array, inverse: la.Inverse) -> Float[Array, "*batch"]:
    """How far rounding may have moved a variance, relatively; infinite if the inverse does not exist."""
    error = jnp.finfo(curvature.dtype).eps * la.fold(jnp.add, lax.stop_gradient(curvature * inverse.diagonal))
    return jnp.where(jnp.isfinite(inverse.condition), error, jnp.inf)


def within(error: Array, tolerance: float = VARIANCE_TOLERANCE) -> Array:
    """Whether the `variance_error` of a whole inverse is tolerable.

    It is zero only for a failed one: XLA may compute a residue twice, and get a different sign for `condition`.
    """
    return (error > 0) & (error <= tolerance)


def solve(form: Form, root: bool = False) -> Solved:
    """Factor the precision, and judge it against the size of all that was added to make it."""
    inverse, dtype = la.invert(form.precision, form.slope, root=root), form.scale.dtype
    error = variance_error(form.rounding.curvature, inverse)
    level = form.rounding.level + la.pairwise_sum(error_growth(form, inverse.solution), -1)
    fault = worst(of_shape(form.fault), flag(~within(error), Fault.IMPROPER, dtype))
    return Solved(inverse, error, jnp.finfo(dtype).eps * level, fault)


def mean_error(solved: Solved) -> Float[Array, "*batch"]:
    """In standard deviations, by Cauchy-Schwarz on the slope of the rounding error."""
    return jnp.sqrt(2 * jnp.abs(solved.scale_error) * solved.variance_error)


def mean_fault(form: Form, solved: Solved) -> Float[Array, "*batch"]:
    spacing = jnp.finfo(form.scale.dtype).eps * jnp.abs(form.anchor + solved.inverse.solution)
    excess = (mean_error(solved) - MEAN_TOLERANCE)[..., None] * jnp.sqrt(solved.inverse.diagonal)
    close = la.fold(jnp.logical_and, excess <= _MEAN_SPACINGS * spacing)
    return worst(solved.fault, flag(~close, Fault.ROUNDED_MEAN, spacing.dtype))


def offset_fault(solved: Solved) -> Float[Array, "*batch"]:
    """For a mean that is subtracted from something, so that its own spacing excuses nothing."""
    return worst(solved.fault, flag(~(mean_error(solved) <= MEAN_TOLERANCE), Fault.ROUNDED_MEAN, solved.fault.dtype))


class Logarithm(NamedTuple):
    """A log value or log evidence that has not been judged yet."""

    value: Float[Array, "*batch"]
    error: Float[Array, "*batch"]
    fault: Float[Array, "*batch"]
    tail: Float[Array, "*batch"] | float = 0.0  # what `value` could not hold; it shows in differences

    def judged(self) -> Answer:
        excess = self.error - _SCALE_SPACINGS * jnp.finfo(self.value.dtype).eps * jnp.abs(self.value)
        sound = (excess <= SCALE_TOLERANCE) & jnp.isfinite(self.value)
        return answer(self.value, self.fault, flag(~sound, Fault.ROUNDED_SCALE, self.value.dtype))


judged = la.compiled()(Logarithm.judged)


def log_volume(inverse: la.Inverse, dim: int | Array) -> Float[Array, "*batch"]:
    """log ∫ exp(gᵀu − ½ uᵀΛu) du."""
    return 0.5 * (inverse.quadratic - inverse.logdet + dim * LOG_2PI)


def integral(form: Form, solved: Solved) -> Logarithm:
    value, tail = la.two_sum(form.scale, form.scale_tail + log_volume(solved.inverse, form.slope.shape[-1]))
    return Logarithm(value, solved.scale_error, worst(form.fault, solved.fault), tail)


def step_to(anchor: Array, x: Array, remainder: Array | None, name: str = "x") -> tuple[Array, Array]:
    """x − anchor, and the faults of x."""
    require_last_axis(name, x, anchor.shape[-1])
    common_batch(belief=anchor.shape[:-1], **{name: x.shape[:-1]})
    x, fault = finite(x)
    step = jnp.subtract(*jnp.broadcast_arrays(x, anchor.astype(x.dtype)))
    return step if remainder is None else step + jnp.broadcast_to(remainder, step.shape), fault


def value_at(form: Form, x: Array, remainder: Array | None) -> Logarithm:
    step, fault = step_to(form.anchor, x, remainder)
    shared = broadcast(form, form.scale.shape, step.dtype).precision  # one matrix for many points
    moved = move(broadcast(form, step.shape[:-1], step.dtype)._replace(precision=shared), step)
    error = jnp.finfo(step.dtype).eps * moved.rounding.level
    value, tail = la.two_sum(moved.scale, moved.scale_tail)
    return Logarithm(value, error, worst(moved.fault, fault), tail)


@la.compiled()
def info(form: Form) -> Answer:
    return answer(form.slope + la.matvec(form.precision, form.anchor), of_shape(form.fault))


@la.compiled()
def precision(form: Form) -> Answer:
    return answer(form.precision, of_shape(form.fault))


@la.compiled()
def is_proper(form: Form) -> Array:
    return solve(form).fault == 0


@la.compiled()
def mean(form: Form) -> Answer:
    solved = solve(form)
    return answer(form.anchor + solved.inverse.solution, mean_fault(form, solved))


@la.compiled()
def cov(form: Form) -> Answer:
    solved = solve(form)
    return answer(solved.inverse.matrix, solved.fault)


@la.compiled()
def std(form: Form) -> Answer:
    solved = solve(form)
    variance = solved.inverse.diagonal
    return answer(jnp.sqrt(la.patch(variance <= 0, 1.0, variance)), solved.fault)


@la.compiled()
def log_evidence(form: Form) -> Answer:
    return integral(form, solve(form)).judged()


@la.compiled()
def log_value(form: Form, x: Array, remainder: Array | None) -> Answer:
    return value_at(form, x, remainder).judged()


@la.compiled()
def log_partition(form: Form) -> Answer:
    solved = solve(form)
    mode, eps = form.anchor + solved.inverse.solution, jnp.finfo(form.scale.dtype).eps
    square = la.dot(mode, la.matvec(form.precision, mode))
    value = 0.5 * (square - solved.inverse.logdet + mode.shape[-1] * LOG_2PI)
    error = jnp.maximum(0.5 * eps * la.dot(form.rounding.curvature * mode, mode), solved.scale_error)
    return Logarithm(value, error, mean_fault(form, solved)).judged()


@la.compiled()
def entropy(form: Form) -> Answer:
    solved = solve(form)
    return answer(0.5 * (form.slope.shape[-1] * (1 + LOG_2PI) - solved.inverse.logdet), solved.fault)


@la.compiled(3)
def score(form: Form, x: Array, remainder: Array | None, density: bool) -> Answer:
    """The squared Mahalanobis distance of x, or with `density` its log density."""
    return answer(*memberwise(partial(raw_score, density), form, (x, remainder), batches=[x.shape[:-1]]))


def raw_score(density: bool, form: Form, point: tuple[Array, Array | None]) -> Answer:
    x, remainder = point
    step, fault = step_to(form.anchor, x, remainder)
    form = broadcast(form, form.scale.shape, step.dtype)
    solved = solve(form)  # before broadcasting against x, so many points share one factorisation
    offset = step - jnp.broadcast_to(solved.inverse.solution, step.shape)
    value = la.dot(offset, la.matvec(form.precision, offset))
    if density:
        value = 0.5 * (jnp.broadcast_to(solved.inverse.logdet - step.shape[-1] * LOG_2PI, value.shape) - value)
    return value, worst(offset_fault(solved), fault)


@la.compiled(2)
def sample(form: Form, key: Array, shape: tuple[int, ...]) -> Answer:
    z = jax.random.normal(key, shape + form.anchor.shape, form.scale.dtype)
    if not shape:
        return memberwise(_colour, form, z, batches=[form.scale.shape])
    return _colour(form, z)


def _colour(form: Form, z: Array) -> Answer:
    solved = solve(form, root=True)
    centre, fault = answer(form.anchor + solved.inverse.solution, mean_fault(form, solved))
    return jnp.broadcast_to(centre, z.shape) + la.matvec(solved.inverse.root, z), fault  # pyright: ignore[reportArgumentType]
