"""Why a search failed, and what to do about it."""

from .._core import Cause


class SearchFault(Cause):
    NONE = 0
    STEP_LIMIT = (
        46,
        (
            "the search did not converge within its step limit. Start nearer the mode or raise max_steps; if the "
            "energy falls for ever, add a prior. allow_unconverged=True gives the belief at the last point."
        ),
    )
    STALLED = (
        48,
        (
            "the search did not converge: no step gains what the gradient and curvature promise. The function may have "
            "a kink or the edge of its domain there, or only level off. If rounding is the cause, centre the "
            "data.{float64}"
        ),
    )
    CURVATURE = (
        50,
        (
            "the search did not converge to a mode: the curvature where it ended is negative or vanishes, as at a "
            "saddle, on a plateau or in a bent valley. Try another start or add a prior. If it is only very weak, "
            "centre the data.{float64}"
        ),
    )
    BAD_START = (
        52,
        (
            "the function or a derivative of it is not finite (NaN or infinite) at the start. Check its arguments, "
            "also beside missing entries of y, and start inside its domain; a norm has no derivative at zero."
        ),
    )
