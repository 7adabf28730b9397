"""How bad values are refused: an error when they are concrete, NaN in value and gradient when traced."""

from collections.abc import Callable
from enum import IntEnum, auto
from functools import reduce
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, Float

T = TypeVar("T")


class BeliefError(ValueError):
    """A value was refused. The message gives the cause, the batch index and the cure."""


class Fault(IntEnum):
    """Why a batch member is refused. Where faults meet, the larger stands, so root causes come last."""

    NONE = 0
    LOST_SCALE = auto()
    INFINITE_SCALE = auto()
    ROUNDED_SCALE = auto()
    ROUNDED_MEAN = auto()
    COARSE = auto()
    ROUNDED_GRAPH = auto()
    IMPROPER = auto()
    UNDER_CONSTRAINED = auto()
    DIVERGENT = auto()
    INFINITE_PRECISION = auto()
    ROUNDED_CHAIN = auto()
    KNOWN_READING = auto()
    NOT_LINEARISED = auto()
    NO_LINEARISATION_POINT = auto()
    SADDLE = auto()
    SWEEP_LIMIT = auto()
    DIVERGED = auto()
    STEP_LIMIT = auto()
    STALLED = auto()
    CURVATURE = auto()
    BAD_START = auto()
    NO_WEIGHT = auto()
    DISAGREEMENT = auto()
    ZERO_VARIANCE = auto()
    BAD_INDEX = auto()
    OUT_OF_RANGE = auto()
    BAD_DAMPING = auto()
    BAD_THRESHOLD = auto()
    SINGULAR_COVARIANCE = auto()
    BAD_COVARIANCE = auto()
    ASYMMETRIC = auto()
    BAD_VARIANCE = auto()
    NOT_POSITIVE = auto()
    NOT_FINITE = auto()


