"""Comparing and blending two Gaussian beliefs."""

from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.scipy.special import gammaincc
from jaxtyping import Array, Bool, Float
from scipy.special import chdtri

from .. import _kernels as la
from .._core import Data, Inputs, answer, flag, of_shape, poison, refuse, worst
from .belief import joint_dtype, stored_of
from .blocks import identified
from .faults import Fault
from .form import Form, error_at, move, multiply, power
from .gaussian import Gaussian, wrap
from .operation import Scalars, Vectors, apply
from .readout import Answer, solve
from .rounding import SCALE_TOLERANCE, VARIANCE_TOLERANCE, spacing

_SAME = 4  # estimated rounding errors within which two parameters count as equal


def _pair(**beliefs: Gaussian) -> tuple[np.dtype, dict]:
    stored = {name: stored_of(name, belief, Gaussian) for name, belief in beliefs.items()}
    return joint_dtype(*beliefs.values()), stored


def kl_divergence(q: Gaussian, p: Gaussian) -> Float[Array, "*batch"]:
    """KL(q ‖ p) = ½ (tr(Λp Σq) + δᵀΛp δ − d + log det Λq − log det Λp), with δ the difference of the means.

    It is between the normalised densities, in nats. Refused if either is improper.

    >>> float(jg.kl_divergence(jg.Gaussian.from_moments(3.0, var=1.0), jg.Gaussian.from_moments(0.0, var=1.0)))
    4.5
    """
    dtype, pair = _pair(q=q, p=p)
    return refuse("kl_divergence", *apply(_divergence, dtype, **pair))


def _divergence(q: Form, p: Form) -> Answer:
    of_q, of_p = solve(q), solve(p)
    gap = (q.anchor - p.anchor) + (of_q.inverse.solution - of_p.inverse.solution)
    trace = la.fold(jnp.add, la.dot(p.precision, of_q.inverse.matrix))
    squared, logs = la.dot(gap, la.matvec(p.precision, gap)), of_q.inverse.logdet - of_p.inverse.logdet
    return answer(0.5 * ((trace - len(gap)) + logs + squared), of_q.mean_fault, of_p.mean_fault)


class Gate(NamedTuple):
    passed: Bool[Array, "*batch"]
    statistic: Float[Array, "*batch"]
    degrees: Float[Array, "*batch"]


def gate(a: Gaussian, b: Gaussian, prob: Data = 0.99, *, details: bool = False) -> Bool[Array, "*batch"] | Gate:
    """The χ² test that `a` and `b` describe the same thing: true with probability `prob` when they do.

    The statistic is 2 log(max a × max b / max ab), which for proper beliefs is δᵀ(Σa + Σb)⁻¹δ. Its degrees of freedom
    count the directions that both see, so either may be a partial measurement. `gate(tracks[:, None], detections)`
    tests all pairs. With `details`, the result is (passed, statistic, degrees). Refused if either is indefinite; a
    refused member, when traced, does not pass.

    >>> track = jg.Gaussian.from_moments([0.0, 0.0], std=1.0)
    >>> jg.gate(track, jg.measurement([[3.0, float("nan")], [4.0, float("nan")]], std=1.0)).tolist()
    [True, False]
    """
    (dtype, pair), given = _pair(a=a, b=b), Inputs(prob=prob).exact("prob")
    if isinstance(given, Tracer):
        limits = _quantiles(lax.stop_gradient(given).astype(dtype), a.dim)
    else:
        limits = _remembered_quantiles(prob, a.dim) if isinstance(prob, float) else _host_quantiles(given, a.dim)
        limits = limits.astype(la.working_dtype(dtype))
    return refuse("gate", *apply(_gate, dtype, bool(details), **pair, prob=Vectors(limits)))  # pyright: ignore[reportArgumentType]


def _host_quantiles(prob: Any, dim: int) -> np.ndarray:
    """As `_quantiles`, on the host."""
    tail = 1 - np.asarray(prob, float)[..., None]
    return np.where((tail > 0) & (tail < 1), chdtri(np.arange(1, dim + 1), tail), np.nan)


_remembered_quantiles = lru_cache(_host_quantiles)


@la.compiled(1)
def _quantiles(prob: Array, dim: int) -> Float[Array, "*batch d"]:
    """The χ² quantiles for 1 to `dim` degrees of freedom, by bisection. They are NaN unless 0 < prob < 1."""
    tail, half = jnp.broadcast_arrays(1 - prob[..., None], 0.5 * jnp.arange(1, dim + 1, dtype=prob.dtype))

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = 0.5 * (bounds[0] + bounds[1])
        below = gammaincc(half, 0.5 * middle) > tail
        return jnp.where(below, middle, bounds[0]), jnp.where(below, bounds[1], middle)

    return jnp.where(
        (tail > 0) & (tail < 1), lax.fori_loop(0, 60, halve, (0 * tail, 0 * tail + 4 * half + 200))[0], jnp.nan
    )


def _peak(form: Form) -> tuple[Form, Array, Array]:
    """The form about a point where it is largest, its rank, and its fault."""
    inverse, determined, flat = identified(form)
    rank = la.fold(jnp.add, determined.astype(form.scale.dtype))
    return move(form, form.anchor + inverse.solution), rank, worst(of_shape(form.fault), flag(~flat, Fault.IMPROPER))


