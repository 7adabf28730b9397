"""Where the search for the sensors' parameters starts."""

import numpy as np
from scipy import linalg, sparse

from .readings import Column, rows_by_sensor
from .scoring import Mask, factor
from .sensor_model import SensorModel
from .system import Vector, gram

_BALANCING = 3  # turns
_WILD = 10  # deviations of the bulk of a sensor's readings


def plausible(column: Column, sensors: int) -> Mask:
    """The readings that gains may be learned from. One wild value has the leverage to decide a gain.

    A wild reading stays if most of its item's are wild too, as in a real event, unless they are one value, as a
    logger's code for an outage is.
    """
    values, sensor, item, *_ = column
    wild = np.zeros(len(values), bool)
    for rows in rows_by_sensor(sensor, sensors):
        distance = np.abs(values[rows] - np.median(values[rows]))
        wild[rows] = distance > _WILD * (np.quantile(distance, 0.6827) or np.inf)
    least, most = np.full((2, item.max() + 1), [[np.inf], [-np.inf]])
    np.minimum.at(least, item[wild], values[wild])
    np.maximum.at(most, item[wild], values[wild])
    return ~wild | ((2 * np.bincount(item, wild) > np.bincount(item)) & (least < most))[item]


def start_flat(model: SensorModel, free: Mask) -> Vector:
    """Least-squares biases and slopes, and one variance for all: that of what is left within the items."""
    layout, x = model.layout, np.zeros(model.layout.size)
    theta, count = layout.split(x), len(model.count)
    theta.loading[:], theta.var[:count], theta.var[count:] = 1, 1, 0.3
    means = np.flatnonzero(free[: theta.mean.size])
    normal = model.information(theta, posterior := model.posterior(theta))[np.ix_(means, means)]
    if means.size:
        normal += np.diag(1e-12 * np.diag(normal).max() * np.ones(len(means)))  # for those that only pooling determines
        x[means] = linalg.cho_solve((factor(normal), False), model.score(theta, posterior)[means])
    weighted, var = (posterior := model.posterior(theta)).weighted, posterior.var
    theta.var[:] *= (weighted**2 @ var) / max(len(weighted) - len(posterior.mean), 1)
    return x


def balanced(model: SensorModel, x: Vector, free: Mask) -> Vector:
    """`x` with variances that suit each sensor's residuals, by a fixed point, since scoring is slow from afar."""
    theta, learned = model.layout.split(x := x.copy()), model.layout.split(free).var
    rows = model.variance_of_row >= 0
    own = model.variance_of_row[rows]
    for _ in range(_BALANCING):
        posterior = model.posterior(theta)
        seen, expected = (
            np.bincount(own, (part * posterior.var)[rows], len(learned))
            for part in (posterior.weighted**2, posterior.precision)
        )
        theta.var[learned] *= ((seen + 1) / (expected + 1))[learned]
    return x


def start_with_gains(model: SensorModel, bias: bool, pooled: bool) -> Vector:
    """Most of each sensor's spread is taken as signal, with signs that follow the strongest correlations."""
    (values, sensor, item, *_), count, x = model.column, len(model.count), np.zeros(model.layout.size)
    means = np.bincount(sensor, values, count) / model.count
    centred = values - means[sensor]
    spread = np.sqrt(np.bincount(sensor, centred**2, count) / model.count)
    few = pooled & (model.count < 5)  # whose readings say less than the fleet does
    spread = np.where(few, np.median(spread), spread)
    scores = (centred if bias else values) / np.where(spread > 0, spread, 1)[sensor]
    agreement = gram(sparse.csr_array((scores, (item, sensor)), shape=(item.max() + 1, count)))
    signs, placed = np.zeros(count), np.argmax(model.count)
    signs[placed], votes = 1, np.zeros(count)
    for _ in range(count - 1):
        votes += agreement[placed] * signs[placed]
        placed = np.argmax(np.where(signs == 0, np.abs(votes), -1))
        signs[placed] = 1 if few[placed] else np.copysign(1, votes[placed])
    loading, centre = 0.9 * signs * spread, 0.0
    if not bias:  # the means too are proportional to the loadings, and say more about them when they are large
        centre = max(means / np.where(spread > 0, loading, np.inf), key=abs)
        loading = (loading + means * centre) / (1 + centre**2) * (spread > 0)
    theta = model.layout.split(x)
    theta.mean[-1, 0], theta.loading[:], theta.var[:count], theta.var[count:] = -centre, loading, 0.2 * spread**2, 0.1
    return x
