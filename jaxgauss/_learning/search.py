"""The search behind `fit`, and its stopping rule.

The search runs in rounds of optimiser steps. Between rounds it measures the curvature along each parameter,
which gives units to the next round and to the stopping rule, so neither depends on how the loss or the
parameters are scaled. It stops when a whole fresh round gains nothing that the floats can resolve, and neither
does a look along the loss's valleys. It has converged if Newton steps along the parameters promise no more.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from .curvature import Loss, Survey, Vector, survey, valleys
from .parameters import Coordinates

Scalar = Float[Array, ""]

_FIRST_ROUND = 20  # steps; each round may be as long as all before it
_DEEPEST = 8  # how far a logarithm may fall in one round; where it is level, a step could bury it for good
_LOOKS = 40  # trial lengths along each direction of escape
_NOISE = 16  # ulps of the loss that a change must exceed to be more than rounding


class Status(IntEnum):
    RUNNING = 0
    CONVERGED = 1
    STEP_LIMIT = 2
    STALLED = 3
    BAD_START = 4


class Point(NamedTuple):
    x: Vector
    value: Scalar


class Walk(NamedTuple):
    """Where an optimiser stands, in its own coordinates."""

    position: Vector
    value: Scalar
    grad: Vector
    memory: Any


class State(NamedTuple):
    best: Point
    origin: Point  # the best point when this round began
    scale: Vector  # of each parameter, such that curvature × scale² is `unit`
    unit: Scalar
    walk: Walk
    active: Bool[Array, " n"]  # false where the user's optimiser has proposed no change, so holds it fixed
    trust: Scalar  # the part of a proposed step that is taken
    least_grad: Scalar
    quiet: Int[Array, ""]  # steps since the last progress
    steps: Int[Array, ""]
    round_ends: Int[Array, ""]
    status: Int[Array, ""]


def _choose(condition: Bool[Array, ""], a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


class Search:
    """Minimises `loss` by rescaled, restarted L-BFGS, or by the user's optimiser, which is left to itself."""

    def __init__(
        self, loss: Loss, coordinates: Coordinates, optimizer: Any, max_steps: int, rtol: float | None
    ) -> None:
        self.loss, self.coordinates, self.max_steps = loss, coordinates, max_steps
        info = jnp.finfo(coordinates.start.dtype)
        self.eps, self.tiny = float(info.eps), float(info.tiny)
        self.own = optimizer is None
        self.patience = 4 if self.own else 100
        self.rtol = max(rtol or 0.0, _NOISE * self.eps)
        if self.own:
            linesearch = optax.scale_by_zoom_linesearch(
                30, initial_guess_strategy="one", approx_dec_rtol=4 * _NOISE * self.eps
            )
            optimizer = optax.lbfgs(memory_size=20, linesearch=linesearch)
        self.optimizer = optax.with_extra_args_support(optimizer)

    def start(self) -> State:
        x = self.coordinates.start
        one, zero = jnp.ones((), x.dtype), jnp.zeros((), jnp.int32)
        point = Point(x, jnp.inf * one)
        memory = self.optimizer.init(x if self.own else self.coordinates.unravel(x))
        memory = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), memory)
        walk = Walk(x, point.value, jnp.zeros_like(x), memory)
        return State(
            point, point, self._reach(x), one, walk, jnp.full(x.shape, self.own), one, one, zero, zero, zero, zero
        )

    def advance(self, state: State, until: Int[Array, ""] | int) -> State:
        """Run until the search ends or has taken `until` steps."""

        def round_over(s: State) -> Array:
            return (s.quiet >= self.patience) | (s.steps >= s.round_ends)

        def going(s: State) -> Array:
            return (s.status == Status.RUNNING) & (s.steps < until)

        def one_round(s: State) -> State:
            s = lax.cond(round_over(s), self._review, lambda s: s, s)
            return lax.while_loop(lambda s: going(s) & ~round_over(s), self._step, s)

        return lax.while_loop(going, one_round, state)

    def _reach(self, x: Vector) -> Vector:
        """A step to try where the curvature suggests none."""
        return jnp.where(self.coordinates.unitless | (x == 0), 1, jnp.abs(x))

    def _size(self, x: Vector) -> Vector:
        """What a parameter's spacing is relative to. The start stands in where the optimum is zero."""
        return jnp.abs(x) + jnp.where(self.coordinates.unitless, 1, self.eps * jnp.abs(self.coordinates.start))

    def _gained(self, before: Point, after: Point) -> Array:
        moved = (jnp.abs(after.x - before.x) > 4 * self.eps * self._size(after.x)).any()
        return moved & (before.value - after.value > self.rtol * jnp.abs(after.value))

    def _step(self, s: State) -> State:
        with jax.numpy_dtype_promotion("standard"):  # optax mixes dtypes
            walk, x, value, changed = self._lbfgs_step(s) if self.own else self._user_step(s)
        usable = jnp.isfinite(value) & jnp.isfinite(walk.grad).all()
        here = Point(x, value)
        # Near the end the loss is level to within rounding, and only the gradient shows progress.
        steepness = jnp.max(jnp.abs(walk.grad))
        level = value <= s.best.value + _NOISE * self.eps * jnp.abs(value)
        flatter = level & (steepness < s.least_grad) & self.own
        better = usable & ((value < s.best.value) | flatter)
        if self.own:
            moved = (jnp.abs(x - s.best.x) > 4 * self.eps * self._size(x)).any()
            progress = self._gained(s.best, here) | (moved & flatter & (steepness < 0.5 * s.least_grad))
            failed = ~usable | ~level | (walk.position == s.walk.position).all()
            quiet = jnp.where(failed, self.patience, jnp.where(progress, 0, s.quiet + 1))
        else:
            quiet = jnp.where(usable & self._gained(s.best, here), 0, s.quiet + 1)
        return s._replace(
            best=_choose(better, here, s.best),
            walk=_choose(usable, walk, s.walk),
            active=s.active | changed,
            trust=jnp.where(usable, jnp.minimum(1.25 * s.trust, 1), 0.25 * s.trust),
            least_grad=jnp.where(better, steepness, s.least_grad),
            quiet=quiet,
            steps=s.steps + 1,
        )

    def _lbfgs_step(self, s: State) -> tuple[Walk, Vector, Scalar, Array]:
        def scaled(y: Vector) -> Scalar:
            value = self.loss(s.origin.x + s.scale * y) / s.unit
            strayed = (self.coordinates.logarithmic & (s.scale * y < -_DEEPEST)).any()
            return jnp.where(jnp.isfinite(value) & ~strayed, value, jnp.nan)  # the line search backs away from NaN

        y, value, grad, memory = s.walk
        update, memory = self.optimizer.update(grad, memory, y, value=value, grad=grad, value_fn=scaled)
        y, value, grad = y + jnp.asarray(update), optax.tree.get(memory, "value"), optax.tree.get(memory, "grad")
        return Walk(y, value, grad, memory), s.origin.x + s.scale * y, value * s.unit, s.active

    def _user_step(self, s: State) -> tuple[Walk, Vector, Scalar, Array]:
        """The optimiser sees the parameters' own pytree, so that masks and labels work."""
        (x, value, grad, memory), unravel = s.walk, self.coordinates.unravel

        def tree_loss(tree: Any) -> Scalar:
            return self.loss(ravel_pytree(tree)[0])

        grads = unravel(grad)
        update, memory = self.optimizer.update(grads, memory, unravel(x), value=value, grad=grads, value_fn=tree_loss)
        update = ravel_pytree(update)[0]
        x = x + s.trust * update
        value, grad = jax.value_and_grad(self.loss)(x)
        return Walk(x, value, grad, memory), x, value, update != 0

    def _escape(self, s: State, at: Point, seen: Survey, noise: Scalar) -> Point:
        """Look far and near along narrow valleys, off saddles, and up logarithms that have sunk out of sight."""
        reach = self._reach(at.x)
        sunk = self.coordinates.logarithmic & (jnp.abs(seen.curvature) <= _NOISE * noise) & s.active
        lines = valleys(self.loss, at.x, jnp.where(s.active, s.scale, 0))
        lines /= jnp.maximum(jnp.abs(lines / reach[None]).max(1, keepdims=True), self.tiny)
        lengths = jnp.geomspace(self.eps**0.75, self.eps**-0.75, _LOOKS, dtype=at.x.dtype)
        lengths = jnp.stack([lengths] * len(lines) + [2 * jnp.arange(_LOOKS, dtype=at.x.dtype)])
        lines = jnp.concatenate([lines, sunk.astype(at.x.dtype)[None]])

        def look(carry: tuple[Array, Point]) -> tuple[Array, Point]:
            k, best = carry
            line, rung = k // _LOOKS, k % _LOOKS
            x = at.x + lengths[line, rung] * lines[line]
            trial = Point(x, self.loss(x))
            # Leave a line once it clearly climbs: far beyond that, a loss such as an ODE's may never return.
            level = (trial.value <= best.value + 0.01 * jnp.abs(at.value) + _NOISE * noise) & lines[line].any()
            lower = jnp.isfinite(trial.value) & (trial.value < best.value - noise)
            return jnp.where(level, k + 1, (line + 1) * _LOOKS), _choose(lower, trial, best)

        return lax.while_loop(lambda carry: carry[0] < lengths.size, look, (jnp.int32(0), at))[1]

    def _review(self, s: State) -> State:
        x, first = s.best.x, s.steps == 0
        value, grad, curvature = seen = survey(self.loss, x, s.scale)
        best, stiffness = Point(x, value), jnp.abs(curvature)
        noise = self.rtol * (jnp.abs(value) + jnp.where(self.coordinates.unitless, stiffness, 0).sum())
        # A parameter is settled if its Newton step is tiny beside it; the others must promise next to nothing.
        settled = (jnp.abs(grad) <= self.rtol**0.5 * stiffness * self._size(x)) | (~s.active & s.active.any())
        promise = 0.5 * jnp.where(settled, 0, grad * (grad / stiffness)).sum()
        idle = ~first & ~self._gained(s.origin, best)
        escaped = lax.cond(idle, lambda: self._escape(s, best, seen, noise), lambda: best)
        stopped = idle & (escaped.value == value)
        status = jnp.select(
            [
                ~(jnp.isfinite(value) & jnp.isfinite(grad).all()),
                stopped & (promise <= noise),
                stopped & self.own,
                s.steps >= self.max_steps,
            ],
            [Status.BAD_START, Status.CONVERGED, Status.STALLED, Status.STEP_LIMIT],
            Status.RUNNING,
        ).astype(jnp.int32)

        # A Newton step is trusted only where the loss curves up, and never for more than a factor of e.
        reach = self._reach(x)
        cautious = (curvature <= 0) | self.coordinates.unitless
        stiffness = jnp.maximum(stiffness, jnp.where(cautious, jnp.abs(grad) / reach, 0))
        stiffness = jnp.maximum(stiffness, jnp.where(self.coordinates.unitless, noise, 0))
        live = stiffness > 0
        newton = jnp.where(live, grad / stiffness, 0)
        # L-BFGS opens with a step of length 1. This unit makes that the Newton step, or at the very start a part
        # of it that moves no parameter far.
        stride = jnp.where(first, jnp.clip(jnp.max(jnp.abs(newton) / jnp.maximum(reach, 1)), 1, 1e6), 1)
        unit = (grad * newton).sum() / stride**2
        unit = jnp.maximum(jnp.maximum(unit, self.eps**2 * jnp.abs(value)), self.tiny)
        scale = jnp.where(live, jnp.sqrt(unit) / jnp.sqrt(stiffness), reach)

        if self.own:
            fresh = self.start().walk.memory
            walk = Walk(jnp.zeros_like(x), value / unit, grad * scale / unit, fresh)
        else:
            walk = _choose(first, Walk(x, value, grad, s.walk.memory), s.walk)
        length = jnp.maximum(s.steps, max(_FIRST_ROUND, self.patience))
        state = s._replace(
            best=best,
            origin=best,
            scale=scale,
            unit=unit,
            walk=walk,
            least_grad=jnp.max(jnp.abs(walk.grad)),
            quiet=jnp.zeros_like(s.quiet),
            round_ends=jnp.minimum(s.steps + length, self.max_steps),
            status=status,
        )
        # After an escape, go straight to another review, which starts from the new point.
        jumped = state._replace(best=escaped, steps=s.steps + 1, round_ends=s.steps)
        if not self.own:
            jumped = jumped._replace(walk=Walk(escaped.x, escaped.value, jnp.zeros_like(x), walk.memory))
        return _choose((status == Status.RUNNING) & (escaped.value < value), jumped, state)