def _gate(details: bool, a: Form, b: Form, limits: Float[Array, " d"]) -> tuple[Array | Gate, Array]:
    """With δ between the two peaks, the statistic is the least of uᵀΛa u + (u − δ)ᵀΛb (u − δ)."""
    (a, rank_a, bad_a), (b, rank_b, bad_b) = _peak(a), _peak(b)
    gap = b.anchor - a.anchor
    rounding = jax.tree.map(jnp.add, a.rounding, b.rounding)
    both = a._replace(gradient=la.matvec(b.precision, gap), precision=a.precision + b.precision, rounding=rounding)
    inverse, determined, _ = identified(both)
    steps = (a, inverse.solution), (b, inverse.solution - gap)
    statistic = sum(la.dot(step, la.matvec(form.precision, step)) for form, step in steps)
    error = sum(error_at(form._replace(gradient=jnp.zeros_like(gap)), step) for form, step in steps)
    degrees = rank_a + rank_b - la.fold(jnp.add, determined.astype(gap.dtype))
    limit = la.fold(jnp.add, jnp.where(jnp.arange(1, len(gap) + 1, dtype=gap.dtype) == degrees, limits, 0))
    blurred = flag(~jnp.less_equal(error, SCALE_TOLERANCE + VARIANCE_TOLERANCE * statistic), Fault.ROUNDED_SCALE)
    fault = worst(bad_a, bad_b, blurred, flag(jnp.isnan(limits[0]), Fault.OUT_OF_RANGE))
    passed = (fault == 0) & ((degrees <= 0) | (statistic <= limit))
    return Gate(passed, poison(jnp.asarray(statistic), fault), degrees) if details else passed, fault


def distance(a: Gaussian, b: Gaussian) -> Float[Array, "*batch"]:
    """The largest difference between the canonical parameters of two beliefs, in their own units.

    With D the mean of their |diag Λ|, it is the largest of |ΔΛᵢⱼ| / √(DᵢDⱼ) and |Δηᵢ| / √Dᵢ, where η is taken about
    the mode of their product. So it is roughly a relative change of precision, or a shift in standard deviations,
    in any units and at any origin. It ignores the scale, and works on improper beliefs. Differences within
    rounding count as zero, so an iteration that has converged reaches 0.

    >>> round(float(jg.distance(jg.measurement(1000.0, std=2.0), jg.measurement(1001.0, std=2.0))), 3)
    0.5
    """
    dtype, pair = _pair(a=a, b=b)
    return refuse("distance", *apply(_distance, dtype, **pair))


def _distance(a: Form, b: Form) -> Answer:
    both = multiply(a, b)
    mode = both.anchor + identified(both)[0].solution
    a, b = move(a, mode), move(b, mode)
    size = 0.25 * la.matvec(jnp.abs(a.precision) + jnp.abs(b.precision), jnp.abs(mode))
    return answer(separation(a, b, size), of_shape(both.fault))


def separation(a: Form, b: Form, gradient_size: Float[Array, "*batch d"]) -> Float[Array, "*batch"]:
    """The distance between forms about one anchor, whose gradients are also uncertain by ε times `gradient_size`."""
    size, eps = 0.5 * (jnp.abs(la.diagonal(a.precision)) + jnp.abs(la.diagonal(b.precision))), spacing(a.scale)
    root = jnp.sqrt(jnp.where(size > 0, size, 1)) * (size > 0).astype(size.dtype)

    def beyond(x: Array, y: Array, noise: Array, unit: Array) -> Array:
        unit = jnp.where(unit > 0, unit, jnp.abs(x) + jnp.abs(y))  # with no curvature, all that is left is relative
        excess = jnp.abs(x - y) - _SAME * lax.stop_gradient(noise)
        return la.fold(jnp.maximum, jnp.where(excess > 0, excess / jnp.where(unit > 0, unit, 1), 0))

    def outer(x: Array) -> Array:
        return x[..., None] * x[..., None, :]

    error = jnp.sqrt(a.rounding.diagonal + b.rounding.diagonal)
    of_gradient = error * jnp.sqrt(a.rounding.scale + b.rounding.scale)[..., None] + eps * gradient_size
    of_precision = la.fold(jnp.maximum, beyond(a.precision, b.precision, outer(error), outer(root)))
    return jnp.maximum(of_precision, beyond(a.gradient, b.gradient, of_gradient, root))


def damp(new: Gaussian, old: Gaussian, damping: Data) -> Gaussian:
    """new^(1 − damping) × old^damping: a blend of canonical parameters, so improper beliefs work.

    `damping` is the weight on `old`, one for all or one for each member. Refused unless it lies in [0, 1].

    >>> jg.damp(jg.measurement(1.0, var=0.25), jg.Gaussian.flat(1), 0.25).precision.tolist()
    [[3.0]]
    """
    dtype, pair = _pair(new=new, old=old)
    inputs = Inputs(dtype, damping=damping)
    return wrap(refuse("damp", *apply(_damp, inputs.dtype, **pair, damping=Scalars(inputs.exact("damping")))))


def _damp(new: Form, old: Form, damping: Array) -> tuple[Form, Array]:
    bad = ~((damping >= 0) & (damping <= 1))
    damping, fault = la.patch(bad, 0.5, damping), flag(bad, Fault.OUT_OF_RANGE)
    blend = multiply(power(new, 1 - damping), power(old, damping))
    return blend._replace(fault=worst(blend.fault, fault)), fault
