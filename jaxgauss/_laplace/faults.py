"""Why an expansion or a linearisation is refused, and what to do about it."""

from .._core import Cause


class LaplaceFault(Cause):
    COARSE = (
        14,
        (
            "the floats that hold the state or the function's values are too coarse beside their standard deviations. "
            "Move the origin near the data.{float64}"
        ),
    )
    SADDLE = (
        40,
        (
            "the energy has negative curvature here, as at a saddle or a maximum. Expand it nearer a minimum; laplace "
            "finds one. An energy is minus a log density."
        ),
    )
    COLLINEAR = (
        51,
        (
            "the search did not converge: where it ended, the parameters' effects on the readings are collinear, or so "
            "nearly that rounding decides, as those of a line in Unix time are. Centre the inputs, drop a redundant "
            "parameter, or add a prior.{working}"
        ),
    )
    BAD_THRESHOLD = 72, "threshold must be finite, and above 0 for the Huber loss or 1 for the Cauchy loss."
