"""Answers read from a form. Each comes with a fault code, and is NaN where that is not zero."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import _linalg as la
from .arrays import common_batch, require_last_axis
from .construct import finite
from .form import Form, broadcast, error_growth, move
from .noise import LOG_2PI, VARIANCE_TOLERANCE
from .refusal import Fault, flag, poison, worst

MEAN_TOLERANCE = 0.1  # standard deviations
_SCALE_TOLERANCE = 0.1  # nats
# Allowed on top of those, in eps times the answer itself. An evidence is a sum of many rounded terms.
_MEAN_SPACINGS, _SCALE_SPACINGS = 2, 8

Answer = tuple[Array, Array]


class Solved(NamedTuple):
    inverse: la.Inverse
    variance: Float[Array, "*batch d"]
    variance_error: Float[Array, "*batch"]  # relative
    scale_error: Float[Array, "*batch"]  # of log b at the mean, in nats
    fault: Float[Array, "*batch"]


def solve(form: Form) -> Solved:
    """Factor the precision, and judge it against the size of all that was added to make it."""
    inverse, dtype = la.invert(form.precision, form.slope), form.scale.dtype
    eps, variance = jnp.finfo(dtype).eps, inverse.diagonal
    variance_error = eps * la.fold(jnp.add, form.rounding.curvature * lax.stop_gradient(variance))
    proper = jnp.isfinite(inverse.condition) & (variance_error <= VARIANCE_TOLERANCE)
    scale_error = eps * (form.rounding.level + la.pairwise_sum(error_growth(form, inverse.solution), -1))
    return Solved(
        inverse,
        variance,
        variance_error,
        scale_error,
        worst(form.fault, flag(~proper, Fault.IMPROPER, dtype)),
    )


def _answer(value: Array, *faults: Array) -> Answer:
    fault = worst(*faults)
    return poison(value, fault), fault


def _mean_fault(form: Form, solved: Solved) -> Array:
    # By Cauchy-Schwarz on the slope of the rounding error, in standard deviations.
    error = jnp.sqrt(2 * jnp.abs(solved.scale_error) * solved.variance_error)
    spacing = jnp.finfo(error.dtype).eps * jnp.abs(form.anchor + solved.inverse.solution)
    within = (error - MEAN_TOLERANCE)[..., None] * jnp.sqrt(solved.variance) <= _MEAN_SPACINGS * spacing
    return worst(solved.fault, flag(~la.fold(jnp.logical_and, within), Fault.ROUNDED_MEAN, error.dtype))


def _scale_fault(value: Array, error: Array) -> Array:
    excess = error - _SCALE_SPACINGS * jnp.finfo(value.dtype).eps * jnp.abs(value)
    return flag(~((excess <= _SCALE_TOLERANCE) & jnp.isfinite(value)), Fault.ROUNDED_SCALE, value.dtype)


@jax.jit
def info(form: Form) -> Answer:
    return _answer(form.slope + la.matvec(form.precision, form.anchor), form.fault)


@jax.jit
def precision(form: Form) -> Answer:
    return _answer(form.precision, form.fault)


@jax.jit
def is_proper(form: Form) -> Array:
    return solve(form).fault == 0


@jax.jit
def mean(form: Form) -> Answer:
    solved = solve(form)
    return _answer(form.anchor + solved.inverse.solution, _mean_fault(form, solved))


@jax.jit
def cov(form: Form) -> Answer:
    solved = solve(form)
    return _answer(solved.inverse.matrix, solved.fault)


@jax.jit
def std(form: Form) -> Answer:
    solved = solve(form)
    return _answer(jnp.sqrt(la.patch(solved.variance <= 0, 1.0, solved.variance)), solved.fault)


@jax.jit
def log_evidence(form: Form) -> Answer:
    solved = solve(form)
    volume = 0.5 * (solved.inverse.quadratic - solved.inverse.logdet + form.slope.shape[-1] * LOG_2PI)
    value = form.scale + (form.scale_tail + volume)
    return _answer(value, solved.fault, _scale_fault(value, solved.scale_error))


def _step_to(form: Form, x: Array, remainder: Array | None) -> tuple[Array, Array]:
    """x − anchor, and the faults of x."""
    require_last_axis("x", x, form.anchor.shape[-1])
    common_batch(belief=form.scale.shape, x=x.shape[:-1])
    x, fault = finite(x)
    step = jnp.subtract(*jnp.broadcast_arrays(x, form.anchor))
    return step if remainder is None else step + jnp.broadcast_to(remainder, step.shape), fault


@jax.jit
def log_value(form: Form, x: Array, remainder: Array | None) -> Answer:
    step, fault = _step_to(form, x, remainder)
    shared = broadcast(form, form.scale.shape, step.dtype).precision  # one matrix for many points
    moved = move(broadcast(form, step.shape[:-1], step.dtype)._replace(precision=shared), step)
    value = moved.scale + moved.scale_tail
    error = jnp.finfo(value.dtype).eps * moved.rounding.level
    return _answer(value, form.fault, fault, _scale_fault(value, error))


@jax.jit
def log_prob(form: Form, x: Array, remainder: Array | None) -> Answer:
    step, fault = _step_to(form, x, remainder)
    form = broadcast(form, form.scale.shape, step.dtype)
    solved = solve(form)  # before broadcasting against x, so many points share one factorisation
    offset = step - jnp.broadcast_to(solved.inverse.solution, step.shape)
    distance = la.dot(offset, la.matvec(form.precision, offset))
    peak = 0.5 * (solved.inverse.logdet - step.shape[-1] * LOG_2PI)
    # Here the mean is subtracted from x, so its own spacing excuses nothing.
    shifted = ~(2 * jnp.abs(solved.scale_error) * solved.variance_error <= MEAN_TOLERANCE**2)
    value = jnp.broadcast_to(peak, distance.shape) - 0.5 * distance
    return _answer(value, solved.fault, fault, flag(shifted, Fault.ROUNDED_MEAN, value.dtype))
