"""Maximum likelihood for the sensor model, by Fisher scoring with the variances kept at or above zero.

Each step maximises the quadratic model of the evidence exactly, within bounds. That takes about ten passes over
the readings where a gradient method takes hundreds, and it finds a zero variance where a search over
logarithms would only drift towards it.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy import linalg, optimize

from .sensor_model import Matrix, Parameters, Posterior, SensorModel, Vector

_SHRINK = 30  # the most that one step may divide a variance by
_NEGLIGIBLE = 1e-7  # of the variance that the other sensors leave in an item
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
    size = np.sqrt(np.diag(information))
    scaled = information / np.outer(size, size)
    lowest = linalg.eigvalsh(scaled, subset_by_index=(0, 0))[0]
    ridge = 4 * len(size) * np.finfo(float).eps - 2 * min(lowest, 0)
    return linalg.cholesky(scaled + ridge * np.eye(len(size))) * size


def _bounded_step(
    factor: Matrix, score: Vector, lower: Vector
) -> tuple[Vector, Bool[np.ndarray, " sensors"]]:
    """Maximise scoreᵀδ − ½‖factor δ‖² with the last entries of δ at least `lower`; also say which are at it."""
    target, k = linalg.solve_triangular(factor, score, trans="T"), len(lower)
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
    floor = np.divide(
        _NEGLIGIBLE * theta.loading**2, sharpest, out=np.zeros(model.sensors), where=sharpest > 0
    )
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
            model.score(Parameters.of(x), posterior)[free],
        )

    x, steps, previous = np.concatenate(start), 0, np.inf
    posterior, value, score = visit(x)
    while True:
        theta = Parameters.of(x)
        factor = _factor(model.information(theta)[np.ix_(free, free)])
        floor = _floor(model, theta, resolution)
        step, at_zero = _bounded_step(factor, score, np.maximum(theta.var / _SHRINK, floor) - theta.var)
        slope = score @ step
        converged = slope < _CONVERGED or previous <= slope < _ROUNDING
        if converged or steps == max_steps:
            break
        length, trial, noise = (
            1.0,
            x.copy(),
            1e-12 * np.abs(posterior.log_evidence[model.read]).sum() + 0.1 * _ROUNDING,
        )
        while length > 1e-12:
            trial[free] = x[free] + length * step
            visited = visit(trial)
            end_slope = visited[2] @ step
            if visited[1] >= value - noise and end_slope >= -0.5 * slope:
                break
            length *= np.clip(slope / (slope - end_slope), 0.1, 0.6) if end_slope < 0 else 0.3
        else:
            converged = slope < _ROUNDING
            break
        x, (posterior, value, score), steps, previous = trial, visited, steps + 1, slope

    root = np.zeros((len(x), len(factor)))
    root[free] = linalg.solve_triangular(factor, np.eye(len(factor)))
    return Estimate(theta, root, at_zero & converged, posterior, bool(converged), steps)
