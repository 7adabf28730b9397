"""Fusing one coordinate's readings with known sensors, and screening them for outliers."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy import sparse
from scipy.stats import norm

from .._beliefs import OUTLIER_GATE
from .covariates import Scales
from .readings import Column, rows_by_sensor
from .system import Codes, Posterior, System, Vector

GATE = float(norm.isf((1 - OUTLIER_GATE) / 2))  # in deviations
_EXACT = 1e-9  # of the least other variance, which stands in for one of zero
_LIGHT = 0.2  # share of an item's precision, below which two outliers cannot be each other's cause


class Sensors(NamedTuple):
    """One coordinate's parameters, as users see them. The items' prior is flat if its variance is infinite."""

    var: Any
    bias: Any
    gain: Any
    bias_slope: Any
    noise_slope: Any
    shared_var: Any
    prior_mean: Any
    prior_var: Any
    prior_slope: Any


class Fleet(NamedTuple):
    sensors: Sensors
    members: Bool[np.ndarray, "sensors groups"]
    of_bias: Scales
    of_noise: Scales
    outlier_rate: Vector

    def posterior(self, column: Column, prior: bool, widening: Vector | float = 1.0) -> tuple[System, Posterior]:
        """`widening` multiplies the readings' variances.

        A missing covariate is taken as typical. What it may have been adds an error, of which an item's readings share
        as much as they would of the covariate.
        """
        s, count = self.sensors, len(self.members)
        (of_bias, own, common), of_noise = self.of_bias.filled(column.of_bias, column.item), column.of_noise
        slopes = s.noise_slope[column.sensor]
        logs = np.where(np.isnan(of_noise), 0.5 * (slopes * self.of_noise.std) ** 2, slopes * of_noise).sum(1)
        scaled = s.var / s.gain**2
        var = np.where(s.var == 0, _EXACT * s.gain**2 * np.nanmin(scaled[scaled > 0], initial=1e100), s.var)
        var = (var[column.sensor] * np.exp(logs) + (own * s.bias_slope[column.sensor] ** 2).sum(1)) * widening

        column = column._replace(of_bias=np.c_[of_bias, np.sqrt(common)])
        if prior and s.prior_var < np.inf:
            column = column.with_prior(count)
            var = np.r_[var, np.full(len(column.values) - len(var), s.prior_var)]
        (of_bias, common), sensor = np.split(column.of_bias, 2, 1), column.sensor
        gain, slopes = np.r_[s.gain, 1][sensor], np.r_[s.bias_slope, -s.prior_slope[None]][sensor]
        y = column.values - np.r_[s.bias, -s.prior_mean][sensor] - (slopes * of_bias).sum(1)

        groups = s.shared_var > 0
        shares = sparse.csr_array(np.r_[self.members[:, groups], np.zeros((1, groups.sum()))])[sensor]
        system = System(column.item, sparse.hstack([shares, sparse.csr_array(slopes * common / gain[:, None])]))
        return system, system.solve(y, gain, var, np.r_[s.shared_var[groups], np.ones(common.shape[1])])


class Screened(NamedTuple):
    """For each reading."""

    residuals: Vector  # in deviations from what the item's other readings predict, outliers aside
    outliers: Bool[np.ndarray, " n"]
    widening: Vector  # of its variance; infinite if it is dropped


def screen(fleet: Fleet, column: Column, wary: bool = False) -> Screened:
    """Drop each item's most discordant reading while that lies beyond the gate. The items' prior has no say.

    If two readings are left and disagree, either may be the outlier. Both are then widened, so that their product has
    the moments of the two possibilities together.

    `wary` is for parameters that the outliers have spoiled. It judges each sensor by the bulk of its residuals.
    """
    size, live = len(column.values), np.arange(len(column.values))
    found, bulk = Screened(np.zeros(size), np.zeros(size, bool), np.ones(size)), None
    while live.size:
        (system, posterior), sensor = fleet.posterior(column.take(live), prior=False), column.sensor[live]
        item, found.residuals[live] = system.item[: len(live)], posterior.studentised[: len(live)]
        if bulk is None:
            bulk = (
                _bulk(found.residuals, sensor, len(fleet.members)) if wary else np.outer([0, 1], fleet.outlier_rate**0)
            )
        distance = np.nan_to_num(np.abs(found.residuals[live] - bulk[0, sensor]) / bulk[1, sensor])
        beyond, count = distance > GATE, np.bincount(item)[item]

        # Of the readings beyond the gate, the worst is the one likeliest to be an outlier.
        odds, order = distance**2 + 2 * np.log(fleet.outlier_rate[sensor]), np.flatnonzero(beyond)
        order = order[np.argsort(-odds[order], kind="stable")]
        worst = np.full(len(system.items), -1)
        worst[item[order[::-1]]] = order[::-1]
        worst, light = worst[item], (1 - posterior.precision * posterior.var)[: len(live)] < _LIGHT
        dropped = (worst == np.arange(len(live))) | (beyond & light & light[worst] & (distance > 0.7 * distance[worst]))
        dropped &= count > 2
        found.outliers[live[dropped]], found.widening[live[dropped]] = True, np.inf

        pairs = np.flatnonzero((worst >= 0) & (count == 2))
        pairs = pairs[np.argsort(item[pairs], kind="stable")].reshape(-1, 2)
        var = posterior.var[pairs] / posterior.loading[pairs] ** 2
        blame = (blame := fleet.outlier_rate[sensor[pairs]] * var) / blame.sum(1, keepdims=True)
        squared_gap = found.residuals[live[pairs[:, 0]]] ** 2 * var.sum(1)
        mixture = blame.prod(1) * squared_gap + (blame[:, ::-1] * var).sum(1)
        found.outliers[live[pairs]], found.widening[live[pairs]] = (
            blame > 0.1,
            mixture[:, None] / (blame[:, ::-1] * var),
        )
        live = live[(worst >= 0) & (count > 2) & ~dropped]
    return found


def _bulk(residuals: Vector, sensor: Codes, count: int) -> np.ndarray:
    """The centre and the spread of most of each sensor's residuals, where those clearly differ from 0 and 1."""
    found = np.outer([0.0, 1.0], np.ones(count))
    for s, rows in enumerate(rows_by_sensor(sensor, count)):
        own = residuals[rows]
        if len(own := own[~np.isnan(own)]) >= 20:
            centre = np.median(own)
            spread = np.quantile(np.abs(own - centre), 0.6827) * (1 + 4 / len(own) ** 0.5)
            found[:, s] = (centre, max(spread, 0.1)) if spread < 1 else (0, 1)
    return found
