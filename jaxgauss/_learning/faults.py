"""Why a parameter or a calibration's belief is refused, and what to do about it."""

from .._core import Cause


class LearningFault(Cause):
    UNCONVERGED = 54, "the fit did not converge, so it has no standard errors. Call check on it for the cause."
    ZERO_VARIANCE = (
        64,
        (
            "it was read by a sensor whose learned variance is zero, so its precision would be infinite. See the "
            "calibration's notes; calibrate without that sensor, or fuse with a variance that you choose."
        ),
    )
    NOT_POSITIVE = 88, "the starting value must be finite and above zero. Any rough guess will do."
