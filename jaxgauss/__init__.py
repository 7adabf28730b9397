"""Differentiable Gaussian beliefs for JAX."""

from ._beliefs.compare import damp, distance, gate, kl_divergence
from ._beliefs.dirac import Dirac
from ._beliefs.fusion import fuse, fuse_by, measurement, where
from ._beliefs.gaussian import Gaussian
from ._beliefs.linear import LinearGaussian
from ._beliefs.mixture import Mixture
from ._beliefs.reduction import moment_match, reduce_mixture
from ._beliefs.refusal import BeliefError, check
from ._beliefs.samples import Samples
from ._chains.kalman import kalman_filter, kalman_smoother
from ._chains.models import NonlinearGaussian, per_step
from ._graphs.factor import Factor
from ._graphs.graph import FactorGraph
from ._laplace.laplace import laplace, laplace_at, laplace_least_squares, laplace_root
from ._laplace.linearize import linearize
from ._learning.calibrate import calibrate
from ._learning.fit import fit
from ._learning.parameters import Positive, PositiveDefinite

__all__ = [
    "BeliefError",
    "Dirac",
    "Factor",
    "FactorGraph",
    "Gaussian",
    "LinearGaussian",
    "Mixture",
    "NonlinearGaussian",
    "Positive",
    "PositiveDefinite",
    "Samples",
    "calibrate",
    "check",
    "damp",
    "distance",
    "fit",
    "fuse",
    "fuse_by",
    "gate",
    "kalman_filter",
    "kalman_smoother",
    "kl_divergence",
    "laplace",
    "laplace_at",
    "laplace_least_squares",
    "laplace_root",
    "linearize",
    "measurement",
    "moment_match",
    "per_step",
    "reduce_mixture",
    "where",
]
