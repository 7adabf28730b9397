"""Calibrating one coordinate: a start, rounds of scoring, and the estimates restated in the reference's units."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy import linalg

from .._core import BeliefError
from .covariates import Scales
from .fusing import GATE, Fleet, Sensors, screen
from .identify import names, require_identified
from .pooling import Pool
from .readings import Column, item_means
from .scoring import COARSELY, EXACTLY, ROUGHLY, Estimate, Goal, Mask, Start, factor, maximise
from .sensor_model import Layout, SensorModel
from .starts import balanced, plausible, start_flat, start_with_gains
from .system import Matrix, Vector

_MOST_PARAMETERS = 6000
_RESOLUTION = 1e-11  # of the readings, less their common parts: a standard deviation below this counts as zero
_FAINTEST_SIGNAL = 1e-2  # the items' variance over that of a fused reading
_ROUNDS = 40  # of screening and pooling
_OWN_SHARE = 0.25  # of a covariate's variance within items, from which the reference's slope is learned too


class Problem(NamedTuple):
    """All its sensors have readings."""

    column: Column
    sensors: list
    groups: list
    members: Bool[np.ndarray, "sensors groups"]
    known_var: Vector  # NaN where it is learned
    reference: int
    of_bias: Scales
    of_noise: Scales
    bias: bool
    gain: bool
    robust: bool
    pool: bool
    where: str  # the coordinate, for messages


class Learned(NamedTuple):
    sensors: Sensors
    errors: Sensors
    outlier_rate: Vector
    log_evidence: float
    converged: bool
    steps: int


def _free(problem: Problem, layout: Layout) -> tuple[Mask, Mask]:
    """The parameters that are learned, and the columns of the means of which only differences matter."""
    free, bias, gain, within = np.ones(layout.size, bool), problem.bias, problem.gain, problem.of_bias.within
    mean, loading, noise, var = layout.split(free)
    mean[:, 0], mean[-1], loading[:] = bias, gain, gain
    mean[problem.reference] &= np.r_[gain, within > _OWN_SHARE]
    mean[-1, 0] = gain and not bias
    var[: len(loading)] = noise.T[:] = np.isnan(problem.known_var)
    return free, np.r_[bias, within == 0] & (not gain)


def _centred(problem: Problem, column: Column, usable: Mask) -> tuple[Column, Vector, Vector]:
    """The readings with their large common parts taken off, exactly enough, and covariates of size 1.

    Also gives what came off each sensor's, and the least deviation that the digits of those can show.
    """
    (raw, sensor, item, *_), count = column, len(problem.sensors)
    origin = np.bincount(sensor, raw * usable, count) / np.bincount(sensor, usable, count)
    origin *= problem.gain and problem.bias
    values = raw - (origin[sensor] if problem.gain else item_means(raw[:, None], item)[:, 0])

    def largest(x: Vector) -> Vector:
        found = np.zeros(count)
        np.maximum.at(found, sensor, np.abs(x))
        return found if problem.gain else np.full(count, found.max())

    digits = np.maximum(8 * np.finfo(float).eps * largest(raw), _RESOLUTION * largest(values))
    scaled = column.of_bias / problem.of_bias.std, column.of_noise / problem.of_noise.std
    return Column(values, sensor, item, *scaled), origin, digits


def _restated(problem: Problem, layout: Layout, origin: Vector, relative: Mask, x: np.ndarray) -> Sensors:
    """The search's parameters as users see them. `x` has a further last axis, and may be complex."""
    theta, reference, count = layout.split(x), problem.reference, len(origin)
    unit, of_bias, of_noise = theta.loading[reference], problem.of_bias.std[:, None], problem.of_noise.std[:, None]
    gain, slopes = theta.loading / unit, theta.mean[:-1, 1:]
    means = origin[:, None] + theta.mean[:-1, 0] + theta.loading * theta.centre
    return Sensors(
        var=theta.var[:count],
        bias=(means - gain * means[reference]) * problem.bias,
        gain=gain,
        bias_slope=(slopes - slopes[reference] * relative[1:, None]) / of_bias,
        noise_slope=theta.noise / of_noise,
        shared_var=theta.var[count:] * unit**2,
        prior_mean=means[reference],
        prior_var=unit**2,
        prior_slope=-theta.mean[-1, 1:] * unit / of_bias,
    )


