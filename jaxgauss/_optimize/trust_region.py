"""The trust-region search behind every upgrade (Moré's Levenberg-Marquardt, which also takes indefinite curvature).

A step solves (A + λD) p = −g, with D the largest diagonal of A so far and λ chosen so that ‖p‖ in D's norm stays
within a radius. The search has converged when the undamped step is a small part of a standard deviation, and
would hardly change the curvature. The second test tells a mode from an energy that only levels off.

See Moré (1978), "The Levenberg-Marquardt algorithm: implementation and theory", Lecture Notes in Mathematics 630.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .. import _kernels as la
from .._beliefs import MEAN_TOLERANCE
from .faults import SearchFault
from .problem import Local, Problem, Scalar, Step, Vector, inside

_RUNNING = -1
_DAMPINGS = 20  # tries at a λ that fits the radius


class Found(NamedTuple):
    x: Vector
    local: Local
    fault: Int[Array, ""]
    steps: Int[Array, ""]


class _State(NamedTuple):
    x: Vector  # this and the next point to try are in the dtype of the users' functions
    trial: Vector
    local: Local
    scale: Vector
    radius: Scalar
    step: Step
    first: Scalar  # the first decrement that was finite
    steps: Int[Array, ""]
    fault: Int[Array, ""]


def _total(x: Vector) -> Scalar:
    return la.fold(jnp.add, x)


def _length(move: Vector, scale: Vector) -> Scalar:
    scaled = jnp.sqrt(scale) * move
    return jnp.sqrt(_total(scaled * scaled))


def _choose(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def curved(diagonal: Vector, dtype: Any) -> Bool[Array, " d"]:
    """Whether a curvature that was computed in `dtype` is clear of underflow."""
    return diagonal > float(jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps)


def least_damping(problem: Problem, diagonal: Vector) -> Vector:
    """Enough to make a semidefinite matrix definite whatever its rounding, and too little to slow a search."""
    return jnp.where(curved(diagonal, problem.dtype), 4 * min(len(diagonal), 16) * problem.resolution * diagonal, 1)


def _plan(problem: Problem, local: Local, scale: Vector, radius: Scalar) -> tuple[Step, Scalar]:
    """A step about as long as the radius allows, and the decrement gᵀA⁻¹g, which is infinite if A is indefinite."""
    least, zero = least_damping(problem, local.diagonal), jnp.zeros_like(radius)

    def attempt(carry: tuple) -> tuple:
        tries, damping, low, high, step, decrement = carry
        added = least + damping * scale
        solve, definite = problem.factor(local.curvature, added)
        move = -solve(local.gradient)
        length = _length(move, scale)
        definite &= length < jnp.inf
        decrement = jnp.where((tries == 0) & definite, jnp.abs(_total(local.gradient * move)), decrement)
        short = definite & (length <= 1.1 * radius)
        done = short & ((tries == 0) | (length >= 0.9 * radius) | (length == 0))
        low, high = jnp.where(short, low, damping), jnp.where(short, damping, high)
        # Newton's method on 1/length, which is almost linear in λ.
        direction = scale * (move / length)
        guess = damping + (length / radius - 1) / _total(direction * solve(direction))
        between = jnp.where(high < jnp.inf, jnp.maximum(jnp.sqrt(low * high), 1e-3 * high), jnp.maximum(10 * low, 0.2))
        damping = jnp.where(definite & (guess > low) & (guess < high), guess, between)
        step = _choose(short | (definite & (high == jnp.inf)), Step(move, added), step)
        return jnp.where(done, _DAMPINGS, tries + 1), damping, low, high, step, decrement

    start = jnp.zeros_like(radius, jnp.int32), zero, zero, zero + jnp.inf, Step(0 * least, least), zero + jnp.inf

    def until_it_fits() -> tuple:
        return lax.while_loop(lambda carry: carry[0] < _DAMPINGS, attempt, start)[-2:]

    if not problem.small:
        return until_it_fits()
    undamped = attempt(start)  # which is all that most steps need
    return lax.cond(la.everywhere(undamped[0] == _DAMPINGS, fewest=2), lambda: undamped[-2:], until_it_fits)


@inside
def _turn(problem: Problem, s: _State, new: Local, max_steps: Int[Array, ""]) -> _State:
    """Judge the trial point by its model, and plan the next."""
    opening, trial, eps = s.steps < 0, s.trial, problem.eps
    taken, tolerance = Step(trial - s.x, s.step.added), eps**0.375  # in deviations; a last Newton step then squares it
    finite = la.all_finite(new.value, new.gradient, new.diagonal, trial)
    ratio = problem.agreement(s.local, new, taken, s.scale)
    ratio = jnp.where(finite & ~jnp.isnan(ratio), ratio, -jnp.inf)
    x, local = _choose(opening | (ratio > 1e-4), (trial, new), (s.x, s.local))

    scale = jnp.maximum(s.scale, local.diagonal)
    scale = jnp.where(scale > 0, scale, 1)
    length = _length(s.step.move, s.scale)
    shrunk = jnp.clip(1 / (2 - jnp.minimum(ratio, 0)), 0.1, 0.5) * jnp.minimum(s.radius, length)
    radius = jnp.where(ratio < 0.25, shrunk, jnp.where(ratio > 0.75, jnp.maximum(2 * length, s.radius), s.radius))
    extent = _length(x, scale)
    radius = jnp.where(opening, jnp.where(extent > 1, extent, 100 * _length(local.gradient, 1 / scale)), radius)
    step, decrement = _plan(problem, local, scale, radius)

    # How much the undamped step would change the curvature, judging by the step just tried.
    sizes = s.local.diagonal + new.diagonal
    change = la.fold(jnp.maximum, jnp.abs(new.diagonal - s.local.diagonal) / jnp.where(sizes > 0, sizes, 1))
    tried = jnp.abs(_total(s.local.gradient * taken.move))
    drift = jnp.where(opening, jnp.inf, jnp.where(change > 100 * eps, change * jnp.sqrt(decrement / tried), 0))
    first = jnp.where(s.first < jnp.inf, s.first, decrement)
    # An energy that is small throughout, as with a needlessly wide noise, is searched as closely as any.
    unit = jnp.minimum(1, jnp.maximum(jnp.abs(local.value), eps * first))
    near = (decrement <= tolerance**2 * unit) & (drift <= tolerance)
    held = decrement <= _length(eps * x, local.diagonal) ** 2  # the floats hold no nearer point
    promise, ahead = step.promise(local.gradient), (x + step.move).astype(problem.dtype)
    stuck = la.fold(jnp.logical_and, ahead == x.astype(problem.dtype)) | ~(promise > 0)
    stuck |= (ratio < 0.25) & ~opening & (promise <= jnp.minimum(1e-3 * decrement, eps * local.noise))
    fair = (decrement <= MEAN_TOLERANCE**2) & ((drift <= 0.05) | opening)
    outcomes = [
        (opening & ~finite, SearchFault.BAD_START),
        (near | held | (stuck & fair), SearchFault.NONE),
        ((stuck | (s.steps + 1 >= max_steps)) & ~(decrement < jnp.inf), SearchFault.CURVATURE),
        (stuck, SearchFault.STALLED),
        (s.steps + 1 >= max_steps, SearchFault.STEP_LIMIT),
    ]
    fault = jnp.int32(_RUNNING)
    for happened, code in reversed(outcomes):
        fault = jnp.where(happened, jnp.int32(code), fault)
    return _State(x.astype(problem.dtype), ahead, local, scale, radius, step, first, s.steps + 1, fault)


def search(problem: Problem, start: Vector, max_steps: Int[Array, ""]) -> Found:
    """Look for a mode. Nothing here is differentiated."""
    local = jax.jit(lambda x: problem.local(x))

    def first(start: Vector) -> _State:
        """The first turn takes a step of zero, so that the users' functions are compiled once."""
        blank = jax.tree.map(lambda t: jnp.zeros_like(start, t.dtype, t.shape), types)
        zero, far, steps = blank.gradient, blank.value + jnp.inf, jnp.full_like(blank.value, -1, jnp.int32)
        return _State(start, start, blank, zero, far, Step(zero, zero), far, steps, jnp.full_like(steps, _RUNNING))

    types = jax.eval_shape(local, start)
    state = la.wide(first, start)
    end = lax.while_loop(lambda s: s.fault == _RUNNING, lambda s: _turn(problem, s, local(s.trial), max_steps), state)
    return Found(end.x, end.local, end.fault, end.steps)
