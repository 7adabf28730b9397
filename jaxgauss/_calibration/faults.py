"""Why a calibration's belief is refused, and what to do about it."""

from .._core import Cause


class CalibrationFault(Cause):
    ZERO_VARIANCE = (
        64,
        (
            "it was read by a sensor whose learned variance is zero, so its precision would be infinite. See the "
            "calibration's notes; calibrate with pool=True, with known_var, or without that sensor."
        ),
    )
