"""Shrinking each sensor's parameters towards the fleet's, by empirical Bayes.

Each kind of parameter has a Gaussian prior over the sensors, in the logarithm for variances. Its mean is the fleet's
average, and its variance follows the fixed-point rule of MacKay (1992), "Bayesian interpolation", Neural Computation 4.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from .sensor_model import Layout
from .system import Codes, Matrix, Vector

_SETTLED = 0.02  # relative change of a prior's variance


class _Family(NamedTuple):
    index: Codes  # of its parameters
    origin: Vector | float  # which is added to them
    logarithmic: bool
    guess: float  # at the prior's variance, which counts as one sensor's worth
    var: float

    def deviations(self, x: Vector) -> tuple[Vector, Vector]:
        """From the fleet's average, and the derivative of each value in its parameter."""
        own = x[self.index]
        values, slope = (np.log(own), 1 / own) if self.logarithmic else (own + self.origin, np.ones(len(own)))
        return values - values.mean(), slope


class Pool(NamedTuple):
    families: tuple[_Family, ...] = ()

    @staticmethod
    def of(layout: Layout, start: Vector, free: Bool[np.ndarray, " k"], origin: Vector) -> "Pool":
        """`origin` was taken off each sensor's readings."""
        index, theta, learned = map(layout.split, (np.arange(layout.size), start, free))
        sensors = len(theta.loading)
        typical, own = float(np.median(theta.var[:sensors])), learned.var[:sensors]
        kinds = [(index.mean[:-1, k], origin * (k == 0), False, typical) for k in range(theta.mean.shape[1])]
        kinds += [
            (index.loading, 0.0, False, 0.1 * np.mean(theta.loading**2)),
            (index.var[:sensors][own], 0.0, True, 0.5),
        ]
        kinds += [(column[own], 0.0, False, 0.1) for column in index.noise.T]
        return Pool(tuple(_Family(*kind, kind[-1]) for kind in kinds if free[kind[0]].sum() > 1))

    def log_prior(self, x: Vector) -> tuple[float, Vector]:
        """With its gradient."""
        value, gradient = 0.0, np.zeros(len(x))
        for family in self.families:
            deviations, slope = family.deviations(x)
            value -= 0.5 * deviations @ deviations / family.var
            gradient[family.index] = -deviations * slope / family.var
        return value, gradient

    def added_to(self, information: Matrix, x: Vector) -> Matrix:
        information = information.copy() if self.families else information
        for family in self.families:
            slope = family.deviations(x)[1]
            own = np.diag(slope**2) - np.outer(slope, slope / len(slope))
            information[np.ix_(family.index, family.index)] += own / family.var
        return information

    def updated(self, x: Vector, root: Matrix) -> tuple["Pool", bool]:
        """The priors that the estimates suggest, given their covariance root rootᵀ; and whether those have settled."""
        families = []
        for family in self.families:
            deviations, slope = family.deviations(x)
            errors = slope[:, None] * root[family.index]
            measured = len(slope) - 1 - ((errors - errors.mean(0)) ** 2).sum() / family.var
            families.append(family._replace(var=(deviations @ deviations + family.guess) / (max(measured, 0) + 1)))
        changes = (abs(new.var / old.var - 1) for new, old in zip(families, self.families, strict=True))
        return Pool(tuple(families)), all(change < _SETTLED for change in changes)
