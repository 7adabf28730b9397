"""`fit`, and its constrained parameters."""

from .fit_result import FitResult
from .fitting import fit
from .parameters import Positive, PositiveDefinite

__all__ = [
    "FitResult",
    "Positive",
    "PositiveDefinite",
    "fit",
]
