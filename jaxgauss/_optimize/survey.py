"""The curvature of a loss, from central differences of its gradient.

The first pass probes the parameters one by one. If the Hessian that it finds is too ill-conditioned for the accuracy of
the differences, the next pass probes along its eigenvectors, where it is close to the identity. A probe along which the
loss is not quadratic is kept apart from the others.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .either import choose, namespace, over, when, with_row
from .probe import CROOKED, VISIBLE, Difference, Probe, judge
from .site import Flag, Point, Scalar, Site, Vector

Rows = Float[Any, "k n"]
Mask = Bool[Any, " k"]

MOST_SURVEYED = 500  # parameters; beyond that, two probes along the gradient only judge convergence
_PASSES = 5
_ACCURACY = 0.005  # that is sought of the Hessian, relatively, in every direction
_MOST_NATS = 0.03  # of curvature along a probe that is lengthened for that


class Curvature(NamedTuple):
    """The inverse Hessian is modesᵀ modes, if all are determined."""

    modes: Rows
    determined: Mask  # the loss is clearly a rising quadratic along the mode
    flat: Mask  # it may be level
    sinking: Mask  # it falls as a logarithm does, with no end in sight
    scales: Vector  # each parameter's deviation with the others held, or zero if the loss ignores it
    bound: Bool[Any, " n"]  # the logarithms whose optimum is minus infinity

    def magnitude(self, site: Site) -> Scalar:
        """The size of the terms behind the loss, whose own value may be near zero by chance."""
        size, counted = abs(site.here.value), site.space.logarithmic & (len(self.scales) <= MOST_SURVEYED)
        return size + site.xp.minimum((over(counted, self.scales) ** 2).sum(), 100 * size)


class Survey(NamedTuple):
    steps: Rows  # of this pass's probes, which are only directions from `row` on
    wanted: Float[Any, " k"]  # the curvature along each
    seen: Difference  # with a row for each
    lengths: Vector  # of the first pass's probes
    row: Int[Any, ""]
    probe: Probe
    ahead: Point  # its first end
    behind: Flag  # whether its second end is next
    passes: Int[Any, ""]
    blocked: Flag  # whether the loss still falls where it is not smooth, or not finite
    hasty: Flag  # whether it may end after one pass, if that finds the minimum far off; afterwards, whether it did
    done: Flag
    found: Curvature

    @staticmethod
    def blank(site: Site) -> "Survey":
        xp, x = site.xp, site.here.x
        rows = len(x) if len(x) <= MOST_SURVEYED else 2
        steps, changes, bends, modes = (xp.zeros((rows, len(x)), x.dtype) for _ in range(4))
        quadratic, blocked, steep, none = (xp.zeros(rows, bool) for _ in range(4))
        zero, no = xp.zeros((), np.int32), xp.zeros((), bool)
        return Survey(
            steps=steps,
            wanted=xp.zeros(rows, x.dtype),
            seen=Difference(changes, bends, quadratic, blocked, steep),
            lengths=site.share**0.5 * site.reach,
            row=zero,
            probe=Probe(0 * x, zero, no, no),
            ahead=site.here,
            behind=no,
            passes=zero,
            blocked=no,
            hasty=no,
            done=no,
            found=Curvature(modes, none, none, none, 0 * x, xp.zeros(len(x), bool)),
        )

    def anew(self, site: Site, hasty: Flag) -> "Survey":
        """The next survey, which starts from the lengths that this one found."""
        xp, gradient, blank = site.xp, site.here.gradient * site.space.free, Survey.blank(site)
        if len(gradient) <= MOST_SURVEYED:
            steps = xp.diag(self.lengths)
        else:
            steps = xp.stack([gradient, gradient * site.reach**2])
            steps = site.share**0.5 * over(steps, abs(steps / site.reach).max(1, keepdims=True))
        wanted = blank.wanted + site.share * self.found.magnitude(site)
        return blank._replace(
            steps=steps, wanted=wanted, probe=Probe.along(site, steps[0]), hasty=hasty, found=self.found
        )

    def trial(self, site: Site) -> Vector:
        return self.probe.end(site, self.behind)

    def turn(self, site: Site, new: Point) -> "Survey":
        """Take in the loss at `trial`."""
        s = when(self.behind, lambda s: _with_both_ends(site, s, new), self)
        return s._replace(ahead=new, behind=~self.behind)


def _with_both_ends(site: Site, s: Survey, behind: Point) -> Survey:
    longest = site.xp.where(s.passes == 0, site.reach / site.eps, s.lengths * min(site.eps**-0.75, 1e8))
    difference, again, probe = judge(site, s.probe, s.ahead, behind, s.wanted[s.row], longest)

    def record(s: Survey) -> Survey:
        seen = Difference._make(with_row(rows, s.row, row) for rows, row in zip(s.seen, difference, strict=True))
        s = s._replace(steps=with_row(s.steps, s.row, s.probe.step), seen=seen, row=(s.row + 1) % len(s.steps))
        s = when(s.row == 0, lambda s: _after_pass(site, s), s)
        return s._replace(probe=Probe.along(site, s.steps[s.row]))

    return when(~again, record, s._replace(probe=choose(again, probe, s.probe)))


class _Sorted(NamedTuple):
    """A pass's Hessian, over its probes."""

    scaled: Float[Any, "k k"]  # to a unit diagonal, and zero beside the probes that are not coupled
    units: Float[Any, " k"]  # of that scaling
    curvatures: Float[Any, " k"]
    coupled: Mask
    sinking: Mask


