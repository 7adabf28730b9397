"""Maximum likelihood for the sensor model, by Fisher scoring with the variances kept at or above zero.

Each step maximises the quadratic model of the evidence exactly, within bounds. That takes about ten passes over
the readings where a gradient method takes hundreds, and it finds a zero variance where a search over
logarithms would only drift towards it.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy import linalg, optimize

from .sensor_model import Matrix, Parameters, Posterior, SensorModel, Vector

_SHRINK = 30  # the most that one step may divide a variance by
_NEGLIGIBLE = 1e-7  # of the variance that the other sensors leave in an item
_MEMORY = 20  # steps whose change of score corrects the information
_NEAR = 1.0  # nats still to gain, below which those steps are short enough to go by
_CONVERGED = 1e-11  # nats still to gain
_ROUNDING = 1e-5  # nats: a gain this small that no longer shrinks is the rounding of the score


class Estimate(NamedTuple):
    theta: Parameters
    root: Matrix  # the estimates' covariance is root @ root.T
    at_zero: Bool[np.ndarray, " sensors"]
    posterior: Posterior
    converged: bool
    steps: int


def _factor(information: Matrix) -> Matrix:
    """An upper Cholesky factor, steadied by a ridge the size of rounding, which does not move the optimum."""
    size = np.sqrt(np.abs(np.diag(information)))
    size[size == 0] = 1
    scaled = information / np.outer(size, size)
    scaled = 0.5 * (scaled + scaled.T)
    lowest = linalg.eigvalsh(scaled, subset_by_index=(0, 0))[0]
    ridge = 4 * len(size) * np.finfo(float).eps * np.abs(scaled).max() - 2 * min(lowest, 0)
    return linalg.cholesky(scaled + ridge * np.eye(len(size))) * size


def _corrected(information: Matrix, secants: Iterable[tuple[Vector, Vector]]) -> Matrix:
    """Damped BFGS updates, which matter when the data are unlike the model and scoring alone would crawl."""
    for step, fall in secants:
        expected = information @ step
        predicted, found = step @ expected, step @ fall
        trust = 1 if found >= min(0.2 * predicted, predicted) else 0.8 * predicted / (predicted - found)
        fall = trust * fall + (1 - trust) * expected
        if predicted > 0 and step @ fall > 0:  # false only by rounding
            information = information + np.outer(fall, fall / (step @ fall))
            information -= np.outer(expected, expected / predicted)
    return information


def _hold_sharpest_offset(free: Bool[np.ndarray, " sensors"], information: Vector) -> bool:
    """Where one offset is held still, make it a sharp sensor's, and say whether that changed `free`.

    Only differences of offsets matter. Holding a coarse sensor's would leave the sharp ones free to move
    together, along a direction whose information is lost in the rounding of theirs.
    """
    if free.all() or not free.any() or information.max() <= 100 * information[~free][0]:
        return False
    free[:] = np.arange(len(free)) != information.argmax()
    return True


def _moved(x: Vector, free: Bool[np.ndarray, " k"], step: Vector) -> Vector:
    """x + step, bent so that the means, loading × centre, move in a straight line where they are large."""
    moved = x.copy()
    moved[free] += step
    old, new = Parameters.of(x), Parameters.of(moved)
    bend = (new.loading - old.loading) * (new.centre - old.centre)
    new.loading[:] -= bend * new.centre / (1 + new.centre**2)
    return moved


def _bounded_step(factor: Matrix, score: Vector, lower: Vector) -> tuple[Vector, Bool[np.ndarray, " sensors"]]:
    """Maximise scoreᵀδ − ½‖factor δ‖² with the last entries of δ at least `lower`; also say which are at it."""
    target, k = linalg.solve_triangular(factor, score, trans=1), len(lower)
    step = linalg.solve_triangular(factor, target)
    if (step[-k:] > lower).all():
        return step, np.zeros(k, bool)
    corner = factor[-k:, -k:]
    size = np.linalg.norm(corner, axis=0)
    slack = optimize.nnls(corner / size, target[-k:] - corner @ lower, maxiter=30 * k)[0] / size
    step[-k:] = lower + slack
    step[:-k] = linalg.solve_triangular(factor[:-k, :-k], target[:-k] - factor[:-k, -k:] @ step[-k:])
    return step, slack == 0


def _floor(model: SensorModel, theta: Parameters, resolution: Vector) -> Vector:
    """The variance below which a sensor decides every item that it reads, and so counts as exact."""
    cells, weight = model.cells, theta.loading**2 / theta.var
    others = 1 / model.item_var(theta)[cells.row] - cells.data * weight[cells.col]
    sharpest = np.zeros(model.sensors)
    np.maximum.at(sharpest, cells.col, np.where(cells.data > 1, np.inf, others))
    floor = np.divide(_NEGLIGIBLE * theta.loading**2, sharpest, out=np.zeros(model.sensors), where=sharpest > 0)
    return np.maximum(np.minimum(floor, theta.var), resolution)


def maximise(
    model: SensorModel, start: Parameters, free: Bool[np.ndarray, " k"], resolution: Vector, max_steps: int
) -> Estimate:
    """`resolution` is the smallest variance that the digits of each sensor's readings can show."""

    def visit(x: Vector) -> tuple[Posterior, float, Vector]:
        posterior = model.posterior(Parameters.of(x))
        return (
            posterior,
            posterior.log_evidence[model.read].sum(),
            model.score(Parameters.of(x), posterior),
        )

    x, steps, previous, secants = np.concatenate(start), 0, np.inf, deque(maxlen=_MEMORY)
    free, (posterior, value, score) = free.copy(), visit(x)
    while True:
        theta = Parameters.of(x)
        information = model.information(theta)
        if _hold_sharpest_offset(Parameters.of(free).offset, Parameters.of(np.diag(information)).offset):
            secants.clear()
        information = information[np.ix_(free, free)]
        lower = np.maximum(theta.var / _SHRINK, _floor(model, theta, resolution)) - theta.var
        step, at_zero = _bounded_step(_factor(_corrected(information, secants)), score[free], lower)
        slope = score[free] @ step
        converged = slope < _CONVERGED or (previous <= slope < _ROUNDING and not secants)
        if converged or steps == max_steps or (model.gain and theta.signal < _NEGLIGIBLE):
            break
        noise = 1e-12 * np.abs(posterior.log_evidence[model.read]).sum() + 0.1 * _ROUNDING
        length = 1.0
        while length > 1e-9:
            trial = _moved(x, free, length * step)
            visited = visit(trial)
            end_slope = visited[2][free] @ (2 * (trial - x)[free] / length - step)  # along the bent path
            if visited[1] >= value - noise and end_slope >= -0.5 * slope:
                break
            length *= np.clip(slope / (slope - end_slope), 0.1, 0.6) if end_slope < 0 else 0.3
        else:
            if not secants:
                converged = slope < _ROUNDING
                break
            secants.clear()
            continue
        secants.append(((trial - x)[free], (score - visited[2])[free]))
        if slope > _NEAR or previous <= slope < _ROUNDING:
            secants.clear()
        x, (posterior, value, score), steps, previous = trial, visited, steps + 1, slope

    factor = _factor(information)
    root = np.zeros((len(x), len(factor)))
    root[free] = linalg.solve_triangular(factor, np.eye(len(factor)))
    return Estimate(theta, root, at_zero & converged, posterior, bool(converged), steps)
