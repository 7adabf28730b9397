"""Why a parameter or a fit's error is refused, and what to do about it."""

from .._core import Cause


class LearningFault(Cause):
    UNCONVERGED = 54, "the fit did not converge, so it has no standard errors. Call check on it for the cause."
    NOT_POSITIVE = 88, "the starting value must be finite and above zero. Any rough guess will do."