def _sort(site: Site, s: Survey) -> _Sorted:
    xp, steps = site.xp, s.steps * site.space.free
    hessian, slopes, logs = steps @ s.seen.change.T, steps @ site.here.gradient, (steps * site.space.logarithmic).max(1)
    curvatures = xp.diagonal(hessian)
    sizes, measured = abs(curvatures), s.seen.quadratic & (curvatures != 0)
    measured &= (s.passes == 0) | (sizes > s.wanted / 100) | (logs > 0)  # or even the longest step was too short
    # Along a level valley that bends, the gradient across it is even in the step.
    across = over(abs(steps @ s.seen.bend.T) * measured[:, None], xp.sqrt(sizes)[:, None]).max(0)
    sinking = measured & (logs > 0) & (slopes * logs > 0.25 * sizes)
    coupled = measured & (across < CROOKED * xp.sqrt(sizes)) & ~sinking

    # Where there is little curvature, the units still bound a Newton step.
    units = xp.sqrt(xp.maximum(sizes, abs(slopes) * xp.maximum(abs(site.strides(steps)).max(1), 0.25 * ~measured)))
    # At a saddle such as xy, the loss is level along a step whose end still changes the gradient.
    crossed = over(abs(hessian), xp.where(units > 0, units, xp.sqrt(abs(hessian)).T).T).max(0)
    coupled, units = coupled | ((units == 0) & (crossed > 0)), xp.where(units > 0, units, crossed)
    scaled = xp.clip(xp.nan_to_num(over(hessian, units[:, None] * units)), -2, 2) * (coupled[:, None] & coupled)
    return _Sorted(scaled, units, curvatures, coupled, sinking)


def _after_pass(site: Site, s: Survey) -> Survey:
    """The curvature from a whole pass, and the directions of the next."""
    xp, first, whole = site.xp, s.passes == 0, len(s.lengths) <= MOST_SURVEYED
    scaled, units, curvatures, coupled, sinking = _sort(site, s)

    # What is apart gets an eigenvalue of its own, above the others, so that no eigenvector mixes it in.
    apart = xp.diag(xp.where(coupled, 0, 4 * len(units) + xp.arange(len(units))))
    values, vectors = xp.linalg.eigh(0.5 * (scaled + scaled.T) + apart)
    weights = abs(vectors).T
    mixed = weights @ coupled > 0.5
    # A first pass resolves eigenvalues down to the accuracy of its differences. A later one expects the identity.
    least = xp.where(first, max(300 * site.eps / site.share**0.5, 1e-4), 0.25)
    determined, flat = mixed & (values > least), mixed & (abs(values) <= least)
    sizes = xp.maximum(xp.where(mixed, abs(values), 1), 0.1 * least)
    modes = vectors.T @ (s.steps / xp.where(units > 0, units, 1)[:, None]) / xp.sqrt(sizes)[:, None]
    modes = when(~first, lambda modes: _clear_of(flat, modes, s.lengths), modes)
    flat |= (weights @ (~coupled & ~sinking) > 0.5) & ~first

    scales, bound, lengths = site.reach * site.space.free, s.found.bound, s.lengths
    if whole:
        own = abs(xp.diagonal(s.steps))
        level_until_far_up = (own > 0.5) & (curvatures > s.wanted / 30)
        found = over(own, xp.sqrt(abs(curvatures))), site.space.logarithmic & (sinking | level_until_far_up), own
        scales, bound, lengths = choose(first, found, (s.found.scales, bound, lengths))

    # A mode is no finer than the floats allowed its parts to be.
    wanted = weights**2 @ xp.maximum(s.wanted, curvatures * coupled * first)
    # The differences are about as wrong as they are asymmetric, and longer steps drown that noise.
    error = abs(scaled - scaled.T).max() / xp.sqrt(sizes.min())
    most = xp.minimum(VISIBLE * site.share * s.found.magnitude(site), _MOST_NATS)
    noisy = (error > 3 * _ACCURACY) & (wanted < 0.5 * most) & mixed
    wanted = xp.where(noisy, xp.minimum(wanted * (error / _ACCURACY) ** 2, most), wanted)

    hasty = s.hasty & ((modes @ site.here.gradient) ** 2 @ ~flat > VISIBLE * s.wanted.max())
    return s._replace(
        steps=modes * xp.where(mixed, xp.sqrt(wanted), weights @ xp.where(units > 0, units, 1))[:, None],
        wanted=wanted,
        lengths=lengths,
        passes=s.passes + 1,
        blocked=s.blocked | (s.seen.blocked | (s.seen.steep & first)).any(),
        hasty=hasty,
        done=((determined | ~mixed) & ~noisy).all() | hasty | (s.passes + 1 == _PASSES) | (not whole),
        found=Curvature(modes, determined, flat, weights @ sinking > 0.5, scales, bound),
    )


def _clear_of(flat: Mask, modes: Rows, units: Vector) -> Rows:
    """The other modes with no part along the flat ones. A long probe lends them such a part, since it costs nothing."""
    xp = namespace(modes)
    along = over(modes / units, abs(modes / units).max(1, keepdims=True)) * flat[:, None]
    gram = along @ along.T + xp.diag(xp.where(flat, len(flat) * xp.finfo(modes.dtype).eps, 1))
    return modes - (xp.linalg.solve(gram, along @ (modes / units).T).T @ along) * units * ~flat[:, None]
