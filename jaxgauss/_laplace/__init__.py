"""The Laplace upgrades, and linear models that stand in for functions."""

from .interface import MAX_STEPS, laplace, laplace_at, laplace_least_squares, laplace_root, step_limit
from .linearization import line_near, linearize, moments_of, require_method, row_function, vector_function
from .losses import Loss, Observations, loss_threshold
from .problems import LeastSquares
from .result import LaplaceResult
from .upgrade import unless_failed

__all__ = [
    "LaplaceResult",
    "LeastSquares",
    "Loss",
    "MAX_STEPS",
    "Observations",
    "laplace",
    "laplace_at",
    "laplace_least_squares",
    "laplace_root",
    "line_near",
    "linearize",
    "loss_threshold",
    "moments_of",
    "require_method",
    "row_function",
    "step_limit",
    "unless_failed",
    "vector_function",
]
