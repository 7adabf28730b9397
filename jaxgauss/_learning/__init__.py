"""Constrained parameters, `fit` and `calibrate`."""

from .calibrating import calibrate
from .calibration import Calibration
from .fit_result import FitResult
from .fitting import fit
from .parameters import Positive, PositiveDefinite

__all__ = [
    "Calibration",
    "FitResult",
    "Positive",
    "PositiveDefinite",
    "calibrate",
    "fit",
]
