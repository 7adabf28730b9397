"""Maximum likelihood for the sensor model, by scoring with the variances kept at or above zero.

Each step maximises the quadratic model of the evidence exactly, within bounds. That takes about ten passes over
the readings where a gradient method takes hundreds, and it finds a zero variance where a search over
logarithms would only drift towards it.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy import linalg, optimize

from .pooling import Pool
from .sensor_model import Layout, Parameters, SensorModel
from .system import Matrix, Posterior, Vector

Mask = Bool[np.ndarray, " k"]

# How far to go, in nats still to gain for each thousand readings. The coarsest leaves the predictions of the readings
# a twentieth of a deviation off, which is near enough to tell gross outliers by.
EXACTLY, ROUGHLY, COARSELY = 1e-11, 0.01, 3.0

_SHRINK = 30  # the most that one step may divide a variance by
_NEGLIGIBLE = 1e-7  # of the variance that the other sensors leave in an item
_FEW = 30  # readings, whose biases can make two sensors agree exactly by chance
_MEMORY = 20  # steps whose change of score corrects the information
_NEAR = 1.0  # nats still to gain, below which those steps are short enough to go by
_MANY = 20_000  # readings
_FAR, _NEARBY = 1.5, 0.002  # drifts
_CLOSE = 1e-4  # nats still to gain, from which the information serves the standard errors
_ROUNDING = 1e-5  # nats: a gain this small that no longer shrinks is the rounding of the score


class Goal(NamedTuple):
    """What is maximised, and over what."""

    model: SensorModel
    pool: Pool
    free: Mask
    relative: Bool[np.ndarray, " c"]  # the columns of the sensors' means of which only differences matter
    resolution: Vector  # the smallest of each variance that the digits of the readings can show


class Estimate(NamedTuple):
    x: Vector
    free: Mask
    at_zero: Mask  # for each variance
    posterior: Posterior
    measured: "Measured"
    converged: bool
    steps: int


def factor(information: Matrix) -> Matrix:
    """An upper Cholesky factor, steadied by a ridge the size of rounding, which does not move the optimum."""
    size = np.sqrt(np.abs(np.diag(information)))
    size[size == 0] = 1
    scaled, ridge = information / np.outer(size, size), 4 * len(size) * np.finfo(float).eps
    while True:
        try:
            return linalg.cholesky(scaled + ridge * np.eye(len(size))) * size
        except linalg.LinAlgError:
            ridge *= 100


def _corrected(information: Matrix, secants: Iterable[tuple[Vector, Vector]]) -> Matrix:
    """Damped BFGS updates, which matter when the data are unlike the model and scoring alone would crawl."""
    columns, signs = np.zeros((len(information), 0)), np.zeros(0)
    for step, fall in secants:
        expected = information @ step + columns @ (signs * (step @ columns))
        predicted, found = step @ expected, step @ fall
        trust = 1 if found >= min(0.2 * predicted, predicted) else 0.8 * predicted / (predicted - found)
        fall = trust * fall + (1 - trust) * expected
        if predicted > 0 and step @ fall > 0:  # false only by rounding
            columns, signs = np.c_[columns, fall / (step @ fall) ** 0.5, expected / predicted**0.5], np.r_[signs, 1, -1]
    return information + (columns * signs) @ columns.T


def _hold_sharpest(free: Bool[np.ndarray, "sensors c"], information: Matrix, relative: Mask) -> bool:
    """Where one sensor's mean is held still, make it a sharp sensor's, and say whether that changed `free`.

    Holding a coarse sensor's would leave the sharp ones free to move together, along a direction whose information is
    lost in the rounding of theirs.
    """
    changed = [k for k in np.flatnonzero(relative) if information[:, k].max() > 100 * information[~free[:, k], k][0]]
    for k in changed:
        free[:, k] = np.arange(len(free)) != information[:, k].argmax()
    return bool(changed)


def _moved(layout: Layout, x: Vector, free: Mask, step: Vector) -> Vector:
    """x + step, bent so that the means, loading × centre, move in a straight line where they are large."""
    moved = x.copy()
    moved[free] += step
    old, new = layout.split(x), layout.split(moved)
    bend = (new.loading - old.loading) * (new.centre - old.centre)
    new.loading[:] -= bend * new.centre / (1 + new.centre**2)
    return moved


def _bounded_step(factor: Matrix, score: Vector, lower: Vector) -> tuple[Vector, Mask]:
    """Maximise scoreᵀδ − ½‖factor δ‖² with the last entries of δ at least `lower`; also say which are at it."""
    target, k = linalg.solve_triangular(factor, score, trans=1), len(score) - len(lower)
    step = linalg.solve_triangular(factor, target)
    if (step[k:] > lower).all():
        return step, np.zeros(len(lower), bool)
    corner = factor[k:, k:]
    size = np.linalg.norm(corner, axis=0)
    slack = optimize.nnls(corner / size, target[k:] - corner @ lower, maxiter=30 * len(lower))[0] / size
    step[k:] = lower + slack
    step[:k] = linalg.solve_triangular(factor[:k, :k], target[:k] - factor[:k, k:] @ step[k:])
    return step, slack == 0


def _floor(goal: Goal, theta: Parameters, posterior: Posterior) -> Vector:
    """The variance below which a sensor decides every item that it reads, and so counts as exact."""
    model, (sensors, _) = goal.model, goal.model.layout.members.shape
    own, tested = model.variance_of_row, (model.variance_of_row >= 0) & (posterior.precision > 0)
    others = np.full(len(theta.var), np.inf)  # the least variance of what they predict, in units of this one's
    np.minimum.at(others, own[tested], 1 / (posterior.precision * posterior.var)[tested] - 1)
    floor = _NEGLIGIBLE * theta.var * np.where(others < np.inf, others, 0)

    units = theta.loading**2
    typical = np.median((theta.var[:sensors] / units)[model.column.sensor[:: len(model.column.sensor) // 1000 + 1]])
    least = np.where(model.count < _FEW, typical, 1e-3 * model.layout.members @ theta.var[sensors:])
    floor[:sensors] = np.maximum(floor[:sensors], _NEGLIGIBLE * units * least)
    return np.maximum(np.minimum(floor, theta.var), goal.resolution)


class Measured(NamedTuple):
    """The information at a point."""

    model: SensorModel
    x: Vector
    information: Matrix
    own: Vector  # the model's rough diagonal there

    @staticmethod
    def at(model: SensorModel, x: Vector, posterior: Posterior) -> "Measured":
        theta = model.layout.split(x)
        return Measured(model, x, model.information(theta, posterior), model.own_information(theta, posterior))

    def drift(self, layout: Layout, x: Vector) -> float:
        """How far the variances and loadings are from where it was measured, relatively."""
        old, new = layout.split(self.x), layout.split(x)
        return float(np.abs(np.log(np.r_[new.var / old.var, np.abs(new.loading / old.loading)])).max())


class Start(NamedTuple):
    """A point, with whatever an earlier search knows of it."""

    x: Vector
    measured: Measured | None = None
    posterior: Posterior | None = None


def _for_a_step(goal: Goal, x: Vector, measured: Measured, posterior: Posterior, score: Vector) -> Matrix:
    """The information, rescaled from where it was measured.

    Far from a variance's optimum, or for few readings, the expected information gives a better step than the average
    does. A variance near zero says nothing of its slopes, whose steps are therefore bounded.
    """
    layout, own = goal.model.layout, goal.model.own_information(goal.model.layout.split(x), posterior)
    with np.errstate(all="ignore"):
        scale, expected = own / measured.own, layout.split(measured.own / np.diag(measured.information)).var
        layout.split(scale).var[:] *= np.where(np.abs(np.log(expected)) > 0.25, expected, 1)
    scale, added = np.sqrt(np.where((scale > 0) & (scale < np.inf), scale, 1)), np.zeros(len(x))
    layout.split(added).noise[:] = np.abs(layout.split(score).noise)
    return goal.pool.added_to(measured.information * np.outer(scale, scale) + np.diag(added), x)


def maximise(goal: Goal, start: Start, within: float, max_steps: int, on_step: Callable[[float], None]) -> Estimate:
    """For many readings the information is measured anew only after a long way, and near the end."""
    model, layout, free, (x, measured, known) = goal.model, goal.model.layout, goal.free.copy(), start

    def visit(x: Vector, known: Posterior | None = None) -> tuple[Posterior, float, Vector]:
        posterior, (value, gradient) = known or model.posterior(layout.split(x)), goal.pool.log_prior(x)
        return posterior, posterior.log_evidence.sum() + value, model.score(layout.split(x), posterior) + gradient

    steps, previous, secants, size = 0, np.inf, deque(maxlen=_MEMORY), len(model.column.values)
    (posterior, value, score), learned = visit(x, known), layout.split(free).var
    tolerance, stale = max(size / 1000, 1) * within, False
    while True:
        theta = layout.split(x)
        if measured is None or stale or measured.drift(layout, x) > (_FAR if size > _MANY else 0):
            measured, stale = Measured.at(model, x, posterior), False
        if _hold_sharpest(
            layout.split(free).mean[:-1], layout.split(np.diag(measured.information)).mean[:-1], goal.relative
        ):
            secants.clear()
        curvature = _corrected(_for_a_step(goal, x, measured, posterior, score)[np.ix_(free, free)], secants)
        lower = np.maximum(theta.var / _SHRINK, _floor(goal, theta, posterior)) - theta.var
        step, at_bound = _bounded_step(factor(curvature), score[free], lower[learned])
        slope = score[free] @ step
        converged = slope < tolerance or (previous <= slope < _ROUNDING and not secants)
        outdated = measured.drift(layout, x) > _NEARBY or measured.model is not model
        if within == EXACTLY and slope < _CLOSE and outdated:
            stale = True
            continue
        if converged or steps >= max_steps or (layout.gain and theta.signal < _NEGLIGIBLE):
            break
        noise, length = 1e-12 * np.abs(posterior.log_evidence).sum() + 0.1 * _ROUNDING, 1.0
        while length > 1e-9:
            trial = _moved(layout, x, free, length * step)
            visited = visit(trial)
            end_slope = visited[2][free] @ (2 * (trial - x)[free] / length - step)  # along the bent path
            if visited[1] >= value - noise and end_slope >= -0.5 * slope:
                break
            length *= np.clip(slope / (slope - end_slope), 0.1, 0.6) if end_slope < 0 else 0.3
        else:
            if not secants and not measured.drift(layout, x):
                converged = slope < _ROUNDING
                break
            stale = True
            secants.clear()
            continue
        secants.append(((trial - x)[free], (score - visited[2])[free]))
        if slope > _NEAR or previous <= slope < _ROUNDING:
            secants.clear()
        stale = steps % _MEMORY == _MEMORY - 1
        x, (posterior, value, score), steps, previous = trial, visited, steps + 1, slope
        on_step(value)

    at_zero = np.zeros(len(learned), bool)
    at_zero[learned] = at_bound & converged
    return Estimate(x, free, at_zero, posterior, measured, bool(converged), steps)
