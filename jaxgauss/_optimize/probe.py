"""One central difference of a loss's gradient, whose step adapts until the loss curves along it by a wanted amount.

Where the loss is not a rising quadratic, the step grows until the loss visibly changes. That finds the way off a
saddle, and back up for a logarithm that has sunk to where the loss is level.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from .either import over
from .site import Flag, Point, Scalar, Site, Vector

CROOKED = 0.3  # how far from linear the gradient may be along a step, relatively
VISIBLE = 1e3  # times the wanted curvature: a change that the loss's own value shows
_TRIES = 30
_LEAST_ULPS = 64
_STRAIGHT_LOG = 0.07  # a step within which a logarithm acts as a straight line
_LOG_INCREMENT = 2.5  # beyond that, a logarithm's step changes by this much at a time
_LONGEST_LOG = 60


class Probe(NamedTuple):
    step: Vector
    tries: Int[Any, ""]
    shrunk: Flag  # once it has, it never grows again
    undefined: Flag  # whether it has met a place where the loss is not finite

    @staticmethod
    def along(site: Site, direction: Vector) -> "Probe":
        no = site.xp.zeros((), bool)
        step = _stretched(site, direction, _straight(site, direction, 1))
        return Probe(step, site.xp.zeros((), np.int32), no, no)

    def end(self, site: Site, behind: Flag) -> Vector:
        step = self.step * site.space.free
        return site.here.x + site.xp.where(behind, -_backward_share(site, step), 1) * step


class Difference(NamedTuple):
    change: Vector  # half the difference of the gradients at the two ends
    bend: Vector  # their mean, less the gradient at the centre
    quadratic: Flag
    blocked: Flag  # whether the loss falls along the step into a place where it is not finite
    steep: Flag  # whether it falls visibly, with no rising quadratic to say how far


def _logs(site: Site, step: Vector) -> Scalar:
    return abs(step * site.space.logarithmic).max()


def _straight(site: Site, step: Vector, factor: Any) -> Scalar:
    """A factor on the step, cut to where its logarithms act as straight lines."""
    return factor / site.xp.maximum(1, factor * _logs(site, step) / _STRAIGHT_LOG)


def _least_factor(site: Site, step: Vector) -> Scalar:
    size = site.xp.where(site.size > 0, site.size, site.eps)
    return over(_LEAST_ULPS * site.eps, abs(step / size).max())


def _backward_share(site: Site, step: Vector) -> Scalar:
    """Far down a logarithm there is nothing to see, and the loss may well be refused."""
    return 1 / site.xp.maximum(2 * (step * site.space.logarithmic).max(), 1)


def _stretched(site: Site, step: Vector, factor: Any) -> Vector:
    """The step points up its logarithms, and is rounded so that the parameters' dtype holds both its ends."""
    xp, size, logs = site.xp, abs(site.here.x), step * site.space.logarithmic
    step = step * xp.maximum(factor, _least_factor(site, step)) * xp.where(logs.max() < -logs.min(), -1, 1)
    return xp.sign(step) * (site.rounded(size + abs(step)) - size)


def judge(
    site: Site, probe: Probe, ahead: Point, behind: Point, wanted: Scalar, longest: Vector
) -> tuple[Difference, Flag, Probe]:
    """What the probe's two ends show, whether another length should be tried, and the probe of that length."""
    xp, here, step = site.xp, site.here, probe.step * site.space.free
    finite, back = ahead.finite & behind.finite, _backward_share(site, step)
    change = xp.where(finite, (ahead.gradient - behind.gradient) / (1 + back), 0)
    bend = xp.where(finite, ahead.gradient - here.gradient - change, 0)
    curvature, slope = step @ change, abs(step @ here.gradient)
    quadratic = (abs(step @ bend) < CROOKED * abs(curvature)) & (back == 1)
    rising, fitting = quadratic & (curvature > 0), xp.sqrt(over(wanted, abs(curvature)))
    visible = (abs(ahead.value + behind.value - 2 * here.value) > VISIBLE * wanted) | (
        slope * site.share > 0.1 * wanted
    )

    logs = _logs(site, step)
    increment = _LOG_INCREMENT / xp.maximum(logs, 1e-3)
    up = xp.where(rising & (fitting < 100), _straight(site, step, fitting), xp.where(rising, 100, 10))
    up = xp.minimum(up, xp.where(logs > 0.9 * _STRAIGHT_LOG, 1 + increment, _straight(site, step, up)))
    up = xp.minimum(up, over(1, abs(step / xp.where(site.space.logarithmic, _LONGEST_LOG, longest)).max()))
    short = xp.where(rising, fitting > 5, ~visible) & finite & ~probe.shrunk & (up > 1.03)

    down = xp.where(rising, xp.maximum(fitting, 1e-3), xp.where(finite, xp.clip(10 * fitting**0.5, 0.01, 0.3), 0.1))
    long = ~finite | (abs(curvature) > xp.where(rising, 30, VISIBLE**2) * wanted)
    long |= ~quadratic & visible & (curvature > 0) & (probe.shrunk | (probe.tries == 0))  # it may be so nearer in
    long &= _least_factor(site, step) < 0.7

    undefined, factor = probe.undefined | ~finite, xp.where(long, xp.maximum(down, 1 - increment), up)
    falls = ~rising & undefined & (slope > 2 * abs(curvature)), ~rising & (slope > VISIBLE * wanted)
    return (
        Difference(change, bend, quadratic, *falls),
        (short | long) & (probe.tries < _TRIES) & step.any(),
        Probe(_stretched(site, probe.step, factor), probe.tries + 1, probe.shrunk | long, undefined),
    )
