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
    """One kind of parameter."""

    places: Codes  # of each sensor's
    learned: Bool[np.ndarray, " sensors"]
    role: str  # "mean", "noise" or "var"
    guess: float  # at the prior's variance, which counts as one sensor's worth
    var: float
    origin: Vector | float = 0.0  # which is added to the parameters

    def deviations(self, x: Vector) -> tuple[Codes, Vector, Vector]:
        """The learned parameters' places, their deviations from the fleet's average, and the derivatives of those."""
        index = self.places[self.learned]
        values, slope = (np.log(x[index]), 1 / x[index]) if self.role == "var" else (x[index] + self.origin, index**0)
        return index, values - values.mean(), slope


class Pool(NamedTuple):
    families: tuple[_Family, ...]
    # The degrees of freedom that each sensor's mean takes from its readings, which its variance gets back, as in REML.
    spent: Vector

    @staticmethod
    def of(layout: Layout, start: Vector, free: Bool[np.ndarray, " k"], origin: Vector, wanted: bool) -> "Pool":
        """`origin` was taken off each sensor's readings. Unless it is `wanted`, the pool is empty."""
        index, theta, count = layout.split(np.arange(layout.size)), layout.split(start), len(origin)
        typical, everyone, unknown = np.median(theta.var[:count]), np.ones(count, bool), free[index.var[:count]]
        kinds = [(own, everyone, "mean", typical, origin * (k == 0)) for k, own in enumerate(index.mean[:-1].T)]
        kinds += [(index.loading, everyone, "mean", 0.1 * np.mean(theta.loading**2), 0.0)]
        kinds += [(index.var[:count], unknown, "var", 0.5, 0.0)]
        kinds += [(own, unknown, "noise", 0.1, 0.0) for own in index.noise.T]
        families = (_Family(own, learned, role, guess, guess, shift) for own, learned, role, guess, shift in kinds)
        return Pool(tuple(x for x in families if wanted and free[x.places].sum() > 1), np.zeros(count))

    def log_prior(self, x: Vector) -> tuple[float, Vector]:
        """With its gradient."""
        value, gradient = 0.0, np.zeros(len(x))
        for family in self.families:
            index, deviations, slope = family.deviations(x)
            returned = 0.5 * self.spent[family.learned] * (family.role == "var")
            value += returned @ np.log(x[index]) if family.role == "var" else 0
            value -= 0.5 * deviations @ deviations / family.var
            gradient[index] = (returned - deviations / family.var) * slope
        return value, gradient

    def added_to(self, information: Matrix, x: Vector) -> Matrix:
        information = information.copy() if self.families else information
        for family in self.families:
            index, _, slope = family.deviations(x)
            information[np.ix_(index, index)] += (np.diag(slope**2) - np.outer(slope, slope / len(slope))) / family.var
        return information

    def updated(self, x: Vector, root: Matrix) -> tuple["Pool", bool]:
        """The priors that the estimates suggest, given their covariance root rootᵀ; and whether those have settled."""
        families, spent = [], np.zeros_like(self.spent)
        for family in self.families:
            index, deviations, slope = family.deviations(x)
            errors = slope[:, None] * root[index]
            measured = np.maximum(1 - 1 / len(index) - ((errors - errors.mean(0)) ** 2).sum(1) / family.var, 0)
            families.append(family._replace(var=(deviations @ deviations + family.guess) / (measured.sum() + 1)))
            spent[family.learned] += measured * (family.role == "mean")
        changes = (abs(new.var / old.var - 1) for new, old in zip(families, self.families, strict=True))
        return Pool(tuple(families), spent), all(change < _SETTLED for change in changes)
