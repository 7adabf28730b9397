"""Signs in the residuals that the model does not fit the data, each with the option that deals with it."""

import numpy as np
from scipy import sparse

from .._beliefs import OUTLIER_GATE
from .fusing import Fleet, Screened
from .identify import names
from .readings import Column
from .system import Posterior, System, gram, one_block_each, scale_rows, squared

_SHORTEST_RUN = 10  # of equal readings, to count as stuck
_CLEAR = 5  # deviations of a statistic
_WEAKEST_CORRELATION = 0.05
_MOST_PAIRS = 3


def _outliers(labels: list, column: Column, screened: Screened, where: str) -> list[str]:
    count, flagged = np.bincount(column.sensor, minlength=len(labels)), column.sensor[screened.outliers]
    found, expected = np.bincount(flagged, minlength=len(labels)), (1 - OUTLIER_GATE) * count
    far = np.bincount(flagged, np.abs(screened.residuals[screened.outliers]) > 7, len(labels)) > 0
    if not (chosen := far | (found > 3 + expected + _CLEAR * np.sqrt(expected))).any():
        return []
    return [
        f"{found[chosen].sum()} readings of {names(labels, chosen)}{where} are outliers, which inflate the variance "
        "and pull the fused beliefs. Pass robust=True to take away their weight."
    ]


def _stuck(labels: list, column: Column, posterior: Posterior, where: str) -> list[str]:
    """Runs of one value, in the order of the items, over which the other sensors saw the items change."""
    size = len(column.values)
    tested = np.flatnonzero(posterior.precision[:size] > 0)
    order = tested[np.argsort(column.sensor[tested] * (column.item.max() + 1) + column.item[tested], kind="stable")]
    sensor, values, precision = column.sensor[order], column.values[order], posterior.precision[order]
    changes = np.diff(values, prepend=np.nan)
    run = np.cumsum((changes != 0) | (np.diff(sensor, prepend=-1) != 0)) - 1
    quantum = np.full(len(labels), np.inf)  # a coarse sensor holds its value while the items change by less
    np.minimum.at(
        quantum, sensor[1:], np.where((changes[1:] != 0) & (np.diff(sensor) == 0), np.abs(changes[1:]), np.inf)
    )

    length, miss = np.bincount(run), posterior.weighted[order] / precision
    varied = np.bincount(run, (miss - (np.bincount(run, miss) / length)[run]) ** 2)
    allowed = 4 * (1 / precision - posterior.var[order]) + np.nan_to_num(quantum, posinf=0)[sensor] ** 2
    stuck = ((length >= _SHORTEST_RUN) & (varied > np.bincount(run, allowed)))[run]
    if not stuck.any():
        return []
    return [
        f"{names(labels, np.bincount(sensor[stuck], minlength=len(labels)) > 0)}{where} got stuck, repeating one value "
        f"up to {length[run[stuck]].max()} times while the others changed. Set those readings to NaN; robust=True "
        "drops only those that are far off."
    ]


def _correlated(labels: list, column: Column, system: System, posterior: Posterior, where: str) -> list[str]:
    """The score test for a covariance between two sensors' errors."""
    size, count = len(column.values), len(labels)
    weighted, item = posterior.weighted[:size], system.item[:size]
    table = sparse.csr_array((weighted, (item, column.sensor)), (len(system.items), count))
    sensors = one_block_each(column.sensor, count, np.ones((size, 1)))
    expected = gram(scale_rows(posterior.spread, posterior.loading / posterior.var)[:size].T.tocsr() @ sensors)
    excess, spread = np.triu(gram(table) + expected, 1), gram(squared(table))
    variances = sparse.csr_array((posterior.precision[:size], (item, column.sensor)), table.shape)
    spread = np.sqrt(
        np.maximum(spread, 1.5 * gram(variances))
    )  # the first holds for heavy tails, and the second for few items
    both = np.sqrt(gram(table.astype(bool).astype(float)))
    clear = np.where((both > 5) & (spread > 0), excess / np.where(spread > 0, spread, 1), 0)
    first, second = np.nonzero((clear > _CLEAR) & (clear > _WEAKEST_CORRELATION * both))
    strongest = np.argsort(-clear[first, second])[:_MOST_PAIRS]
    pairs = [(labels[first[k]], labels[second[k]]) for k in strongest]
    if not pairs:
        return []
    return [
        f"the residuals of sensors {'; '.join(f'{a!r} and {b!r}' for a, b in pairs)}{where} are correlated, so the "
        f"fused beliefs are too confident. Name sensors with a common error, as in shared={pairs[:1]}, or "
        "try gain=True."
    ]


def diagnose(labels: list, fleet: Fleet, column: Column, screened: Screened, robust: bool, where: str) -> list[str]:
    notes = [] if robust else _outliers(labels, column, screened, where)
    system, posterior = fleet.posterior(column, prior=False)
    notes += _stuck(labels, column, posterior, where)
    if robust:
        column = column.take(np.flatnonzero(screened.widening == 1))
    if robust or fleet.sensors.prior_var < np.inf:
        system, posterior = fleet.posterior(column, prior=True)
    return notes + _correlated(labels, column, system, posterior, where)
