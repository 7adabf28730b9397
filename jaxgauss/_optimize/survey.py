"""The curvature of a loss, from central differences of its gradient.

Each probe's length adapts until the loss curves along it by a set share of its own size, so no scale is assumed. The
first pass probes the parameters one by one. If the Hessian that it finds is too ill-conditioned for the accuracy of
the differences, the next pass probes along its eigenvectors, where it is close to the identity.

A probe along which the loss is not quadratic is kept apart from the others. It grows until the loss visibly changes,
which finds the way off a saddle, and back up for a logarithm that has sunk to where the loss is level.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .. import _kernels as la
from .either import choose, namespace, when, with_row

MOST_SURVEYED = 500  # parameters; beyond that, two probes along the gradient only judge convergence
_PASSES = 5
_TRIES = 30  # lengths of one probe
_LEAST_ULPS = 64  # of a probe's length
_CROOKED = 0.3  # how far from linear the gradient may be along a probe, relatively
_STRAIGHT_LOG, _LONGEST_LOG = 0.07, 60
_MOST_NATS = 0.03  # of a probe that is lengthened for the sake of the standard errors
_STRIDE = 3


class Point(NamedTuple):
    x: Any
    value: Any
    gradient: Any


class Space(NamedTuple):
    """What is known of each parameter."""

    start: Any
    unitless: Any
    logarithmic: Any  # a logarithm, whose optimum may be minus infinity
    free: Any  # false if the user's optimiser holds it fixed


class Curvature(NamedTuple):
    """The inverse Hessian is modesᵀ modes, if all are determined."""

    modes: Any  # (k, n)
    determined: Any  # (k,): whether the loss is clearly a rising quadratic along a mode
    flat: Any  # (k,): whether it may be level
    sinking: Any  # (k,): whether it falls as a logarithm does, with no end in sight
    scales: Any  # (n,): each parameter's deviation with the others held, or zero if the loss ignores it
    bound: Any  # (n,): the logarithms whose optimum is minus infinity


class Survey(NamedTuple):
    probes: Any  # (k, n)
    changes: Any  # (k, n): half the difference of the gradients at a probe's two ends
    bends: Any  # (k, n): their mean, less the gradient at the centre
    quadratic: Any  # (k,)
    lengths: Any  # (n,): of the first pass's probes
    energy: Any  # (k,): the curvature that each probe should have
    ahead: Point  # the end of this probe that was evaluated first
    row: Any
    behind: Any  # whether the other end is being evaluated
    tries: Any
    shrunk: Any
    passes: Any
    blocked: Any  # whether the loss still falls where it is not smooth, or not finite
    undefined: Any  # whether this probe has met such a place
    hasty: Any  # whether it may end after one pass, if that finds the minimum far off; afterwards, whether it did
    done: Any
    found: Curvature


class Surveyor:
    """The rules of a survey about one point, for parameters in `dtype`. Its arithmetic is in the working precision."""

    def __init__(self, space: Space, here: Point, dtype: np.dtype) -> None:
        self.space, self.here, self.dtype, self.xp = space, here, dtype, namespace(here.x)
        self.eps = float(jnp.finfo(dtype).eps)
        self.share = max(self.eps, 1e-10)  # a finer one would trust the gradient of an inner iteration too far
        self.least_eigenvalue = max(300 * self.eps / self.share**0.5, 1e-4)
        self.whole = len(here.x) <= MOST_SURVEYED

    @property
    def reach(self) -> Any:
        """A length for each parameter where nothing suggests one."""
        size = abs(self.here.x)
        return self.xp.where(self.space.logarithmic | (size == 0) | (self.space.unitless & (size < 1)), 1, size)

    def strides(self, moves: Any) -> Any:
        """Moves as shares of the most that one step may change each coordinate that has no units."""
        return moves * self.space.unitless / (_STRIDE * self.reach)

    @property
    def size(self) -> Any:
        """What a parameter's spacing is relative to. The start stands in where the optimum is zero."""
        return abs(self.here.x) + self.xp.where(self.space.unitless, 1, self.eps * abs(self.space.start))

    def blank(self) -> Survey:
        xp, (x, value, _) = self.xp, self.here
        rows = len(x) if self.whole else 2
        none, count, no = xp.zeros(rows, bool), xp.zeros((), np.int32), xp.zeros((), bool)
        modes, *tables = (xp.zeros((rows, len(x)), x.dtype) for _ in range(4))
        found = Curvature(modes, none, none, none, 0 * x, xp.zeros(len(x), bool))
        lengths = self.share**0.5 * self.reach
        return Survey(
            *tables, none, lengths, value + none, self.here, count, no, count, no, count, no, no, no, no, found
        )

    def magnitude(self, found: Curvature) -> Any:
        """The size of the terms behind the loss, whose own value may be near zero by chance."""
        counted = self.space.logarithmic & (found.scales > 0) & self.whole
        curvature = (counted / self.xp.where(counted, found.scales, 1) ** 2).sum()
        return abs(self.here.value) + self.xp.minimum(curvature, 100 * abs(self.here.value))

    def begin(self, last: Survey, hasty: Any) -> Survey:
        xp, gradient = self.xp, self.here.gradient * self.space.free
        if self.whole:
            probes = xp.diag(last.lengths)
        else:
            probes = xp.stack([gradient, gradient * self.reach**2])
            probes = self.share**0.5 * _over(probes, abs(probes / self.reach).max(1, keepdims=True))
        energy = self.share * self.magnitude(last.found) + 0 * last.energy
        return self._first_try(self.blank()._replace(probes=probes, energy=energy, hasty=hasty, found=last.found))

    def _first_try(self, s: Survey) -> Survey:
        no = self.xp.zeros((), bool)
        return self._stretched(
            s._replace(tries=0 * s.tries, shrunk=no, undefined=no), self._within_logs(s.probes[s.row], 1)
        )

    def _within_logs(self, probe: Any, factor: Any) -> Any:
        """The factor on a probe, cut to where a logarithm still acts as a straight line."""
        return factor / self.xp.maximum(1, factor * abs(probe * self.space.logarithmic).max() / _STRAIGHT_LOG)

    def _stretched(self, s: Survey, factor: Any) -> Survey:
        """The probe points up its logarithms, and is rounded so that the parameters' dtype holds both its ends."""
        xp, x, probe = self.xp, self.here.x, s.probes[s.row]
        logs = probe * self.space.logarithmic
        probe = probe * xp.maximum(factor, self._shortest(probe)) * xp.where(logs.max() < -logs.min(), -1, 1)
        probe = xp.sign(probe) * (self.rounded(abs(x) + abs(probe)) - abs(x))
        return s._replace(probes=with_row(s.probes, s.row, probe), behind=xp.zeros((), bool))

    def rounded(self, x: Any) -> Any:
        return x.astype(self.dtype).astype(x.dtype) if self.xp is np else la.rounded(x, self.dtype).astype(x.dtype)

    def _shortest(self, probe: Any) -> Any:
        """The least factor on a probe that the floats can resolve."""
        size = self.xp.where(self.size > 0, self.size, self.eps)
        return _over(_LEAST_ULPS * self.eps, abs(probe / size).max())

    def _back(self, probe: Any) -> Any:
        """The share of a probe that is taken backwards. Far down a logarithm, the loss may well be refused."""
        return 1 / self.xp.maximum(2 * (probe * self.space.logarithmic).max(), 1)

    def trial(self, s: Survey) -> Any:
        probe = s.probes[s.row] * self.space.free
        return self.here.x + self.xp.where(s.behind, -self._back(probe), 1) * probe

    def turn(self, s: Survey, new: Point) -> Survey:
        """Take in the loss at `trial`."""
        judged = when(s.behind, lambda s: self._judged(s, new), s)
        return choose(s.behind, judged, s._replace(ahead=new, behind=~s.behind))

    def _judged(self, s: Survey, behind: Point) -> Survey:
        xp, here, ahead, probe = self.xp, self.here, s.ahead, s.probes[s.row] * self.space.free
        finite, back = is_finite(ahead) & is_finite(behind), self._back(probe)
        change = xp.where(finite, (ahead.gradient - behind.gradient) / (1 + back), 0)
        bend = xp.where(finite, ahead.gradient - here.gradient - change, 0)
        energy, slope = probe @ change, probe @ here.gradient
        quadratic = (abs(probe @ bend) < _CROOKED * abs(energy)) & (back == 1)
        rising, wanted = quadratic & (energy > 0), s.energy[s.row]

        visible = abs(ahead.value + behind.value - 2 * here.value) > 1e3 * wanted
        visible |= abs(slope) * self.share > 0.1 * wanted
        logs = abs(probe * self.space.logarithmic).max()
        stride = 2.5 / xp.maximum(logs, 1e-3)  # by which a variance changes about tenfold
        limits = xp.where(s.passes == 0, self.reach / self.eps, s.lengths * min(self.eps**-0.75, 1e8))
        room = _over(1, abs(probe / xp.where(self.space.logarithmic, _LONGEST_LOG, limits)).max())
        fitting = xp.sqrt(_over(wanted, abs(energy)))
        up = xp.where(rising & (fitting < 100), self._within_logs(probe, fitting), xp.where(rising, 100, 10))
        up = xp.minimum(
            xp.minimum(up, room), xp.where(logs > 0.9 * _STRAIGHT_LOG, 1 + stride, self._within_logs(probe, up))
        )
        short = xp.where(rising, fitting > 5, ~visible) & finite & ~s.shrunk & (up > 1.03)
        long = ~finite | (abs(energy) > xp.where(rising, 30, 1e6) * wanted)
        long |= ~quadratic & visible & (energy > 0) & (s.shrunk | (s.tries == 0))  # it may be quadratic nearer in
        long &= self._shortest(probe) < 0.7
        down = xp.where(rising, xp.maximum(fitting, 1e-3), xp.where(finite, xp.clip(10 * fitting**0.5, 0.01, 0.3), 0.1))
        down = xp.maximum(down, 1 - stride)

        again = (short | long) & (s.tries < _TRIES) & probe.any()
        s = s._replace(tries=s.tries + 1, shrunk=s.shrunk | long, undefined=s.undefined | ~finite)

        steep = (s.passes == 0) & (abs(slope) > 1e3 * wanted)

        def record(s: Survey) -> Survey:
            s = s._replace(
                changes=with_row(s.changes, s.row, change),
                bends=with_row(s.bends, s.row, bend),
                quadratic=xp.where(xp.arange(len(s.probes)) == s.row, quadratic, s.quadratic),
                blocked=s.blocked | (~rising & xp.where(s.undefined, abs(slope) > 2 * abs(energy), steep)),
                row=(s.row + 1) % len(s.probes),
            )
            s = when(s.row == 0, self._decomposed, s)
            return self._first_try(s)

        return when(~again, record, when(again, lambda s: self._stretched(s, xp.where(long, down, up)), s))

    def _decomposed(self, s: Survey) -> Survey:
        """The curvature from a whole pass, and the probes of the next."""
        xp, rows, probes = self.xp, len(s.probes), s.probes * self.space.free
        hessian, slopes = probes @ s.changes.T, probes @ self.here.gradient
        energies, logs = xp.diagonal(hessian), (probes * self.space.logarithmic).max(1)
        seen, roots = s.quadratic & (energies != 0), xp.sqrt(abs(energies))
        seen &= (s.passes == 0) | (abs(energies) > s.energy / 100) | (logs > 0)  # or even the longest was too short
        # Along a level valley that bends, the gradient across it is even in the step.
        across = _over(abs(probes @ s.bends.T) * seen[:, None], roots[:, None]).max(0)
        sinking = seen & (logs > 0) & (slopes * logs > 0.25 * abs(energies))
        coupled = seen & (across < _CROOKED * roots) & ~sinking
        strides = xp.maximum(abs(self.strides(probes)).max(1), 0.25 * ~seen)
        units = xp.sqrt(xp.maximum(abs(energies), abs(slopes) * strides))
        # At a saddle such as xy, the loss is level along a probe whose end still changes the gradient.
        crossed = _over(abs(hessian), xp.where(units > 0, units, xp.sqrt(abs(hessian)).T).T).max(0)
        coupled, units = coupled | ((units == 0) & (crossed > 0)), xp.where(units > 0, units, crossed)

        # What is apart gets an eigenvalue of its own, above the others, so that no eigenvector mixes it in.
        apart = xp.diag(xp.where(coupled, 0, 4 * rows + xp.arange(rows)))
        scaled = xp.clip(xp.nan_to_num(_over(hessian, units[:, None] * units)), -2, 2) * (coupled[:, None] & coupled)
        values, vectors = xp.linalg.eigh(0.5 * (scaled + scaled.T) + apart)
        least = xp.where(s.passes == 0, self.least_eigenvalue, 0.25)  # a later pass expects the identity
        weights = abs(vectors).T
        together, alive = weights @ coupled > 0.5, weights @ (units > 0) > 0.5
        values = xp.where(together, values, 1)
        modes = vectors.T @ (s.probes / xp.where(units > 0, units, 1)[:, None])
        modes = modes / xp.sqrt(xp.maximum(abs(values), 0.1 * least))[:, None]
        determined, flat = together & (values > least), together & (abs(values) <= least)
        modes = when(s.passes > 0, lambda modes: _across(modes, flat, s.lengths), modes)

        flat |= (weights @ (~coupled & ~sinking) > 0.5) & (s.passes > 0)
        found = s.found._replace(modes=modes, determined=determined, flat=flat, sinking=weights @ sinking > 0.5)
        if self.whole:
            lengths, rises = abs(xp.diagonal(s.probes)), energies > s.energy / 30
            bound = self.space.logarithmic & (sinking | (rises & (logs > 0.5)))
            first = found._replace(scales=_over(lengths, roots), bound=bound), lengths
        else:
            first = found._replace(scales=self.reach * self.space.free), s.lengths
        found, lengths = choose(s.passes == 0, first, (found, s.lengths))
        # A mode is no finer than the floats allowed its parts to be.
        energy = weights**2 @ xp.maximum(s.energy, energies * coupled * (s.passes == 0))
        # The differences are about as wrong as they are asymmetric. Longer probes drown that noise.
        error = abs(scaled - scaled.T).max() / xp.sqrt(xp.maximum(abs(values).min(), 0.1 * least))
        most = xp.minimum(1e3 * self.share * self.magnitude(s.found), _MOST_NATS)
        noisy = (error > 0.015) & (energy < 0.5 * most) & together
        energy = xp.where(noisy, xp.minimum(energy * (error / 0.005) ** 2, most), energy)
        hasty = s.hasty & (((modes @ self.here.gradient) ** 2) @ ~flat > 1e3 * s.energy.max())
        return s._replace(
            hasty=hasty,
            probes=modes * xp.where(together, xp.sqrt(energy), xp.where(alive, weights @ units, 1))[:, None],
            energy=energy,
            lengths=lengths,
            passes=s.passes + 1,
            done=((determined | ~together).all() & ~noisy.any()) | hasty | (s.passes + 1 == _PASSES) | (not self.whole),
            found=found,
        )


def _across(modes: Any, flat: Any, units: Any) -> Any:
    """The other modes with no part along the `flat` ones. A long probe lends them such a part, as it costs nothing."""
    xp = namespace(modes)
    along = _over(modes / units, abs(modes / units).max(1, keepdims=True)) * flat[:, None]
    gram = along @ along.T + xp.diag(xp.where(flat, len(flat) * xp.finfo(modes.dtype).eps, 1))
    return modes - (xp.linalg.solve(gram, along @ (modes / units).T).T @ along) * units * ~flat[:, None]


def is_finite(point: Point) -> Any:
    xp = namespace(point.x)
    return xp.isfinite(point.value) & xp.isfinite(point.gradient).all() & xp.isfinite(point.x).all()


def _over(a: Any, b: Any) -> Any:
    """a / b, and zero where b is."""
    xp = namespace(b)
    return xp.where(b > 0, a / xp.where(b > 0, b, 1), 0)