def _root(goal: Goal, estimate: Estimate) -> Matrix:
    """The estimates' covariance is root rootᵀ, if the noise is Gaussian."""
    free = estimate.free.copy()
    goal.model.layout.split(free).noise[estimate.at_zero[: len(goal.model.count)]] = False
    upper = factor(goal.pool.added_to(estimate.measured.information, estimate.x)[np.ix_(free, free)])
    root = np.zeros((len(free), len(upper)))
    root[free] = linalg.lapack.dtrtri(upper)[0]  # pyright: ignore[reportAttributeAccessIssue]
    return root


def _errors(goal: Goal, estimate: Estimate, restated: Callable[[np.ndarray], Sensors]) -> Sensors:
    """The larger of Fisher's errors and the sandwich's, which hold for heavy tails but not for few readings."""
    x, theta = estimate.x, goal.model.layout.split(estimate.x)
    root = _root(goal, estimate)
    scatter = root.T @ goal.pool.added_to(goal.model.scatter(theta, estimate.posterior), x) @ root
    tiny = 1e-100  # an imaginary step gives the derivative with no rounding
    roots = [part.imag / tiny for part in restated(x[:, None] + 1j * tiny * root)]
    return Sensors._make(np.sqrt(np.maximum((r * r).sum(-1), (r @ scatter * r).sum(-1))) for r in roots)


def _in_rounds(
    problem: Problem,
    goal: Goal,
    x: Vector,
    given: Column,
    whole: SensorModel,
    usable: Mask,
    fleet_at: Callable[[Estimate, Vector], Fleet],
    max_steps: int,
    on_step: Callable[[float], None],
) -> tuple[Goal, Estimate, Vector]:
    """Estimate roughly, drop the outliers and update the pool's priors, until those settle. Then estimate exactly.

    The goal's model holds the `usable` readings of the `whole`. Also gives each sensor's rate of outliers.
    """
    rate, kept = np.full(len(problem.sensors), 0.01), usable
    within = COARSELY if problem.robust else ROUGHLY if problem.pool else EXACTLY
    estimate = maximise(goal, Start(x), within, max_steps, on_step)
    if not (problem.robust or problem.pool):
        return goal, estimate, rate
    steps, seen, settled = estimate.steps, set(), False
    for turn in range(_ROUNDS):
        x, model, (pool, settled) = estimate.x, goal.model, (goal.pool, True)
        if problem.pool:
            pool, settled = pool.updated(x, _root(goal, estimate))
        if problem.robust and (estimate.steps or turn < 2):
            residuals, _, widening = screen(fleet_at(estimate, rate), given, wary=turn == 0)
            rate = (np.bincount(given.sensor, widening == np.inf, len(rate)) + 0.5) / (whole.count + 1)
            # A few readings that lie on the gate may go in and out for ever, and matter to no estimate.
            differs = (sound := usable & (widening == 1)) != kept
            matters = differs.sum() > 1e-4 * len(kept) or (np.abs(residuals[differs]) > 1.5 * GATE).any()
            seen.add(hash(kept.tobytes()))
            if matters and hash(sound.tobytes()) not in seen:
                kept, settled = sound, False
                model = SensorModel(whole.column.take(np.flatnonzero(kept)), whole.layout)
                x = balanced(model, x, goal.free) if turn == 0 else x
        if (settled and (turn or not problem.robust)) or not estimate.converged:
            break
        start = Start(x, estimate.measured, estimate.posterior if model is goal.model else None)
        goal = goal._replace(model=model, pool=pool, free=estimate.free)
        estimate = maximise(goal, start, ROUGHLY, max_steps, on_step)
        steps += estimate.steps
    if estimate.converged:
        start = Start(estimate.x, estimate.measured, estimate.posterior)
        estimate = maximise(goal._replace(free=estimate.free), start, EXACTLY, max_steps, on_step)
        steps += estimate.steps
    return goal, estimate._replace(converged=estimate.converged and settled, steps=steps), rate


