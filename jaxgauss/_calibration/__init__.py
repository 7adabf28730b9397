"""Learning sensors' noise, bias and gain from readings of shared items. It runs on the host, in NumPy and SciPy."""

from .calibrating import calibrate
from .calibration import Calibration

__all__ = [
    "Calibration",
    "calibrate",
]
