"""Comparing and blending two Gaussian beliefs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaincc
from jaxtyping import Array, Bool, Float

from .. import _linalg as la
from .arrays import Data, Inputs, common_batch
from .belief import form_of
from .blocks import pinned
from .form import Form, align, broadcast, error_growth, memberwise, move, multiply, power
from .gaussian import Gaussian, wrap
from .noise import VARIANCE_TOLERANCE
from .readout import SCALE_TOLERANCE, Answer, offset_fault, solve, within
from .refusal import Fault, answer, flag, of_shape, poison, refuse, worst

_SAME = 4  # estimated rounding errors within which two parameters count as equal


def kl_divergence(q: Gaussian, p: Gaussian) -> Float[Array, "*batch"]:
    """KL(q ‖ p) = ½ (tr(Λp Σq) + δᵀΛp δ − d + log det Λq − log det Λp), with δ the difference of the means.

    It is between the normalised densities, in nats. Refused if either is improper.

    >>> float(jg.kl_divergence(jg.Gaussian.from_moments(3.0, var=1.0), jg.Gaussian.from_moments(0.0, var=1.0)))
    4.5
    """
    return refuse("kl_divergence", *_kl_divergence(form_of("q", q, Gaussian), form_of("p", p, Gaussian)))


@la.compiled()
def _kl_divergence(q: Form, p: Form) -> Answer:
    return memberwise(_divergence, q, p)


def _divergence(q: Form, p: Form) -> Answer:
    wide_q, wide_p = align(q, p)
    batch, dtype = wide_q.scale.shape, wide_q.scale.dtype
    of_q, of_p = (solve(broadcast(form, form.scale.shape, dtype)) for form in (q, p))  # each is factored once
    gap = (wide_q.anchor - wide_p.anchor) + jnp.subtract(
        *jnp.broadcast_arrays(of_q.inverse.solution, of_p.inverse.solution)
    )
    products = wide_p.precision * la.broadcast_batch(of_q.inverse.matrix, batch, 2)
    trace = la.pairwise_sum(la.pairwise_sum(products, -2), -1)
    logs = jnp.subtract(*jnp.broadcast_arrays(of_q.inverse.logdet, of_p.inverse.logdet))
    value = 0.5 * ((trace - gap.shape[-1]) + logs + la.dot(gap, la.matvec(wide_p.precision, gap)))
    return answer(value, offset_fault(of_q), offset_fault(of_p))


class Gate(NamedTuple):
    passed: Bool[Array, "*batch"]
    statistic: Float[Array, "*batch"]
    degrees: Float[Array, "*batch"]


def gate(a: Gaussian, b: Gaussian, prob: Data = 0.99, *, details: bool = False) -> Bool[Array, "*batch"] | Gate:
    """The χ² test that `a` and `b` describe the same thing: true with probability `prob` when they do.

    The statistic is 2 log(max a × max b / max ab), which for proper beliefs is δᵀ(Σa + Σb)⁻¹δ. Its degrees of
    freedom count the directions that both see, so either may be a partial measurement. With `details`, the result
    is (passed, statistic, degrees). Refused if either is indefinite; a refused member, when traced, does not pass.

    >>> track = jg.Gaussian.from_moments([0.0, 0.0], std=1.0)
    >>> jg.gate(track, jg.measurement([[3.0, float("nan")], [4.0, float("nan")]], std=1.0)).tolist()
    [True, False]
    """
    inputs = Inputs(prob=prob)
    tail, lost = 1 - inputs.array("prob"), inputs.lost("prob")
    found = refuse(
        "gate", *_gate(form_of("a", a, Gaussian), form_of("b", b, Gaussian), tail if lost is None else tail - lost)
    )
    return found if details else found.passed


def _top(form: Form) -> tuple[la.Inverse, Array, Array]:
    """The inverse over the coordinates that a form pins down, which those are, and whether it is flat elsewhere."""
    solved = solve(form)
    proper = within(solved.variance_error)

    def partly() -> tuple[la.Inverse, Array, Array]:
        keep, flat = pinned(form)
        keep |= proper[..., None]
        return la.invert(form.precision, form.slope, keep), keep, flat | proper

    whole = solved.inverse, jnp.broadcast_to(proper[..., None], form.slope.shape), proper
    return lax.cond(la.everywhere(proper), lambda: whole, jax.checkpoint(partly))


def _peak(form: Form) -> tuple[Array, Array, Array, Array]:
    """How far log b rises from the anchor to its top, that rise's error, the rank, and any fault."""
    (inverse, keep, flat), dtype = _top(form), form.scale.dtype
    error = jnp.finfo(dtype).eps * (form.rounding.level + la.pairwise_sum(error_growth(form, inverse.solution), -1))
    fault = worst(of_shape(form.fault), flag(~flat, Fault.IMPROPER, dtype))
    return 0.5 * inverse.quadratic, error, la.fold(jnp.add, keep.astype(dtype)), fault


