"""Kalman chains: filter, smoother and score."""

from .interface import kalman_filter, kalman_smoother
from .models import NonlinearGaussian, per_step
from .results import FilterResult, SmootherResult

__all__ = [
    "FilterResult",
    "NonlinearGaussian",
    "SmootherResult",
    "kalman_filter",
    "kalman_smoother",
    "per_step",
]
