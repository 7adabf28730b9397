"""Differentiable Gaussian beliefs for JAX."""

from ._beliefs.fusion import fuse, fuse_by, measurement, where
from ._beliefs.gaussian import Gaussian
from ._beliefs.linear import LinearGaussian
from ._beliefs.refusal import BeliefError, check
from ._learning.calibrate import calibrate
from ._learning.fit import fit
from ._learning.parameters import Positive, PositiveDefinite

__all__ = [
    "BeliefError",
    "Gaussian",
    "LinearGaussian",
    "Positive",
    "PositiveDefinite",
    "calibrate",
    "check",
    "fit",
    "fuse",
    "fuse_by",
    "measurement",
    "where",
]
