"""The search behind `fit`. It is told the loss and its gradient at one point at a time, and names the next point.

It runs in rounds. A survey measures the Hessian, and a descent by damped BFGS starts from that, so nothing depends on
how the loss or the parameters are scaled. The search stops when a whole round gains nothing that the floats can
resolve, and has converged if a Newton step promises no more. A user's optimiser takes the place of the descent.

See Nocedal and Wright (2006), "Numerical Optimization", 2nd edition, procedure 18.2.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from .either import choose, namespace, over, when
from .site import STRIDE, Flag, Point, Scalar, Site, Space, Vector
from .survey import LONG, Rows, Survey

Count = Int[Any, ""]

_NOISE = 16  # ulps of the loss that a change must exceed to be more than rounding
_FINEST = 1e-14  # relative change of the loss that is pursued
_QUIET_STEPS = 3  # with no gain, which end a descent


class Status(IntEnum):
    STARTING = 0
    SURVEYING = 1
    DESCENDING = 2
    WALKING = 3  # with the user's optimiser
    CONVERGED = 4
    STEP_LIMIT = 5
    STALLED = 6
    BAD_START = 7


class State(NamedTuple):
    space: Space
    trial: Vector  # the next point to evaluate, in the parameters' dtype
    here: Point
    origin: Point  # where this round began
    lowest: Point  # of this round's probes
    survey: Survey
    factor: Rows  # B, with BᵀB the inverse Hessian that the descent assumes
    length: Scalar  # the share of the Newton step that is being tried
    quiet: Count  # steps since the last gain
    patience: Count  # how many of those end a round
    round_ends: Count
    idle: Flag  # whether the last round gained nothing
    steps: Count
    status: Count

    @property
    def running(self) -> Flag:
        return self.status < int(Status.CONVERGED)


@dataclass(frozen=True)
class Search:
    """With `patience`, an optimiser names the points between surveys, until it gains nothing for so many steps."""

    dtype: np.dtype
    max_steps: int
    rtol: float
    patience: int | None = None

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.dtype).eps)

    def _site(self, s: State) -> Site:
        return Site(s.space, s.here, self.dtype)

    def _negligible(self, s: State, ulps: float) -> Scalar:
        """A change of the loss that is of no account."""
        return max(self.rtol, ulps * self.eps, _FINEST) * s.survey.found.magnitude(self._site(s))

    def _moved(self, s: State, other: Point) -> Flag:
        return (abs(other.x - s.here.x) > 4 * self.eps * self._site(s).size).any()

    def start(self, space: Space) -> State:
        xp, x = namespace(space.start), space.start
        point, zero = Point(x, xp.zeros((), x.dtype), 0 * x), xp.zeros((), np.int32)
        survey, patience = Survey.blank(Site(space, point, self.dtype)), zero + (self.patience or _QUIET_STEPS)
        points = x.astype(self.dtype), point, point, point
        return State(
            space, *points, survey, survey.found.modes, point.value, zero, patience, zero, zero > 0, zero, zero
        )

    def turn(self, s: State, value: Scalar, gradient: Vector) -> State:
        """Take in the loss and its gradient at `s.trial`."""
        new, status = Point(*(x.astype(s.here.x.dtype) for x in (s.trial, value, gradient))), s.status
        s = when(status == int(Status.STARTING), lambda s: self._opened(s, new), s)
        s = when(status == int(Status.SURVEYING), lambda s: self._probed(s, new), s)
        surveyed = (status == int(Status.SURVEYING)) & s.survey.done
        if self.patience:
            s = when(status == int(Status.WALKING), lambda s: self._walked(s, new), s)
            s = when(surveyed, self._concluded, s)
        else:
            s = when(status == int(Status.DESCENDING), lambda s: self._stepped(s, new), s)
            s = when(surveyed, self._descending, s)
            s = when((s.status == int(Status.DESCENDING)) & (s.quiet >= s.patience), self._concluded, s)
            s = when(s.status == int(Status.DESCENDING), self._aimed, s)
        s = when((s.status == int(Status.SURVEYING)) & s.survey.done, self._surveying, s)
        return when(s.status == int(Status.SURVEYING), lambda s: self._to(s, s.survey.trial(self._site(s))), s)

    def _to(self, s: State, x: Vector) -> State:
        return s._replace(trial=x.astype(self.dtype))

    def _in(self, s: State, status: Any) -> State:
        """A survey that is still done, when its status comes, has yet to begin."""
        xp = namespace(s.here.x)
        return s._replace(status=xp.asarray(status, np.int32), survey=s.survey._replace(done=xp.ones((), bool)))

    def _opened(self, s: State, new: Point) -> State:
        first = Status.WALKING if self.patience else Status.SURVEYING
        status = namespace(new.x).where(new.finite, int(first), int(Status.BAD_START))
        return self._in(s._replace(here=new), status)

    def _surveying(self, s: State) -> State:
        return s._replace(survey=s.survey.anew(self._site(s), ~s.idle), origin=s.here, lowest=s.here)

    def _probed(self, s: State, new: Point) -> State:
        near = (s.survey.passes == 0) | (abs(new.x - s.here.x) <= LONG * s.survey.lengths).all()
        lowest = choose(new.finite & near & (new.value < s.lowest.value), new, s.lowest)
        return s._replace(survey=s.survey.turn(self._site(s), new), lowest=lowest)

    def _descending(self, s: State) -> State:
        """A mode that may be flat is left out unless it promises a fair share, or rounding would drift far along it."""
        xp, found, steps = namespace(s.here.x), s.survey.found, max(20, 10 * len(s.here.x))
        lengths = over(abs(found.modes), found.scales).max(1) * found.flat
        modes = found.modes / xp.maximum(lengths / LONG, 1)[:, None]
        promises = (modes @ s.here.gradient) ** 2
        used = ~found.flat | (promises > 0.3 * promises.sum() + self._negligible(s, 0.01))
        modes, site = modes * used[:, None], self._site(s)

        # Levenberg's damping keeps a weak coordinate with no units from running off while a steep one is far from home.
        damping, moves = abs(s.here.gradient * site.reach * s.space.unitless).max(), site.strides(modes)
        values, vectors = xp.linalg.eigh(xp.nan_to_num(STRIDE * damping * moves @ moves.T))
        factor = vectors.T @ modes / xp.sqrt(1 + abs(values))[:, None]
        s = s._replace(factor=factor, quiet=0 * s.quiet, round_ends=s.steps + steps)
        return self._in(s._replace(length=xp.ones_like(s.length)), int(Status.DESCENDING))

    def _aimed(self, s: State) -> State:
        """A Newton step is not trusted far in a logarithm, nor to gain more than the loss's whole size."""
        xp, site, white = namespace(s.here.x), self._site(s), s.factor @ s.here.gradient
        step, tiny = -white @ s.factor, xp.finfo(white.dtype).tiny
        # A logarithm that has nothing left to give must not sink on, beyond the reach of a probe.
        step *= ~(s.space.logarithmic & (step < -0.25) & (abs(s.here.gradient) < self._negligible(s, 0.01)))
        plausible = 2 * s.survey.found.magnitude(site) / (white @ white + tiny)
        plausible = xp.maximum(plausible, 1 / (abs(step / site.reach).max() + tiny))
        length = xp.minimum(xp.minimum(s.length, plausible), 1 / (abs(site.strides(step)).max() + tiny))
        return self._to(s._replace(length=length), s.here.x + length * step)

    def _stepped(self, s: State, new: Point) -> State:
        """Where rounding hides the fall of the loss, the gradients measure it instead."""
        xp, here, taken = namespace(new.x), s.here, new.x - s.here.x
        promise, fall = -here.gradient @ taken, here.value - new.value
        by_gradients = -0.5 * (here.gradient + new.gradient) @ taken
        rounding = _NOISE * self.eps * s.survey.found.magnitude(self._site(s))
        fall = xp.where(abs(fall - by_gradients) <= rounding, by_gradients, fall)
        good, moved, least = new.finite & (promise > 0), self._moved(s, new), self._negligible(s, 0.01)

        def accepted(s: State) -> State:
            step, change = -s.length * (s.factor @ here.gradient), s.factor @ (new.gradient - here.gradient)
            assumed, seen = step @ step, step @ change
            damped = seen < 0.2 * assumed
            weight = xp.where(damped, 0.8 * assumed / (assumed - seen), 1)
            change, seen = weight * change + (1 - weight) * step, xp.maximum(seen, 0.2 * assumed)
            factor = s.factor + (step / (xp.sqrt(seen) * xp.sqrt(assumed)) - change / seen)[:, None] * (step @ s.factor)
            quiet = xp.where(moved & (fall > least), 0, s.quiet + 1)
            return s._replace(here=new, factor=factor, length=xp.ones_like(s.length), quiet=quiet)

        def rejected(s: State) -> State:
            shrink = xp.clip(xp.where(good, 0.5 * promise / (promise - fall), 0.25), 0.1, 0.5)
            hopeless = (~moved | ~(promise > least)) & xp.isfinite(new.x).all()
            return s._replace(length=shrink * s.length, quiet=xp.where(hopeless, s.patience, s.quiet))

        good &= fall > 1e-4 * promise
        s = when(~good, rejected, when(good, accepted, s))._replace(steps=s.steps + 1)
        over = (s.steps >= xp.minimum(s.round_ends, self.max_steps)) | ~xp.isfinite(s.factor).all()
        return s._replace(quiet=xp.where(over, s.patience, s.quiet))

    def _walked(self, s: State, new: Point) -> State:
        xp, better = namespace(new.x), new.finite & (new.value < s.here.value)
        gained = better & self._moved(s, new) & (s.here.value - new.value > self._negligible(s, _NOISE))
        s = s._replace(here=choose(better, new, s.here), quiet=xp.where(gained, 0, s.quiet + 1), steps=s.steps + 1)
        status = xp.where(s.steps >= self.max_steps, int(Status.STEP_LIMIT), s.status)
        return self._in(s, xp.where(s.quiet >= s.patience, int(Status.SURVEYING), status))

    def _concluded(self, s: State) -> State:
        xp, noise, found = namespace(s.here.x), self._negligible(s, _NOISE), s.survey.found
        s = s._replace(here=choose(s.lowest.value < s.here.value - noise, s.lowest, s.here))
        idle = ~(self._moved(s, s.origin) & (s.origin.value - s.here.value > noise))

        # A parameter is settled if its Newton step is tiny beside it, and the others must promise next to nothing.
        white = (found.modes @ s.here.gradient) * (found.determined | found.sinking)
        step = white @ found.modes
        settled = abs(step) <= max(self.rtol, _NOISE * self.eps) ** 0.5 * self._site(s).size
        promise = 0.5 * xp.minimum(white @ white, (abs(step * s.here.gradient) * ~settled).sum())

        # A weak logarithm can move far for no gain. Then its curvature is measured once more, for the standard errors.
        stale = (abs(s.here.x - s.origin.x) * (s.space.logarithmic & ~found.bound) > 0.01).any()
        s, idle = s._replace(idle=idle), idle & (s.idle | ~(stale | s.survey.hasty) | (s.steps >= self.max_steps))

        going = Status.WALKING if self.patience else Status.SURVEYING
        status = xp.where(s.steps >= self.max_steps, int(Status.STEP_LIMIT), int(going))
        status = xp.where(idle & ((self.patience is None) | s.survey.blocked), int(Status.STALLED), status)
        status = xp.where(idle & (promise <= noise) & ~s.survey.blocked, int(Status.CONVERGED), status)
        return self._in(s._replace(quiet=0 * s.quiet, patience=s.patience * (2 if self.patience else 1)), status)
