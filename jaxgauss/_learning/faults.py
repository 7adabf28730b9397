"""Why a parameter or a fit's error is refused, and what to do about it."""

from .._core import Cause


class LearningFault(Cause):
    UNCONVERGED = 54, "the fit did not converge, so it has no standard errors. Call check on it for the cause."
    ROUGH_LOSS = (
        53,
        (
            "the loss's curvature could not be measured, since its gradient is not smooth on the scale of a standard "
            "error. It may have kinks, come from a solver with a loose tolerance, or need parameters with more digits: "
            "tighten the tolerance, or subtract an origin.{float64}"
        ),
    )
    NOT_POSITIVE = 88, "the starting value must be finite and above zero. Any rough guess will do."