@la.compiled()
def _gate(a: Form, b: Form, tail: Array) -> tuple[Gate, Array]:
    sides, degrees, faults = [], 0, []
    for form in align(a, b, prob=tail.shape):
        rise, _, rank, fault = _peak(form)
        sides.append(form._replace(scale=-rise, scale_tail=jnp.zeros_like(rise)))
        degrees, faults = degrees + rank, [*faults, fault]
    both = multiply(*sides)
    rise, error, rank, fault = _peak(both)
    statistic, degrees, dtype = -2 * (both.scale + (both.scale_tail + rise)), degrees - rank, rise.dtype
    tail = jnp.broadcast_to(tail, rise.shape).astype(dtype)
    blurred = flag(error > SCALE_TOLERANCE + VARIANCE_TOLERANCE * statistic, Fault.ROUNDED_SCALE, dtype)
    fault = worst(*faults, fault, blurred, flag(~((tail > 0) & (tail < 1)), Fault.OUT_OF_RANGE, dtype))
    chance = gammaincc(0.5 * jnp.maximum(degrees, 1), 0.5 * jnp.maximum(lax.stop_gradient(statistic), 0))
    return Gate((fault == 0) & ((degrees <= 0) | (chance >= tail)), poison(statistic, fault), degrees), fault


def distance(a: Gaussian, b: Gaussian) -> Float[Array, "*batch"]:
    """The largest difference between the canonical parameters of two beliefs, in their own units.

    With D the mean of their |diag Λ|, it is the largest of |ΔΛᵢⱼ| / √(DᵢDⱼ) and |Δηᵢ| / √Dᵢ, where η is taken about
    the mode of their product. So it is roughly a relative change of precision, or a shift in standard deviations,
    in any units and at any origin. It ignores the scale, and works on improper beliefs. Differences within
    rounding count as zero, so an iteration that has converged reaches 0 in float32 too.

    >>> round(float(jg.distance(jg.measurement(1000.0, std=2.0), jg.measurement(1001.0, std=2.0))), 3)
    0.5
    """
    return refuse("distance", *_distance(form_of("a", a, Gaussian), form_of("b", b, Gaussian)))


@la.compiled()
def _distance(a: Form, b: Form) -> Answer:
    a, b = align(a, b)
    both = multiply(a, b)
    step = _top(both)[0].solution
    a, b = (move(form, (both.anchor - form.anchor) + step) for form in (a, b))
    spacing = 0.25 * la.matvec(jnp.abs(a.precision) + jnp.abs(b.precision), jnp.abs(both.anchor + step))
    return answer(separation(a, b, spacing), of_shape(both.fault))


def separation(a: Form, b: Form, spacing: Float[Array, "*batch d"]) -> Float[Array, "*batch"]:
    """The distance between forms about one anchor, whose slopes are also uncertain by eps times `spacing`."""
    size = 0.5 * (jnp.abs(la.diagonal(a.precision)) + jnp.abs(la.diagonal(b.precision)))
    root = jnp.sqrt(jnp.where(size > 0, size, 1)) * (size > 0).astype(size.dtype)

    def beyond(x: Array, y: Array, noise: Array, unit: Array) -> Array:
        unit = jnp.where(unit > 0, unit, jnp.abs(x) + jnp.abs(y))  # with no curvature, all that is left is relative
        excess = jnp.abs(x - y) - _SAME * jnp.finfo(x.dtype).eps * lax.stop_gradient(noise)
        return la.fold(jnp.maximum, jnp.where(excess > 0, excess / jnp.where(unit > 0, unit, 1), 0))

    def outer(x: Array) -> Array:
        return x[..., None] * x[..., None, :]

    curvature, level = jnp.sqrt(a.rounding.curvature + b.rounding.curvature), a.rounding.level + b.rounding.level
    slope_noise = curvature * jnp.sqrt(jnp.abs(level))[..., None] + spacing
    of_precision = la.fold(jnp.maximum, beyond(a.precision, b.precision, outer(curvature), outer(root)))
    return jnp.maximum(of_precision, beyond(a.slope, b.slope, slope_noise, root))


def damp(new: Gaussian, old: Gaussian, damping: Data) -> Gaussian:
    """new^(1 − damping) × old^damping: a blend of canonical parameters, so improper beliefs work.

    `damping` is the weight on `old`, one for all or one for each member. Refused unless it lies in [0, 1].

    >>> jg.damp(jg.measurement(1.0, var=0.25), jg.Gaussian.flat(1), 0.25).precision.tolist()
    [[3.0]]
    """
    forms = form_of("new", new, Gaussian), form_of("old", old, Gaussian)
    return wrap(refuse("damp", *_damp(*forms, Inputs(new.dtype, old.dtype, damping=damping).array("damping"))))


@la.compiled()
def _damp(new: Form, old: Form, damping: Array) -> tuple[Form, Array]:
    batch = common_batch(new=new.scale.shape, old=old.scale.shape, damping=damping.shape)
    new, old = align(broadcast(new, batch, damping.dtype), old)
    bad = ~((damping >= 0) & (damping <= 1))
    damping, fault = jnp.broadcast_to(la.patch(bad, 0.5, damping), batch), flag(bad, Fault.OUT_OF_RANGE, damping.dtype)
    blend = multiply(power(new, 1 - damping), power(old, damping))
    return blend._replace(fault=worst(blend.fault, fault)), fault
