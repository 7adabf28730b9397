"""The curvature of a loss, from central differences of its gradient.

The first pass probes the parameters one by one. Each later pass probes along the eigenvectors of the one before, where
the Hessian is close to the identity however ill-conditioned it is, and with longer steps. The survey ends when two
passes agree, which they do not if the loss is rough. A probe along which the loss is not quadratic is kept apart.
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
_PASSES = 6
_AGREEMENT = 0.1  # between two passes, relatively
_GROWTH = 30  # of the curvature along a probe from one pass to the next
_ENOUGH_NATS = 0.03  # of that curvature, from which it only doubles
LONG = 1e3  # times the first pass's lengths: beyond that, rounding may pass for a change of the loss


class Curvature(NamedTuple):
    """The inverse Hessian is modesᵀ modes, if all are determined."""

    modes: Rows
    determined: Mask  # the loss is clearly a rising quadratic along the mode
    flat: Mask  # it may be level
    sinking: Mask  # it falls as a logarithm does, with no end in sight
    scales: Vector  # each parameter's deviation with the others held, or zero if the loss ignores it
    bound: Bool[Any, " n"]  # the logarithms whose optimum is infinite
    rough: Flag  # whether the passes never agreed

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
            found=Curvature(modes, none, none, none, 0 * x, xp.zeros(len(x), bool), no),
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
            steps=steps,
            wanted=wanted,
            probe=Probe.along(site, steps[0]),
            hasty=hasty,
            found=self.found,
        )

    def trial(self, site: Site) -> Vector:
        return self.probe.end(site, self.behind)

    def turn(self, site: Site, new: Point) -> "Survey":
        """Take in the loss at `trial`."""
        s = when(self.behind, lambda s: _with_both_ends(site, s, new), self)
        return s._replace(ahead=new, behind=~self.behind)


def _with_both_ends(site: Site, s: Survey, behind: Point) -> Survey:
    longest = site.xp.where(s.passes == 0, site.reach / site.eps, s.lengths * min(site.eps**-0.75, 1e6))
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
    agrees: Flag  # with the pass before


def _sort(site: Site, s: Survey) -> _Sorted:
    xp, steps = site.xp, s.steps * site.space.free
    hessian, slopes, logs = steps @ s.seen.change.T, steps @ site.here.gradient, (steps * site.space.logarithmic).max(1)
    curvatures = xp.diagonal(hessian)
    sizes, measured = abs(curvatures), s.seen.quadratic & (curvatures != 0)
    measured &= (s.passes == 0) | (sizes > s.wanted / 100) | (logs > 0)  # or even the longest step was too short
    sinking = measured & (logs > 0) & (xp.where(curvatures > 0, abs(slopes), slopes) * logs > 0.25 * sizes)

    # Two things give away a direction that seemed flat and is. Along a level valley that bends, the gradient across it
    # is even in the step. And along a very long step, even the rounding of the gradient is large.
    known, suspect, roots = s.found.determined & (s.passes > 0), s.found.flat & (s.passes > 0), xp.sqrt(sizes)
    errors = abs(steps @ s.seen.bend.T)
    errors = over(xp.maximum(xp.maximum(errors, errors.T), abs(hessian - hessian.T)), roots[:, None] * roots)
    coupled = measured & ~sinking & ~(suspect & ((errors * known).max(1) >= CROOKED))

    # Each step is a multiple of the last pass's mode, which says what its curvature should be.
    multiples = over(abs(steps / s.lengths).max(1), abs(s.found.modes / s.lengths).max(1))
    misses = abs(over(hessian, multiples[:, None] * multiples) - xp.eye(len(steps))) * (known[:, None] & known)
    unexplained = ~(coupled | sinking | suspect) & (sizes > s.wanted / 30) & (logs < 0.5)
    unexplained &= (over(abs(hessian.T), roots[:, None] * roots) * coupled).max(1) > _AGREEMENT  # so it would matter
    agrees = (misses.max() < _AGREEMENT) & ~unexplained.any() & (s.passes > 0)

    # Where there is little curvature, the units still bound a Newton step.
    units = xp.sqrt(xp.maximum(sizes, abs(slopes) * xp.maximum(abs(site.strides(steps)).max(1), 0.25 * ~measured)))
    # At a saddle such as xy, the loss is level along a step whose end still changes the gradient.
    crossed = over(abs(hessian), xp.where(units > 0, units, xp.sqrt(abs(hessian)).T).T).max(0)
    coupled, units = coupled | ((units == 0) & (crossed > 0)), xp.where(units > 0, units, crossed)
    scaled = xp.clip(xp.nan_to_num(over(hessian, units[:, None] * units)), -2, 2) * (coupled[:, None] & coupled)
    return _Sorted(scaled, units, curvatures, coupled, sinking, agrees)


def _after_pass(site: Site, s: Survey) -> Survey:
    """The curvature from a whole pass, and the directions of the next."""
    xp, first, whole = site.xp, s.passes == 0, len(s.lengths) <= MOST_SURVEYED
    scaled, units, curvatures, coupled, sinking, agrees = _sort(site, s)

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
    flat |= (weights @ (~coupled & ~sinking & s.found.flat) > 0.5) & ~first

    scales, bound, lengths = site.reach * site.space.free, s.found.bound, s.lengths
    if whole:
        own = abs(xp.diagonal(s.steps))
        level_until_far_up = (own > 0.5) & (curvatures > s.wanted / 30)
        found = over(own, xp.sqrt(abs(curvatures))), site.space.logarithmic & (sinking | level_until_far_up), own
        scales, bound, lengths = choose(first, found, (s.found.scales, bound, lengths))

    # A mode is no finer than the floats allowed its parts to be.
    wanted = weights**2 @ xp.maximum(s.wanted, curvatures * coupled * first)
    wanted *= xp.clip(over(_ENOUGH_NATS, wanted), 2, _GROWTH)
    resolved = (determined | ~mixed).all() & (determined.sum() <= s.found.determined.sum())

    hasty = s.hasty & ((modes @ site.here.gradient) ** 2 @ ~flat > VISIBLE * s.wanted.max())
    return s._replace(
        steps=modes * xp.where(mixed, xp.sqrt(wanted), weights @ xp.where(units > 0, units, 1))[:, None],
        wanted=wanted,
        lengths=lengths,
        passes=s.passes + 1,
        blocked=s.blocked | (s.seen.blocked | (s.seen.steep & first)).any(),
        hasty=hasty,
        done=(agrees & (resolved | (s.passes >= 3))) | hasty | (s.passes + 1 == _PASSES) | (not whole),
        found=Curvature(modes, determined, flat, weights @ sinking > 0.5, scales, bound, ~agrees),
    )


def _clear_of(flat: Mask, modes: Rows, units: Vector) -> Rows:
    """The other modes with no part along the flat ones. A long probe lends them such a part, since it costs nothing."""
    xp = namespace(modes)
    along = over(modes / units, abs(modes / units).max(1, keepdims=True)) * flat[:, None]
    gram = along @ along.T + xp.diag(xp.where(flat, len(flat) * xp.finfo(modes.dtype).eps, 1))
    return modes - (xp.linalg.solve(gram, along @ (modes / units).T).T @ along) * units * ~flat[:, None]