_FLOAT64 = 'use float64 (jax.config.update("jax_enable_x64", True))'
_REANCHOR = (
    f"Move the origin near the data, or {_FLOAT64}. If it came from single beliefs, use belief.update(model, y) or "
    "model.likelihood(y, near=...), which work near the answer, and fuse in place of a long loop of products."
)
_REFACTOR = (
    "Give the factors as functions, or build them with model.likelihood(y, near=...), which work near the answer; "
    f"add absolute readings; or {_FLOAT64}."
)
_EXPLANATIONS = {
    Fault.LOST_SCALE: f"rounding may have moved the graph's log evidence by over 0.1 nat. {_REFACTOR}",
    Fault.ROUNDED_GRAPH: f"rounding may have moved this variable's mean by over 0.1 standard deviation. {_REFACTOR}",
    Fault.UNDER_CONSTRAINED: (
        "the graph is under-constrained: some direction that moves this variable is flat or has negative curvature, "
        "or so nearly that rounding decides. Relative readings alone fix no origin, so add a prior or an absolute "
        f"reading. If the direction is only very weak, as along thousands of relative steps, {_FLOAT64}."
    ),
    Fault.SWEEP_LIMIT: (
        "belief propagation did not converge within its sweeps, and may be diverging. Use solve, add damping or "
        "raise max_steps. allow_unconverged=True gives the last beliefs."
    ),
    Fault.DIVERGED: (
        "belief propagation diverged, as it can on tight loops or with indefinite potentials. Use solve, or add "
        "damping."
    ),
    Fault.BAD_DAMPING: "damping must be at least 0 and below 1.",
    Fault.INFINITE_SCALE: (
        "the scale is infinite, because a flat direction was integrated out or two equal point masses were "
        "multiplied. The shape is valid. For an evidence, give that direction a prior or the points some noise."
    ),
    Fault.DIVERGENT: (
        "the integral diverges: over the coordinates to integrate out, the belief is improper and not simply flat. "
        f"Multiply by a prior on them first. If they are only nearly flat, {_FLOAT64}."
    ),
    Fault.INFINITE_PRECISION: (
        "the result has infinite precision in some direction, or so nearly that rounding decides, and a Gaussian "
        "cannot hold that. Give the model noise, or drop the rows or coordinates that repeat the others."
    ),
    Fault.COARSE: (
        "the floats that hold the state or the function's values are too coarse beside their standard deviations. "
        f"Move the origin near the data, or {_FLOAT64}."
    ),
    Fault.ROUNDED_CHAIN: (
        "rounding or overflow may have spoiled the chain: some state is far less certain than the differences that "
        f"the sensor reads, as after a very long gap or when it grows unseen. Add some noise, or {_FLOAT64}."
    ),
    Fault.KNOWN_READING: (
        "an exact sensor reads something that is already known exactly, so the reading has no density. Give the "
        "sensor or the transition noise, or mark that reading as missing."
    ),
    Fault.NOT_LINEARISED: (
        "a model's function or its derivative is NaN or infinite at some step's mean. Check its args; a norm has no "
        "derivative at zero."
    ),
    Fault.NO_LINEARISATION_POINT: (
        "the prior is improper, so a nonlinear model has no mean to be linearised about. Give a proper prior."
    ),
    Fault.SADDLE: (
        "the energy has negative curvature here, as at a saddle or a maximum. Expand it nearer a minimum; laplace "
        "finds one. An energy is minus a log density."
    ),
    Fault.STEP_LIMIT: (
        "the search did not converge within its step limit. Start nearer the mode or raise max_steps; if the energy "
        "falls for ever, add a prior. allow_unconverged=True gives the belief at the last point."
    ),
    Fault.STALLED: (
        "the search did not converge: no step gains what the gradient and curvature promise. The function may have a "
        f"kink or the edge of its domain there, or only level off. If rounding is the cause, {_FLOAT64}."
    ),
    Fault.CURVATURE: (
        "the search did not converge to a mode: the curvature where it ended is negative or vanishes, as at a saddle, "
        f"on a plateau or in a bent valley. Try another start or add a prior. If it is only very weak, {_FLOAT64}."
    ),
    Fault.BAD_START: (
        "the function or a derivative of it is not finite (NaN or infinite) at the start. Check its arguments, "
        "also beside missing entries of y, and start inside its domain; a norm has no derivative at zero."
    ),
    Fault.BAD_THRESHOLD: "threshold must be finite, and above 0 for the Huber loss or 1 for the Cauchy loss.",
    Fault.NO_WEIGHT: "every weight is zero. Cover the likelihood with more points or components.",
    Fault.DISAGREEMENT: (
        "two point masses disagree, so their product is zero everywhere. Make one a measurement with some noise."
    ),
    Fault.OUT_OF_RANGE: "damping must lie in [0, 1], and prob strictly between 0 and 1.",
    Fault.ROUNDED_SCALE: f"rounding may have moved the log evidence or log value by over 0.1 nat. {_REANCHOR}",
    Fault.ROUNDED_MEAN: f"rounding may have moved the mean by over 0.1 standard deviation. {_REANCHOR}",
    Fault.IMPROPER: (
        "the belief is improper: its precision is singular or indefinite, or so nearly singular that rounding "
        f"decides. If a very wide prior met a sharp reading, narrow the prior or {_FLOAT64}. Otherwise multiply by a "
        "prior or by readings of the missing directions, or leave the member out with where(belief.is_proper(), ...)."
    ),
    Fault.ZERO_VARIANCE: (
        "it was read by a sensor whose learned variance is zero, so its precision would be infinite. See the "
        "calibration's notes; calibrate without that sensor, or fuse with a variance that you choose."
    ),
    Fault.BAD_INDEX: "an index or a group id is out of range. Group ids must lie in [0, num_groups).",
    Fault.SINGULAR_COVARIANCE: (
        "the covariance is not symmetric positive definite, or holds NaN, or is so nearly singular that "
        "rounding decides. Pass the whole matrix, not a triangle or a factor. A direction with no noise has "
        "infinite precision, which a Gaussian cannot hold, so give it some. If the matrix is only nearly "
        f"singular, {_FLOAT64}."
    ),
    Fault.BAD_COVARIANCE: ("the covariance is not positive semidefinite. Check its entries, or build it as G @ G.T."),
    Fault.ASYMMETRIC: (
        "the matrix is not symmetric. Pass the whole covariance or precision, not a triangle or a factor."
    ),
    Fault.BAD_VARIANCE: (
        "a variance or standard deviation is negative, zero, NaN, infinite or beyond the range of its dtype. "
        "Give a positive number, also beside a missing reading. Zero suits only a model that predicts or is in a "
        "chain: a Gaussian cannot hold infinite precision. To learn noise, wrap it in Positive."
    ),
    Fault.NOT_POSITIVE: "the starting value must be finite and above zero. Any rough guess will do.",
    Fault.NOT_FINITE: (
        "an input is NaN or infinite. NaN means missing only in an observation, the z of measurement or the "
        "y of likelihood and update. Find where the value came from, or leave the member out with where."
    ),
}