def learn(problem: Problem, max_steps: int, on_step: Callable[[float], None]) -> Learned:
    given, count, where = problem.column, len(problem.sensors), problem.where
    given = given.take(np.flatnonzero(~np.isnan(np.c_[given.of_bias, given.of_noise]).any(1)))
    layout = Layout(problem.members, len(problem.of_bias.std), len(problem.of_noise.std), problem.gain)
    free, relative = _free(problem, layout)
    if free.sum() > _MOST_PARAMETERS:
        raise ValueError(
            f"calibrate learns at most {_MOST_PARAMETERS} parameters, got {free.sum()}. Use fewer covariates."
        )
    if (none := np.bincount(given.sensor, minlength=count) == 0).any():
        raise BeliefError(f"cannot identify {names(problem.sensors, none)}{where}: every reading lacks a covariate.")
    usable = plausible(given, count) if problem.robust and problem.gain else np.ones(len(given.values), bool)
    column, origin, digits = _centred(problem, given, usable)
    whole = SensorModel(column, layout)
    labels = problem.sensors, problem.groups, problem.of_bias.names, problem.of_noise.names
    require_identified(whole, free, problem.reference, labels, problem.pool, where)

    model = whole if usable.all() else SensorModel(column.take(np.flatnonzero(usable)), layout)
    x = start_with_gains(model, problem.bias, problem.pool) if problem.gain else start_flat(model, free)
    theta = layout.split(x)
    if (still := np.sqrt(theta.var[:count] + problem.gain * theta.loading**2) <= digits).any():
        raise BeliefError(
            f"cannot identify the noise of {names(problem.sensors, still)}{where}: the readings "
            f"{'never change' if problem.gain else 'agree exactly'}. Leave out stuck sensors and copied columns."
        )
    theta.var[:count] = np.where(np.isnan(problem.known_var), theta.var[:count], problem.known_var)
    resolution = np.r_[digits, np.full(len(problem.groups), np.abs(digits / theta.loading).max())] ** 2
    x = balanced(model, x, free)
    goal = Goal(model, Pool.of(layout, x, free, origin, problem.pool), free, relative, resolution)

    def restated(x: np.ndarray) -> Sensors:
        return _restated(problem, layout, origin, relative, x)

    def sensors_at(estimate: Estimate) -> Sensors:
        x = estimate.x.copy()
        layout.split(x).var[estimate.at_zero] = 0
        layout.split(x).noise[estimate.at_zero[:count]] = 0
        found = Sensors._make(part[..., 0] for part in restated(x[:, None]))
        return found if problem.gain else found._replace(prior_mean=np.zeros(()), prior_var=np.array(np.inf))

    def fleet_at(estimate: Estimate, rate: Vector) -> Fleet:
        return Fleet(sensors_at(estimate), problem.members, problem.of_bias, problem.of_noise, rate)

    goal, estimate, rate = _in_rounds(problem, goal, x, given, whole, usable, fleet_at, max_steps, on_step)
    if problem.gain and layout.split(estimate.x).signal < _FAINTEST_SIGNAL:
        raise BeliefError(
            f"cannot identify the gains of {names(problem.sensors, model.count > 0)}{where}: the items differ far less "
            "than the noise does. Add items of other sizes, or pass gain=False."
        )
    errors, (exact, unshared) = _errors(goal, estimate, restated), np.split(estimate.at_zero, [count])
    errors.gain[problem.reference] = errors.bias[problem.reference] = 0
    errors.var[exact] = errors.noise_slope[exact] = errors.shared_var[unshared] = np.nan
    evidence = float(estimate.posterior.log_evidence.sum())
    return Learned(sensors_at(estimate), errors, rate, evidence, estimate.converged, estimate.steps)
