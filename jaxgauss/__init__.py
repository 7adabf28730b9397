"""Differentiable Gaussian beliefs for JAX."""

from ._beliefs.fusion import fuse, fuse_by, measurement, where
from ._beliefs.gaussian import Gaussian
from ._beliefs.linear import LinearGaussian
from ._beliefs.refusal import BeliefError, check
