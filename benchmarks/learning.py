"""`calibrate`, on simulated readings."""

from functools import partial

import numpy as np

import jaxgauss as jg

from .harness import Case, Row


def fleet(count, scale, sensors=200, per_item=5):
    rng, count = np.random.default_rng(0), int(count * scale)
    var, sensor, item = (
        rng.uniform(0.5, 2, sensors),
        rng.integers(0, sensors, count),
        np.arange(count) // per_item,
    )
    values = rng.normal(0, 5, count)[item] + rng.normal(size=sensors)[sensor] + rng.normal(0, var[sensor] ** 0.5)

    def learn(values, sensor, item):
        return jg.calibrate(values, sensor=sensor, item=item).var

    sampling_error = 8 * (sensors / count) ** 0.5
    return Case(learn, None, (values, sensor, item), jit=False, expected=var, tolerance=sampling_error)


def field(count, scale, sensors=200, per_item=5):
    """Gains, two covariates of bias and noise, ten groups of ten sensors with a shared error, and 1% of spikes."""
    rng, items = np.random.default_rng(0), int(count * scale) // per_item
    var, item = rng.uniform(0.5, 2, sensors), np.arange(items).repeat(per_item)
    sensor, weather = rng.integers(0, sensors, len(item)), rng.normal(size=(items, 2))[item]
    shared = np.c_[rng.normal(size=(items, 10)), np.zeros((items, sensors // 10 - 10))][item, sensor // 10]
    values = rng.uniform(0.8, 1.2, sensors)[sensor] * (rng.normal(0, 5, items)[item] + shared)
    values += rng.normal(size=sensors)[sensor] + (rng.normal(0, 0.3, (sensors, 2))[sensor] * weather).sum(1)
    values += rng.normal(0, np.sqrt(var[sensor] * np.exp(0.2 * weather[:, 0]))) + 30 * (rng.random(len(item)) < 0.01)
    options = {
        "known_var": {sensors - 1: var[-1]},
        "shared": [range(first, first + 10) for first in range(0, 100, 10)],
        "gain": True,
        "robust": True,
        "pool": True,
    }

    def learn(values, sensor, item, weather):
        covariates = {"bias_covariates": weather, "noise_covariates": weather}
        return jg.calibrate(values, sensor=sensor, item=item, **covariates, **options).var

    # Four standard errors of the least variance, 0.5, whose readings the others predict with a variance of 1.3.
    sampling_error = 4 * (2 * sensors / len(item)) ** 0.5 * (0.5 + 1.3) / 0.5
    return Case(learn, None, (values, sensor, item, weather), jit=False, expected=var, tolerance=sampling_error)


def gains(scale):
    """Without gaps, the model with gains is factor analysis with one factor."""
    from statsmodels.multivariate.factor import Factor

    rng, items = np.random.default_rng(0), int(10_000 * scale)
    table = rng.normal(size=(items, 1)) * rng.uniform(1, 2, 10) + rng.normal(size=(items, 10))
    return Case(
        lambda table: jg.calibrate(table, gain=True).var,
        lambda table: Factor(table, method="ml").fit().uniqueness * table.var(0),
        (table,),
        jit=False,
        tolerance=1e-3,
    )


ROWS = [
    Row("calibrate 100k x 200", partial(fleet, 10**5)),
    Row("calibrate 1M x 200", partial(fleet, 10**6)),
    Row("calibrate 1M x 200, every option", partial(field, 10**6), default=False),
    Row("statsmodels factor analysis", gains, default=False),
]