def flag(bad: Bool[Array, "*batch"], fault: Fault, dtype: Any) -> Float[Array, "*batch"]:
    """A fault code for each member. Codes are floats so that a belief's leaves can all be differentiated."""
    return jnp.where(bad, jnp.asarray(int(fault), dtype), 0)


def worst(*faults: Float[Array, "..."]) -> Float[Array, "*batch"]:
    return reduce(jnp.maximum, jnp.broadcast_arrays(*faults))


def of_shape(fault: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """The fault as it bears on everything but the scale."""
    return jnp.where(fault <= int(Fault.INFINITE_SCALE), 0, fault)


def poison(value: Float[Array, "..."], fault: Float[Array, "*batch"]) -> Float[Array, "..."]:
    """NaN for the members at fault. Multiplying, unlike selecting, makes their gradient NaN too."""
    factor = jnp.where(fault == 0, jnp.ones((), value.dtype), jnp.nan)
    return value * factor.reshape(factor.shape + (1,) * (value.ndim - factor.ndim))


def answer(value: Float[Array, "..."], *faults: Float[Array, "..."]) -> tuple[Array, Array]:
    """A value that is NaN where there is a fault, and that fault, ready for `refuse`."""
    fault = worst(*faults)
    return poison(value, fault), fault


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def refuse(what: str, value: T, fault: Float[Array, "*batch"], detail: Callable[[tuple], str] | None = None) -> T:
    """Return `value`, or raise for the first member at fault if the values are concrete. `detail` takes its index."""
    if isinstance(fault, Tracer):
        return value
    codes = np.asarray(fault)
    if not np.count_nonzero(codes) or is_traced(value):
        return value
    bad = np.argwhere(codes != 0)
    index = tuple(bad[0].tolist())
    place = f" at batch index {list(index)} ({len(bad)} of {codes.size} members)" if index else ""
    explanation = _EXPLANATIONS.get(codes[index].item(), _EXPLANATIONS[Fault.NOT_FINITE])
    raise BeliefError(f"{what} refused{detail(index) if detail else ''}{place}: {explanation}")


def remembered(result: Any, key: Any, compute: Callable[[], T]) -> T:
    """An answer that a result computes when it is first asked. It may be traced, so it is kept only for that trace."""
    known, trace = vars(result).setdefault("_known", {}), get_opaque_trace_state()
    if key not in known or known[key][0] != trace:
        known[key] = trace, compute()
    return known[key][1]


class Checkable(eqx.Module):
    """A belief, model or result that `check` can examine."""

    def _check(self, proper: bool) -> None:
        raise NotImplementedError


def check(result: T, *, proper: bool = False) -> T:
    """Raise the `BeliefError` that `jit`, `vmap` or `grad` could not; otherwise return `result`.

    `result` is a belief, a model, a result object or any pytree of them. Plain arrays in it are refused if
    they hold NaN. An improper belief is legal and passes, unless `proper=True`, which also asks that its
    moments and evidence exist. Traced values cannot be examined, and pass.

    >>> bad = jax.jit(lambda var: jg.measurement(1.0, var=var))(-1.0)
    >>> jg.check(bad)
    Traceback (most recent call last):
    jaxgauss.BeliefError: belief refused: a variance or standard deviation is negative, ...
    """
    parts = jax.tree.leaves(result, is_leaf=lambda part: isinstance(part, Checkable))
    parts = [part for part in parts if not is_traced(part)]
    for part in parts:
        if isinstance(part, Checkable):
            part._check(proper)
    for part in parts:  # after the beliefs, which know the cause
        if eqx.is_inexact_array_like(part) and np.isnan(part).any():
            raise BeliefError(
                f"array refused: it holds NaN at index {np.argwhere(np.isnan(part))[0].tolist()}. To see "
                "why, return the belief that it came from and call check(belief, proper=True)."
            )
    return result


BeliefError.__module__ = "jaxgauss"
