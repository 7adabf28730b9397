"""Why a chain is refused, and what to do about it."""

from .._core import Cause


class ChainFault(Cause):
    ROUNDED_CHAIN = (
        30,
        (
            "rounding or overflow may have spoiled the chain: some state is far less certain than the differences that "
            "the sensor reads, as after a very long gap or when it grows unseen, or it lies very far from the origin. "
            "Add some noise, or move the origin.{working}"
        ),
    )
    KNOWN_READING = (
        32,
        (
            "an exact sensor reads something that is already known exactly, so the reading has no density. Give the "
            "sensor or the transition noise, or mark that reading as missing."
        ),
    )
    NOT_LINEARISED = (
        34,
        (
            "a model's function or its derivative is NaN or infinite at some step's mean. Check its args; a norm has "
            "no derivative at zero."
        ),
    )
    NO_LINEARISATION_POINT = (
        36,
        ("the prior is improper, so a nonlinear model has no mean to be linearised about. Give a proper prior."),
    )
