"""The evidence of one coordinate's readings, with its score and information in the sensors' parameters.

    reading = loading[s] (x + shared errors) + mean[s] · (1, covariates) + N(0, var[s] exp(noise[s] · covariates))

Without gains, every loading is 1 and each item's x is flat. With them x has a prior of variance 1, which enters as one
more sensor: it reads zero, with a loading of 1 and a mean of its own.

The information is the average of the observed and the expected one, which needs no traces. See Gilmour, Thompson and
Cullis (1995), "Average information REML", Biometrics 51(4).
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy import sparse

from .readings import Column
from .system import Matrix, Posterior, Sparse, System, Vector, gram, one_block_each, scale_rows, squared


class Parameters(NamedTuple):
    """Views of one vector, which may have further axes. The variances come last, as the bounded step needs."""

    mean: Any  # (sensors + 1, 1 + covariates); the last row is the prior's
    loading: Any  # (sensors,)
    noise: Any  # (sensors, covariates)
    var: Any  # (sensors + groups,)

    @property
    def centre(self) -> Any:
        """The prior's mean."""
        return -self.mean[-1, 0]

    @property
    def signal(self) -> float:
        """With gains, the items' variance over that of all the sensors' readings of one item, fused."""
        return (self.loading**2 / self.var[: len(self.loading)]).sum()


class Layout(NamedTuple):
    members: Bool[np.ndarray, "sensors groups"]
    bias_covariates: int
    noise_covariates: int
    gain: bool

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        sensors, groups = self.members.shape
        return [
            (sensors + 1, 1 + self.bias_covariates),
            (sensors,),
            (sensors, self.noise_covariates),
            (sensors + groups,),
        ]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def split(self, vector: np.ndarray) -> Parameters:
        parts = np.split(vector, np.cumsum(list(map(math.prod, self.shapes)))[:-1])
        return Parameters(*(x.reshape(shape + x.shape[1:]) for x, shape in zip(parts, self.shapes, strict=True)))


class SensorModel:
    """The column's covariates have no gaps."""

    def __init__(self, column: Column, layout: Layout) -> None:
        self.column, self.layout = column, layout
        sensors, groups = layout.members.shape
        self.count = np.bincount(column.sensor, minlength=sensors)
        self.readings = readings = column.with_prior(sensors) if layout.gain else column
        shares = sparse.csr_array(np.r_[layout.members, np.zeros((1, groups))])[readings.sensor]
        self.system = system = System(readings.item, shares)

        # What each row has of each parameter. The shared errors' own rows come last.
        extra, rows = len(system.kind), len(system.item)
        sensor = np.r_[readings.sensor, np.full(extra, -1)]
        real, ones = np.where(sensor < sensors, sensor, -1), np.ones((rows, 1))
        of_bias, of_noise = (np.pad(x, ((0, extra), (0, 0))) for x in (readings.of_bias, readings.of_noise))
        self._mean = one_block_each(sensor, sensors + 1, np.c_[ones, of_bias])
        self._loading = one_block_each(real if layout.gain else np.full(rows, -1), sensors, ones)
        self._noise = one_block_each(real, sensors, of_noise)
        self.variance_of_row = np.r_[real[: rows - extra], sensors + system.kind]
        self._var = one_block_each(self.variance_of_row, sensors + groups, ones)

    def posterior(self, theta: Parameters, values: Vector | None = None) -> Posterior:
        readings, sensors = self.readings, len(theta.loading)
        size = len(readings.values)
        y = (readings.values if values is None else values) - (self._mean @ theta.mean.ravel())[:size]
        var = np.r_[theta.var[:sensors], 1][readings.sensor] * np.exp((self._noise @ theta.noise.ravel())[:size])
        return self.system.solve(y, np.r_[theta.loading, 1][readings.sensor], var, theta.var[sensors:])

    def _per_variance(self, theta: Parameters, posterior: Posterior) -> Vector:
        """The derivative of each row's variance in its sensor's."""
        return posterior.var / theta.var[self.variance_of_row]

    def _terms(self, theta: Parameters, posterior: Posterior) -> list[tuple[Sparse, Vector]]:
        """For each kind of parameter, what the rows have of it, and the evidence's gradient in each row's."""
        _, _, loading, var, _, predicted_var, weighted, precision, _ = posterior
        of_var = 0.5 * (weighted**2 - precision)
        return [
            (self._mean, weighted),
            (self._loading, weighted * (self.system.pattern @ posterior.mean) - loading * predicted_var / var),
            (self._noise, of_var * var),
            (self._var, of_var * self._per_variance(theta, posterior)),
        ]

    def score(self, theta: Parameters, posterior: Posterior) -> Vector:
        """The gradient of the log evidence."""
        return np.concatenate([features.T @ gradient for features, gradient in self._terms(theta, posterior)])

    def scatter(self, theta: Parameters, posterior: Posterior) -> Matrix:
        """The sum of the squares of the items' scores, which estimates the score's covariance whatever the noise."""
        by_item = one_block_each(
            self.system.item, len(self.system.items), np.ones((len(self.system.item), 1))
        ).T.tocsr()
        return gram(by_item @ sparse.hstack([scale_rows(*term) for term in self._terms(theta, posterior)], "csr"))

    def information(self, theta: Parameters, posterior: Posterior) -> Matrix:
        """∂μᵀ P ∂μ + ½ (∂C Py)ᵀ P (∂C Py), with μ and C the readings' mean and covariance."""
        pattern, weighted, first = self.system.pattern, posterior.weighted, len(self.column.values)
        of_mean = of_covariance = self._loading
        if self.layout.gain:  # then every unknown has a row that is its prior, and those rows follow the readings
            prior_mean = -(self._mean @ theta.mean.ravel())[first:]
            through_priors = scale_rows(pattern.T.tocsr() @ scale_rows(self._loading, weighted), -posterior.var[first:])
            direct = scale_rows(self._loading, pattern @ (posterior.mean - prior_mean))[:first]
            of_mean = scale_rows(self._loading, pattern @ prior_mean).copy()
            of_mean.eliminate_zeros()
            of_covariance = sparse.vstack([direct, through_priors], "csr")
        noise = scale_rows(self._noise, weighted * posterior.var)
        var = scale_rows(self._var, weighted * self._per_variance(theta, posterior))

        information, means = np.zeros((self.layout.size,) * 2), theta.mean.size
        both = means + len(theta.loading)
        information[:both, :both] = posterior.quadratic(sparse.hstack([self._mean, of_mean], "csr"))
        information[means:, means:] += 0.5 * posterior.quadratic(sparse.hstack([of_covariance, noise, var], "csr"))
        return information

    def own_information(self, theta: Parameters, posterior: Posterior) -> Vector:
        """Roughly the diagonal of the expected information, at the cost of one pass."""
        precision, per_variance = posterior.precision, self._per_variance(theta, posterior)
        of_loading = precision * (self.system.pattern @ posterior.mean) ** 2
        parts = precision, of_loading, 0.5 * (precision * posterior.var) ** 2, 0.5 * (precision * per_variance) ** 2
        features = self._mean, self._loading, self._noise, self._var
        return np.concatenate([squared(x).T @ part for x, part in zip(features, parts, strict=True)])
